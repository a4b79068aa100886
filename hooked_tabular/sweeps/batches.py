"""Gathering variants into batches, each ready to run from the block of its first edit."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hooked_tabular.components.attention import Attention
from hooked_tabular.components.kernels import join, tile_elements
from hooked_tabular.core.run import Edit
from hooked_tabular.model import footprint
from hooked_tabular.sweeps.order import FRONT
from hooked_tabular.sweeps.paths import Batch, Edits, Follower
from hooked_tabular.sweeps.shared_context import widened_bytes
from hooked_tabular.system import threads

MOST_EDITED = 2**24
"""Elements of an edited activation that a batch holds at once, on a CPU."""


class TestRowsOnly(NamedTuple):
    """Variants of one block that leave the context as it is."""

    layer: int
    variants: list[Edits]


class Gathered(NamedTuple):
    numbers: list[int]
    """The variants' places in the sweep."""
    batch: Batch | TestRowsOnly
    need: int
    """Bytes."""


class Batcher:
    def __init__(self, follower: Follower) -> None:
        self.follower, self.cursor, self.order = follower, follower.cursor, follower.order
        self.model, self.run = follower.model, follower.run
        # A hook sees each variant whole and alone, and so does a sublayer that declares nothing.
        sublayers = set(self.order.sublayer.values())
        self.alone = follower.watched or any("anything" in s.mixing() for s in sublayers)

    def __call__(self, variants: Iterable[Edits]) -> Iterator[Gathered]:
        """Like variants of one layer."""
        waiting: dict[tuple, dict[int, Batch | TestRowsOnly]] = {}
        plans: dict[tuple, tuple[int, Callable[[int], int]]] = {}

        def ready(key: tuple) -> Gathered:
            self.follower.budget.require(need := plans[key][1](len(waiting[key])), "This sweep")
            return Gathered(list(waiting[key]), _merged(list(waiting.pop(key).values())), need)

        layer = None
        for number, edits in enumerate(variants):
            if layer != (layer := self.order.first_layer(edits)):
                yield from map(ready, list(waiting))
            one: Batch | TestRowsOnly
            if shares := self._can_share_context(edits):
                one = TestRowsOnly(layer, [edits])
            else:
                one = self._ready(edits, layer)
                edits = one.edits
            masks = (None if edit.mask is None else edit.mask.dtype for edit in edits.values())
            key = (one.first if isinstance(one, Batch) else None, *edits, *masks)
            waiting.setdefault(key, {})[number] = one
            if key not in plans:
                plans[key] = self._plan(edits, shares)
            if len(waiting[key]) >= plans[key][0]:
                yield ready(key)
            del edits, one  # before the next variant's values are made
        yield from map(ready, list(waiting))

    def at_once(self, batch: Batch | TestRowsOnly, need: int) -> int:
        """How many such batches should run side by side."""
        if self.alone or isinstance(batch, TestRowsOnly) or not self._may_share:
            return 1
        return threads.runs_at_once(batch.stream.numel(), need, self.follower.budget)

    @cached_property
    def _may_share(self) -> bool:
        return threads.n_cores(self.model.device) > 1 and threads.may_share(self.model)

    def _ready(self, edits: Edits, layer: int) -> Batch:
        """A batch of one, which reuses all that the base run computes before its first edit."""
        order = self.order
        if layer == FRONT:
            front = {name: edit for name, edit in edits.items() if order.layer[name] == FRONT}
            stream = self.model.embedded(self.cursor.inputs, self.run.with_edits(front))
            rest = {name: edit for name, edit in edits.items() if name not in front}
            return Batch(0, FRONT, stream, self.cursor.stream(0), rest, {}, {})
        stream = self.cursor.stream(layer)
        if layer == len(order.writes):
            return Batch(layer, order.place[order.writes[-1]] + 1, stream, stream, edits, {}, {})
        first = min(edits, key=order.place.__getitem__)
        edit, place, heads = edits[first], order.place[first], self._heads_of(first, edits)
        # With the base's value, such an edit gives all that its module adds, which need not run.
        gives = bool(heads or order.is_output(first)) and layer not in self.follower.receiving
        earlier = [name for name in order.outputs[layer] if order.place[name] < place]
        if gives and first == order.writes[layer]:
            earlier = []
        held = [name for name in self.follower.held if order.layer[name] == layer]
        if gives and len(edits) == 1:  # else the block is computed whole
            held = []
        own = [first] if gives and edit.mask is not None else []
        known = self.cursor.values(layer, {*earlier, *held, *own})
        if gives:
            name, value = first, edit(known[first]) if own else edit.value
            if heads:
                name, value = heads.hook_out.name, heads.output_of(value, self.run)
            edits = {name: Edit(value)} | {n: other for n, other in edits.items() if n != first}
        parts = ({name: known[name] for name in names} for names in (earlier, held))
        return Batch(layer, place, stream, stream, edits, *parts)

    def _heads_of(self, name: str, edits: Edits) -> Attention | None:
        """The attention whose only edit is at its `hook_z`, if that is the named point."""
        sublayer = self.order.sublayer.get(name)
        if not isinstance(sublayer, Attention) or "anything" in sublayer.mixing():
            return None
        inside = [other for other in edits if self.order.sublayer.get(other) is sublayer]
        return sublayer if inside == [sublayer.hook_z.name] else None

    def _can_share_context(self, edits: Edits) -> bool:
        layers, layout = {self.order.layer[name] for name in edits}, self.run.layout
        if self.alone or not self.follower.is_total or len(layers) != 1:
            return False
        for name, edit in edits.items():
            axes = self.run.points[name].axes
            if edit.mask is None or "row" not in axes:
                return False
            rows = edit.mask.movedim(axes.index("row"), 0)
            touched = rows[: layout.n_keys] != 0  # a selection's mask is on the CPU already
            if (
                len(rows) != layout.n_rows
                or np.asarray(touched if touched.is_cpu else touched.cpu()).any()
            ):
                return False
        return FRONT < min(layers) < len(self.order.writes)

    def _plan(self, edits: Edits, shares_context: bool) -> tuple[int, Callable[[int], int]]:
        """How many such variants are fast together and fit, and the bytes that any number need."""
        model, follower, layout = self.model, self.follower, self.run.layout
        tile, stream = tile_elements(model.device), prod(model.unembed.hook_in.shape(layout))
        points = [self.run.points[name] for name in (*edits, *follower.receivers)]
        sizes = [prod(point.shape(layout)) for point in points]
        most = max(MOST_EDITED, tile) // max([stream, *sizes])
        shapes = {n: Edit(e.value.new_empty(0), e.mask) for n, e in edits.items()}  # hold no value
        run, _ = self.run.with_edits(shapes).recording(follower.receivers)
        own = 2 * sum(sizes) * model.dtype.itemsize
        if any(route.indirect for route in follower.routes):
            own += follower.held_bytes

        @cache
        def need(n: int) -> int:
            if shares_context:
                return widened_bytes(model, run, n) + own * n * layout.n_test // layout.n_rows
            return footprint.run_bytes(model, {"blocks": layout.repeated(n)}, run) + own * n

        wanted = (
            most * layout.n_rows // layout.n_test if shares_context else min(tile // stream, most)
        )
        return follower.budget.most(need, 1 if self.alone else wanted), need


def _merged(ones: list) -> Batch | TestRowsOnly:
    first = ones[0]
    if isinstance(first, TestRowsOnly):
        return first._replace(variants=[one.variants[0] for one in ones])
    edits = {
        name: Edit(
            _along_batch([one.edits[name].value for one in ones]),
            None if edit.mask is None else _along_batch([one.edits[name].mask for one in ones]),
        )
        for name, edit in first.edits.items()
    }
    stream = _along_batch([one.stream for one in ones])
    base_stream = first.base_stream.expand_as(stream)
    return first._replace(stream=stream, base_stream=base_stream, edits=edits)


def _along_batch(tensors: list[Tensor]) -> Tensor:
    if all(x is tensors[0] or x.is_set_to(tensors[0]) for x in tensors):
        return tensors[0].expand(len(tensors), *tensors[0].shape[1:])
    return join(torch.broadcast_tensors(*tensors), 0)
