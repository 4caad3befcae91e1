"""A regularizer against memorization in meta-learning."""

from mer_plugin._base import Regularizer
from mer_plugin._diagnosis import Diagnosis, diagnose, memorization_score
from mer_plugin._episodes import offset_labels, shuffle_labels
from mer_plugin._hook import MERHook
from mer_plugin._regularizer import MutualExclusivenessRegularizer
from mer_plugin._shared_answer import shared_answer_penalty
from mer_plugin._tuning import Run, Trial, get_current_run, report_score, tune
from mer_plugin.regularizers import create_regularizer

__all__ = [
    "Diagnosis",
    "MERHook",
    "MutualExclusivenessRegularizer",
    "Regularizer",
    "Run",
    "Trial",
    "create_regularizer",
    "diagnose",
    "get_current_run",
    "memorization_score",
    "offset_labels",
    "report_score",
    "shared_answer_penalty",
    "shuffle_labels",
    "tune",
]
