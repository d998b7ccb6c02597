"""A linear layer with the statistics of its softmax, and their gradients, as ops."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from nonlin._array.types import Array, DType
from nonlin._device.device import Device
from nonlin._ops.dispatch import call
from nonlin._ops.losses import cross_entropy_ops
from nonlin._ops.losses.output_layer import Call, OutputLayer, as_values
from nonlin._ops.losses.row_scores import STATISTICS
from nonlin._ops.op import Blocks, Gradient, Values


@dataclass
class LinearStatistics(OutputLayer):
    function: str
    ignore_index: int
    scale: float
    softcap: float | None
    dtype: str | None = None
    autocast: str | None = None
    need: tuple[str, ...] = ()
    #: The forward's results. Each takes a pass of its own over the logits.
    statistics: tuple[str, ...] = tuple(STATISTICS)
    is_ensemble: bool = False

    @property
    def of_logits(self) -> cross_entropy_ops.Loss:
        return cross_entropy_ops.Backward(self.function, -1, self.ignore_index, 0.0, "none")

    def saves(self, values: Collection[str], need: Collection[str]) -> Collection[str]:
        return values

    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        call = Call(self, device, values)
        call.divisor()  # For its check of the labels.
        return call.run([], {})

    def in_blocks(self, blocks: Blocks, values: Values, types: Mapping[str, DType]) -> Values:
        check = functools.partial(self.of_logits.check_labels, values["weight"].shape[-2])
        return blocks.map(
            self, {**values, "target": blocks.checked(values["target"], check)}, types
        )


class Forward(LinearStatistics):
    """Takes x, weight and target, and perhaps bias."""

    stored_name = "linear_log_probs.Forward"

    @property
    def results(self) -> tuple[str, ...]:
        return tuple(self.statistics)

    def gradients(self, incoming: Values, saved: Values, need: Collection[str]) -> Values:
        op = replace(Backward(**vars(self)), function=f"{self.function}.backward", need=tuple(need))
        return call(op, {**saved, **as_values(incoming)}, {})


class Backward(LinearStatistics, Gradient):
    """Takes the forward's values, and the gradient of at least one statistic."""

    stored_name = "linear_log_probs.Backward"

    @property
    def results(self) -> tuple[str, ...]:
        return tuple(self.need)
