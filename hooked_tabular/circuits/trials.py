"""Runs of one clean table in which what is not kept takes its value from the corrupt table."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Protocol

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from hooked_tabular import metrics
from hooked_tabular.circuits.nodes import Nodes
from hooked_tabular.components.unembed import Output
from hooked_tabular.core.hooks import HookFunction, HookPoint
from hooked_tabular.core.run import Edit, Values
from hooked_tabular.model import HookedTabularTransformer, footprint
from hooked_tabular.patching.request import Corrupt, Sides
from hooked_tabular.sweeps import Sweep, tables
from hooked_tabular.sweeps.pair import Pair, paired

Keep = Bool[Tensor, " part"] | Float[Tensor, " part"]
"""For each node, or each edge, whether it is kept. A number between 0 and 1 blends."""
Hooks = list[tuple[str, HookFunction]]
Pairs = dict[Hashable, Pair]


class Trial(Protocol):
    """One pair of tables, ready to be run with any choice of parts: of nodes, or of edges."""

    sweep: Sweep
    """Its base is the clean run of the whole model."""
    step_bytes: int
    """About what it holds, with what one run with gradients takes."""

    def measure(self, keeps: Iterable[Keep], summary: Callable[[Output], Tensor]) -> Tensor:
        """The summary of each choice's output, along the first axis."""

    def differentiable(self, keep: Keep) -> Output:
        """The output, with a graph to `keep`."""

    def hooks(self, keep: Keep) -> Hooks:
        """Hooks that make a run of the clean table this choice's run."""


MakeTrial = Callable[[HookedTabularTransformer, Pair], Trial]


class NodeTrial:
    """A `Trial` whose parts are nodes."""

    def __init__(
        self,
        nodes: Nodes,
        metric: metrics.Metric | None,
        model: HookedTabularTransformer,
        pair: Pair,
    ) -> None:
        self.sweep = Sweep(model, pair.clean.table, metric, fwd_hooks=pair.clean.fwd_hooks)
        self.numbers = nodes.numbers(self.sweep.run.points, self.sweep.layouts)
        self.corrupt = corrupt_values(model, pair, list(self.numbers))
        held = sum(value.nbytes for value in self.corrupt.values())
        self.sweep.budget.reserve(held, "The corrupt run's values")
        run = self.sweep.run.with_edits(self.edits(torch.zeros(len(nodes), dtype=torch.bool)))
        self.step_bytes = held + footprint.run_bytes(model, self.sweep.layouts, run, grad=True)

    def measure(self, keeps: Iterable[Keep], summary: Callable[[Output], Tensor]) -> Tensor:
        return self.sweep.measure(map(self.edits, keeps), summary)

    def differentiable(self, keep: Keep) -> Output:
        return self.sweep.differentiable(self.edits(keep))

    def hooks(self, keep: Keep) -> Hooks:
        return [(name, partial(_edited, edit)) for name, edit in self.edits(keep).items()]

    def edits(self, keep: Keep) -> dict[str, Edit]:
        if keep.dtype != torch.bool:
            return {n: Edit(self.corrupt[n], 1 - keep[at]) for n, at in self.numbers.items()}
        masks = {name: ~keep[at] for name, at in self.numbers.items()}
        return {name: Edit(self.corrupt[name], mask) for name, mask in masks.items() if mask.any()}


@torch.no_grad()
def corrupt_values(model: HookedTabularTransformer, pair: Pair, names: list[str]) -> Values:
    _, cache = model.run_with_cache(pair.corrupt.table, names, fwd_hooks=pair.corrupt.fwd_hooks)
    return {name: cache[name] for name in names}


def pairs_of(model: HookedTabularTransformer, clean: Sides, corrupt: Corrupt) -> Pairs:
    """Every pair, encoded and checked before any is run."""
    sides = paired(clean, corrupt)
    if isinstance(sides, tuple):
        return {0: Pair.of(model, *sides)}
    return dict(tables.each(lambda _, two: Pair.of(model, *two), model, sides))


def _edited(edit: Edit, x: Tensor, hook: HookPoint) -> Tensor:
    hook.check_shape(edit.value, hook.layout)
    return edit(x)
