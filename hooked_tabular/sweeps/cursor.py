"""A run that steps through `blocks`, and holds only its current stream."""

from collections.abc import Iterable

import torch

from hooked_tabular.core.layout import Resid
from hooked_tabular.core.run import Run, Values
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.model import HookedTabularTransformer


class Cursor:
    """Going forward costs the blocks between, and going back starts again. Copies are separate."""

    def __init__(self, model: HookedTabularTransformer, inputs: Inputs, run: Run) -> None:
        self.model, self.inputs, self.run = model, inputs, run
        self.layer = len(model.blocks) + 1
        self._stream: Resid
        self._next: Resid | None = None
        self._values: Values = {}
        self.kept: dict[int, Resid] = {}
        """Blocks' inputs that are known already, to which it moves for nothing."""

    @torch.no_grad()
    def stream(self, layer: int) -> Resid:
        """The input of block `layer`, or after the last one that of the head."""
        if layer != self.layer and layer in self.kept:
            self._move(layer, self.kept[layer])
        elif layer < self.layer:
            self._move(0, self.model.embedded(self.inputs, self.run))
        while self.layer < layer:
            following = self._next
            if following is None:
                following = self.model.advance(self._stream, self.run, [self.layer])
            self._move(self.layer + 1, following)
        return self._stream

    @torch.no_grad()
    def values(self, layer: int, names: Iterable[str]) -> Values:
        """The activations at some points of block `layer`. They must not be written to."""
        stream, names = self.stream(layer), list(names)
        if missing := [name for name in names if name not in self._values]:
            run, found = self.run.recording(missing)
            self._next = self.model.advance(stream, run, [layer])
            self._values = self._values | found
        return {name: self._values[name] for name in names}

    def _move(self, layer: int, stream: Resid) -> None:
        self.layer, self._stream, self._next, self._values = layer, stream, None, {}
