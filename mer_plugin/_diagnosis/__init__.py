"""Test whether a trained meta-learner memorizes."""

from mer_plugin._diagnosis.calls import diagnose, memorization_score
from mer_plugin._diagnosis.estimate import Estimate
from mer_plugin._diagnosis.result import Diagnosis

__all__ = ["Diagnosis", "Estimate", "diagnose", "memorization_score"]
