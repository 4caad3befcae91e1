"""The named tasks."""

from mer_plugin.experiments.suites import small, standard

TASKS = standard.TASKS | small.TASKS
