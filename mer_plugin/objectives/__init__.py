"""The objectives: the paper's five, ours, and the base for your own."""

from mer_plugin._geometry.batch import Batch
from mer_plugin.objectives._base import Objective
from mer_plugin.objectives.absolute import Absolute
from mer_plugin.objectives.distance import Distance
from mer_plugin.objectives.head_decay import HeadDecay
from mer_plugin.objectives.ratio import Ratio
from mer_plugin.objectives.relative import Relative
from mer_plugin.objectives.signed import Signed
from mer_plugin.objectives.squared import Squared

__all__ = [
    "Absolute",
    "Batch",
    "Distance",
    "HeadDecay",
    "Objective",
    "Ratio",
    "Relative",
    "Signed",
    "Squared",
]
