"""The ways that an edit may reach the output, and the runs that follow each of them."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from torch import Tensor

from hooked_tabular.components.unembed import Output
from hooked_tabular.core import names
from hooked_tabular.core.layout import WHOLE, Resid
from hooked_tabular.core.run import Edit, Run, Values
from hooked_tabular.core.selection import Where
from hooked_tabular.errors import InputError, some
from hooked_tabular.model import footprint
from hooked_tabular.sweeps.cursor import Cursor
from hooked_tabular.sweeps.order import FRONT, Order
from hooked_tabular.system import memory

Edits = dict[str, Edit]

MOST_KEPT = 2**28
"""Bytes of the base run's streams that are kept, to save running it a second time."""


@dataclass(frozen=True, eq=False)
class Path:
    """What is held still after an edit. By default nothing is, which gives the total effect.

    Args:
        hold: "sublayers" for every `hook_out` in `blocks`, "layers" for every `hook_write`, or the
            names of some. Each keeps its base value while the adds and norms run, unless an edit or
            a receiver is in its module.
        receivers: Names, each with the part of it that is meant. Their values are recorded, and
            the base is then run with only those replaced.
        indirect: Undo the edit, and give what `hold` names the values that it took when it was
            free to react.
    """

    hold: names.NamesFilter | None = None
    receivers: Mapping[names.Name, Where] = field(default_factory=dict)
    indirect: bool = False


class Batch(NamedTuple):
    """Variants with edits at the same points, ready to run from one block."""

    layer: int
    first: int
    """The place of the first edit in the running order."""
    stream: Resid
    base_stream: Resid
    edits: Edits
    """Those of the variants, each along the batch axis."""
    earlier: Values
    """The block's outputs before the first edit, which need not be computed again."""
    whole: Values
    """Its held outputs at every position, if the edits need them so."""


class _Route(NamedTuple):
    """A `Path` with its names resolved."""

    held: list[str]
    receivers: dict[str, Tensor]
    indirect: bool


class Follower:
    """The base run, with the values that some paths hold still."""

    def __init__(
        self, cursor: Cursor, order: Order, paths: Sequence[Path], budget: memory.Budget
    ) -> None:
        self.budget, self._n_reserved = budget, 0
        self.model, self.run, self.order, self.cursor = cursor.model, cursor.run, order, cursor
        self.routes = [self._resolve(path) for path in paths]
        self.held = list(dict.fromkeys(name for route in self.routes for name in route.held))
        self.receivers = [name for route in self.routes for name in route.receivers]
        self.receiving = {order.layer[name] for name in self.receivers}
        self.is_total = len(paths) == 1 and not self.held and not self.receivers
        self.watched = any(order.layer[name] != FRONT for name in self.run.seen)
        # Where all is held, a value matters only at the positions that the head reads.
        if self.watched or not all(self._holds_all(r.held) for r in self.routes if r.held):
            self._record(len(order.writes))
        else:
            self._record(max(self.receiving, default=FRONT) + 1)
        self._at_receivers = {layer: copy(cursor) for layer in self.receiving}

    def prepare(self, batch: Batch) -> Callable[[], list[Output]]:
        """A call that gives the batch's output along each path. Any thread may make it."""
        n_blocks, layers = len(self.order.writes), [self.order.layer[n] for n in batch.edits]
        elsewhere = [layer for layer in layers if layer > batch.layer or batch.first == FRONT]
        if self.held and self._n_whole <= min(max(elsewhere, default=FRONT), n_blocks - 1):
            self._record(n_blocks)
        for route in self.routes:
            if route.receivers:
                layer = min(self.order.layer[name] for name in route.receivers)
                self._at_receivers[layer].stream(layer)  # after which that cursor stays
        return partial(copy(self)._outputs, batch)

    def _outputs(self, batch: Batch) -> list[Output]:
        run = self.run.at(self.run.layout.repeated(len(batch.stream)))
        edits = _whole(batch.earlier) | batch.edits
        later = [self._later(route, batch) for route in self.routes]
        reacting = {n for r, ns in zip(self.routes, later, strict=True) if r.indirect for n in ns}
        if any(route.indirect or not (route.held or route.receivers) for route in self.routes):
            crop = WHOLE if self._n_whole else self.model.unembed.needs(run)
            free, reacted = run.with_edits(edits).recording(reacting, crop)
            total = self.model.finish(batch.stream, free, batch.layer)
        outputs = []
        for route, still in zip(self.routes, later, strict=True):
            if route.indirect:
                values = {n: reacted[n] if n in still else self._values[n] for n in route.held}
                undone = run.with_edits(_whole(values))
                outputs.append(self.model.finish(batch.base_stream, undone, batch.layer))
            elif route.held or route.receivers:
                values = {name: batch.whole.get(name, self._values[name]) for name in still}
                outputs.append(self._held(batch, run, _whole(values) | edits, route.receivers))
            else:
                outputs.append(total)
        return outputs

    def _held(self, batch: Batch, run: Run, edits: Edits, receivers: dict[str, Tensor]) -> Output:
        if not receivers:
            return self.model.finish(batch.stream, run.with_edits(edits), batch.layer)
        layers = [self.order.layer[name] for name in receivers]
        sending, received = run.with_edits(edits).recording(receivers)
        if max(layers) < len(self.order.writes):
            self.model.advance(batch.stream, sending, range(batch.layer, max(layers) + 1))
        else:
            self.model.finish(batch.stream, sending, batch.layer)
        patched = run.with_edits({name: Edit(x, receivers[name]) for name, x in received.items()})
        stream = self._at_receivers[min(layers)].stream(min(layers))
        return self.model.finish(stream.expand_as(batch.stream), patched, min(layers))

    def _later(self, route: _Route, batch: Batch) -> list[str]:
        """The held points after the first edit whose modules need not run."""
        live = [*batch.edits, *route.receivers]
        after = (name for name in route.held if self.order.place[name] > batch.first)
        return [name for name in after if not self.order.makes(name, live)]

    def _record(self, n_whole: int) -> None:
        """Run the base, keeping the held values: whole in the first `n_whole` blocks."""
        whole = [name for name in self.held if self.order.layer[name] < n_whole]
        layout, head = self.run.layout, self.model.unembed
        stream = head.hook_in.nbytes(layout, self.model.dtype)
        read = stream * head.n_rows_read(layout) // (layout.n_rows * layout.n_tokens)
        # The cursors hold a block's input, its output, and what its sublayers wrote.
        n_streams = len(whole) + len(self.receiving) + 1 + max(map(len, self.order.outputs))
        self.held_bytes = len(whole) * stream + (len(self.held) - len(whole)) * read
        size = n_streams * stream + (len(self.held) - len(whole)) * read
        entries, kept_bytes = self.model.depths()[:-1], len(self.order.writes) * stream
        if self.watched or kept_bytes > min(MOST_KEPT, self.budget.free / 16):
            entries, kept_bytes = [], 0
        size += kept_bytes
        self.budget.reserve(
            size - self._n_reserved, "Holding this path still" if whole else "This sweep"
        )
        self._n_reserved = size
        run, kept = self.run.recording(whole)
        run, streams = run.recording(entries)
        run, cropped = run.recording(set(self.held) - set(whole), self.model.unembed.needs(run))
        self.budget.require(footprint.run_bytes(self.model, {"blocks": layout}, run), "This sweep")
        self.base_output = self.model.finish(self.cursor.stream(0), run, 0)
        self.cursor.kept = {layer: streams[name] for layer, name in enumerate(entries)}
        self._values, self._n_whole = kept | cropped, n_whole

    def _holds_all(self, held: Sequence[str]) -> bool:
        blocks = zip(self.order.writes, self.order.outputs, strict=True)
        return all(write in held or set(outputs) <= set(held) for write, outputs in blocks)

    def _resolve(self, path: Path) -> _Route:
        points, order = self.run.points, self.order
        every = {"sublayers": [n for block in order.outputs for n in block], "layers": order.writes}
        held = every.get(path.hold) if isinstance(path.hold, str) else None
        held = held or (names.select(path.hold, points) if path.hold else [])
        if odd := [name for name in held if not order.is_output(name)]:
            raise InputError(
                f"Only a hook_out or hook_write in blocks can be held, not {some(odd)}."
            )
        if path.indirect and (path.receivers or not held):
            raise InputError("An indirect path needs something to hold, and takes no receivers.")
        receivers = {}
        for receiver, where in path.receivers.items():
            if order.layer[name := names.resolve(receiver, points)] == FRONT:
                raise InputError(f"A path runs within blocks or on to unembed, not to {name!r}.")
            receivers[name] = where.mask(points[name], self.run.layout)
        return _Route(held, receivers, path.indirect)


def _whole(values: Values) -> Edits:
    return {name: Edit(value) for name, value in values.items()}
