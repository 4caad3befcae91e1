"""The regularizers that `create_regularizer` builds by name, apart from the penalties."""

from mer_plugin.regularizers._composite import Composite
from mer_plugin.regularizers._registry import create_regularizer
from mer_plugin.regularizers.mean_swap import MeanSwap
from mer_plugin.regularizers.normalized_head import NormalizedHead
from mer_plugin.regularizers.relabelling import Offset, Shuffle

__all__ = ["Composite", "MeanSwap", "NormalizedHead", "Offset", "Shuffle", "create_regularizer"]
