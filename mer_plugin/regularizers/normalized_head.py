"""A zero output layer behind normalized, rescaled features."""

import math
from typing import Any

from torch import Tensor, nn

from mer_plugin._base import USAGE_LINES, Regularizer
from mer_plugin._labels import ProblemType, require_problem_type
from mer_plugin._tasks.inputs import InitialParameters, Parameters, TaskInputs
from mer_plugin.regularizers._normalized_linear import NormalizedLinear, convert_linear

# Both gains were chosen on validation tasks, for one inner step on a mean loss.
_CLASSIFICATION_GAIN = 12.0
_REGRESSION_GAIN = 0.9  # Above 1, gradient descent on the squared error can diverge.
_SINGLE_LOGIT_FACTOR = 4  # One sigmoid logit then moves like the difference of two softmax logits.


class NormalizedHead(Regularizer):
    """Hold the initial output layer at zero, and normalize and rescale its input features.

    The first inner step then writes the support features into the layer's rows, so that a query's
    output is `gain` times a cosine similarity to the support examples.

    Args:
        problem_type: `"classification"` for a cross-entropy loss, or `"regression"` for a mean
            squared error.
        gain: The size of the outputs after one inner step. The default follows `problem_type` and
            the number of inner steps.
    """

    registered_name = "normalized-head"
    needs_graphs = False

    def __init__(self, problem_type: ProblemType | None = None, gain: float | None = None) -> None:
        super().__init__()
        require_problem_type(problem_type)
        if gain is not None:
            _require_positive("gain", gain)
        self.problem_type, self.gain = problem_type, gain
        self._heads: list[NormalizedLinear] = []

    @property
    def hyperparameters(self) -> dict[str, Any]:
        return {"problem_type": self.problem_type, "gain": self.gain}

    @property
    def required_methods(self) -> frozenset[str]:
        return frozenset({"prepare_head"})

    def prepare_head(self, head: nn.Module, *, inner_lr: float, inner_steps: int = 1) -> nn.Module:
        """Convert `head` in place, and return it.

        Args:
            head: An `nn.Linear` or a subclass, or an `nn.ModuleList` or `nn.ModuleDict` of them.
            inner_lr: The inner learning rate. If the support loss is a sum, multiply it by the
                number of summed terms.
            inner_steps: The number of inner steps in training.
        """
        _require_positive("inner_lr", inner_lr)
        _require_positive("inner_steps", inner_steps)
        for layer in _get_linear_layers(head):
            output_count, feature_count = layer.weight.shape
            gain = self.gain or _get_default_gain(self.problem_type, inner_steps)
            if self.problem_type == "classification" and output_count == 1:
                gain *= _SINGLE_LOGIT_FACTOR
            scale = math.sqrt(gain * output_count / (float(inner_lr) * feature_count))
            self._heads.append(convert_linear(layer, scale))
        return head

    def forward(
        self,
        tasks: TaskInputs,
        embeddings: TaskInputs | None = None,
        *,
        initial: Parameters | InitialParameters | None = None,
    ) -> Tensor:
        """Return zero, after checking that the model calls a prepared head.

        A loop that neither calls `backward()` nor uses a `torch.optim` optimizer needs this call
        to keep the initial head at zero.
        """
        if not any(head.usage.is_called for head in self._heads):
            raise RuntimeError(
                "normalized-head has no effect, because the model never called a prepared head. "
                f"Add the line `{USAGE_LINES['prepare_head']}`, and compute the outputs by calling "
                "that module, as torch.func.functional_call does, not by F.linear on its weights."
            )
        for head in self._heads:
            head.begin_outer_step()
        return super().forward(tasks)


def _get_default_gain(problem_type: ProblemType | None, inner_steps: int) -> float:
    if problem_type == "regression":
        return _REGRESSION_GAIN
    # The logits grow less than linearly with the steps, and large steps oscillate when repeated.
    return _CLASSIFICATION_GAIN / math.sqrt(inner_steps)


def _require_positive(name: str, value: float) -> None:
    if not 0 < value < math.inf:
        raise ValueError(f"{name} is {value}. Pass a finite number above 0.")


def _get_linear_layers(head: nn.Module) -> list[nn.Linear]:
    if isinstance(head, nn.ModuleList | nn.ModuleDict):
        return [layer for child in head.children() for layer in _get_linear_layers(child)]
    if not isinstance(head, nn.Linear):
        parts = head.named_modules() if isinstance(head, nn.Module) else ()
        names = [name for name, part in parts if isinstance(part, nn.Linear)]
        raise TypeError(
            f"normalized-head needs the nn.Linear that gives the outputs, but head is a "
            f"{type(head).__name__}, whose linear layers are {names}. Pass the last one, and do so "
            "before a library such as peft wraps it."
        )
    weight = dict(head.named_parameters(recurse=False)).get("weight")
    if weight is None or nn.parameter.is_lazy(weight) or not weight.requires_grad:
        raise ValueError(
            "normalized-head needs a head whose weight the inner loop adapts from zero, but this "
            "one is frozen, lazy or parametrized. Pass a trainable nn.Linear."
        )
    if head.in_features < 2:
        raise ValueError("normalized-head cannot normalize 1 feature. Widen the previous layer.")
    return [head]
