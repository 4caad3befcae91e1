"""Select a regularizer by running the user's training function once for each candidate."""

from mer_plugin._tuning.run import Run, get_current_run, report_score
from mer_plugin._tuning.search import tune
from mer_plugin._tuning.trial import Trial

__all__ = ["Run", "Trial", "get_current_run", "report_score", "tune"]
