"""Runs that analyses steer: recording values, and stepping through the blocks."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor

from hooked_tabular.data.inputs import Inputs
from hooked_tabular.hooks import HookPoint, attached
from hooked_tabular.layout import WHOLE, Crop
from hooked_tabular.model import HookedTabularTransformer

Values = dict[HookPoint, Tensor]


@contextmanager
def recording(points: Iterable[HookPoint], crop: Crop = WHOLE) -> Iterator[Values]:
    """Collect the value at each point, after any user hooks. The tensors must not be written to."""
    values: Values = {}

    def keep(before: Tensor, after: Tensor, point: HookPoint) -> None:
        values[point] = after if crop == WHOLE else crop(after).clone()

    with attached(point.observe(keep) for point in points):
        yield values


class SteppedRun:
    """A run that advances one block at a time, and holds only its current stream."""

    def __init__(self, model: HookedTabularTransformer, inputs: Inputs) -> None:
        self.model = model
        self.resid, self.layout = model.input_to_embed(inputs)
        self.layer = 0

    def run_through(self, layer: int, points: Iterable[HookPoint]) -> Values:
        """Advance to the end of block `layer`, and return the values at `points`."""
        with recording(points) as values:
            self.resid = self.model.run_blocks(
                self.resid, self.layout, range(self.layer, layer + 1)
            )
        self.layer = layer + 1
        return values
