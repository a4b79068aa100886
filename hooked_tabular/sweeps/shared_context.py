"""Variants that touch only test rows, run as further test rows beside one copy of the context.

No row reads a test row, so the variants cannot affect each other or the context.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from hooked_tabular.components.unembed import Output
from hooked_tabular.core.layout import Resid
from hooked_tabular.core.run import Edit, Run
from hooked_tabular.model import HookedTabularTransformer, footprint
from hooked_tabular.sweeps.cursor import Cursor
from hooked_tabular.sweeps.paths import Edits
from hooked_tabular.system import memory

MOST_CARRIED = 2**27
"""Elements of the variants' streams that are held at once."""


def widened_bytes(model: HookedTabularTransformer, run: Run, n_variants: int) -> int:
    """The peak of a run that has this many variants' test rows beside its own."""
    layout = replace(run.layout, n_test=run.layout.n_test * (1 + n_variants))
    return footprint.run_bytes(model, {"blocks": layout}, run)


class SharedContext:
    """Carries the base run's stream, followed by the test rows of the variants under way."""

    def __init__(self, cursor: Cursor, layer: int, budget: memory.Budget) -> None:
        self._budget = budget
        self.model, self.run, self.layout = cursor.model, cursor.run, cursor.run.layout
        self.layer, self._numbers = layer, list[int]()
        self._carried: Resid
        self._enter(cursor.stream(layer))

    def add(
        self, layer: int, numbers: list[int], variants: Sequence[Edits], need: int
    ) -> Iterator[tuple[list[int], list[Output]]]:
        """Take in variants of this block or a later one, and give any outputs that are ready.

        `need` is the bytes that their own block takes.
        """
        carrying = widened_bytes(self.model, self.run, len(self._numbers) + len(variants))
        if self._numbers and not self._budget.fits(max(carrying, need + self._carried.nbytes)):
            yield from self.finish()
        else:
            self._budget.require(carrying, "This sweep")
        if layer > self.layer:
            between, self.layer = range(self.layer + 1, layer), layer
            self._enter(self.model.advance(self._carried, self._widened(self._carried), between))
        edits = {}
        for name in variants[0]:
            axis = self.run.points[name].axes.index("row")
            edits[name] = Edit(
                self._side_by_side([variant[name].value for variant in variants], axis),
                self._side_by_side([variant[name].mask for variant in variants], axis),
            )
        copies = self._side_by_side([self._input] * len(variants), 1)
        edited = self.model.advance(copies, self._widened(copies).with_edits(edits), [layer])
        self._carried = torch.cat([self._carried, edited[:, self.layout.n_keys :]], dim=1)
        self._numbers += numbers
        if self._carried.numel() > MOST_CARRIED:
            yield from self.finish()

    def finish(self) -> Iterator[tuple[list[int], list[Output]]]:
        if self._numbers:
            output = self.model.finish(self._carried, self._widened(self._carried), self.layer + 1)
            yield self._numbers, [output[0].unflatten(0, (-1, self.layout.n_test))[1:]]
            self._carried, self._numbers = self._carried[:, : self.layout.n_rows].clone(), []

    def _enter(self, stream: Resid) -> None:
        self._input = stream[:, : self.layout.n_rows].clone()
        self._carried = self.model.advance(stream, self._widened(stream), [self.layer])

    def _widened(self, stream: Resid) -> Run:
        return self.run.at(replace(self.layout, n_test=stream.shape[1] - self.layout.n_keys))

    def _side_by_side(self, tensors: list[Tensor], axis: int) -> Tensor:
        """The first one's key rows, and then the test rows of each."""
        n_keys, tensors = self.layout.n_keys, torch.broadcast_tensors(*tensors)
        tests = (x.narrow(axis, n_keys, self.layout.n_test) for x in tensors)
        return torch.cat([tensors[0].narrow(axis, 0, n_keys), *tests], dim=axis)
