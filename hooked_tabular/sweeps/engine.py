"""`Sweep`: one base run and its variants. It alone decides how they are carried out."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from copy import copy
from functools import cached_property
from operator import call
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from hooked_tabular import metrics
from hooked_tabular.components.unembed import Output
from hooked_tabular.core import names
from hooked_tabular.core.run import Edit, HookList, Values, require_gradients
from hooked_tabular.core.selection import Where
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.table import Table
from hooked_tabular.errors import InputError
from hooked_tabular.model import HookedTabularTransformer, footprint
from hooked_tabular.sweeps.batches import Batcher, TestRowsOnly
from hooked_tabular.sweeps.cursor import Cursor
from hooked_tabular.sweeps.gradients import Slope, slopes, with_constant_weights
from hooked_tabular.sweeps.order import FRONT, Order
from hooked_tabular.sweeps.paths import Edits, Follower, Path
from hooked_tabular.sweeps.shared_context import SharedContext
from hooked_tabular.system import memory, threads
from hooked_tabular.system.progress import progress_bar

Variant = Mapping[Any, Edit]
"""Edits by hook name."""
Finished = tuple[list[int], list[Output]]
"""The numbers of some variants, and their outputs along each path."""


class Sweep:
    """A base run, and variants of it. A variant is a dictionary of `Edit`s by hook name.

    Variants resume at their first edit and run in batches, which a CPU's cores take side by side.
    Those that touch only test rows share one context. Any order works, and the order of their
    layers is the fastest. A sweep is called from one thread, and sweeps in several threads may
    share a model.

    Args:
        metric: One score for each test row, as in `metrics`.
        path: What is held still after each edit. A list adds an axis to the scores.
        fwd_hooks: Hooks for the base and every variant, after those attached to the model.
        against: The table whose test labels are scored against, if not `table`.
    """

    def __init__(
        self,
        model: HookedTabularTransformer,
        table: Table | Inputs,
        metric: metrics.Metric | None = None,
        path: Path | Sequence[Path] | None = None,
        fwd_hooks: HookList = (),
        against: Table | Inputs | None = None,
    ) -> None:
        self.model, self._metric = model, metric
        self.inputs, self.run = model.start(model.encode(table).single(), fwd_hooks)
        self.layouts, self.order = model.layouts(self.inputs), Order(model)
        self._against = self.inputs if against is None else model.encode(against).single()
        self._paths = list(path) if isinstance(path, Sequence) else [path or Path()]
        self._path_axis = isinstance(path, Sequence)
        self.budget = memory.Budget(model.device)
        """What was free at the start. `reserve` what you hold, and batches shrink to fit."""
        self.budget.require(footprint.run_bytes(model, self.layouts, self.run), "This sweep")
        self._cursor = Cursor(model, self.inputs, self.run)

    @property
    def base_output(self) -> Output:
        """The output without edits."""
        return self._follower.base_output

    @property
    def base_scores(self) -> Float[Tensor, " test_row"]:
        """The scores without edits."""
        return self.score(self.base_output)[0]

    def score(self, output: Output) -> Float[Tensor, "variant test_row"]:
        """The metric on each variant's output."""
        return torch.cat([self._scorer(one) for one in output.split(1)])

    def reduce(self, scores: Float[Tensor, "*variant test_row"], reduce: metrics.Reduce) -> Tensor:
        """Combine scores over test rows, in float64 on the CPU; see `metrics.reduce_scores`."""
        labels = self._against.y_test if self.model.cfg.task == "classification" else None
        classes = None if labels is None else labels[0].cpu()
        return metrics.reduce_scores(scores.cpu().double(), reduce, classes)

    def values(self, names_filter: names.NamesFilter) -> Values:
        """The base run's activations at these points. They must not be written to."""
        chosen = names.select(names_filter, self.run.points)
        layer, *others = {self.order.layer[name] for name in chosen}
        if not others and FRONT < layer < len(self.model.blocks):
            _ = self._follower  # which runs from the start, so it goes first
            return self._cursor.values(layer, chosen)
        run, values = self.run.recording(chosen)
        with torch.no_grad():
            self.model.complete(self.inputs, run)
        return values

    def scores(
        self, variants: Iterable[Variant], progress: bool = False, total: int | None = None
    ) -> Float[Tensor, "*path variant test_row"]:
        """Each variant's scores. From a generator, few variants' values are held at once.

        A value may wait for its batch, so do not write to it after handing it over.
        """
        return self.measure(variants, self.score, progress, total)

    @torch.no_grad()
    def measure(
        self,
        variants: Iterable[Variant],
        summary: Callable[[Output], Tensor],
        progress: bool = False,
        total: int | None = None,
    ) -> Tensor:
        """`scores`, with any function of a batch of outputs in place of the metric."""
        done: list[int] = []
        parts = []
        total = len(variants) if isinstance(variants, Sized) else total
        with progress_bar(total, "variants", progress) as bar:
            for numbers, outputs in self._outputs(variants):
                done += numbers
                parts.append(torch.stack([summary(output) for output in outputs]))
                bar.update(len(numbers))
        if not parts:
            raise InputError("A sweep needs at least one variant.")
        result = torch.cat(parts, dim=1)[:, torch.tensor(done).argsort()]
        return result if self._path_axis else result[0]

    def gradients(
        self,
        names_filter: names.NamesFilter,
        reduce: metrics.Reduce = "mean",
        variant: Variant | None = None,
    ) -> Iterator[Slope]:
        """The reduced score's gradient at each point, in the base run or in one variant.

        Nothing is held still. The points come in no set order, as memory allows.
        """
        require_gradients()
        if reduce is None:
            raise InputError(
                "One backward pass gives the gradient of one number, so reduce cannot be None."
            )
        chosen, edits = names.select(names_filter, self.run.points), self._checked(variant or {})
        first = min(self.order.first_layer([*chosen, *edits]), len(self.model.blocks) - 1)

        def score(output: Output) -> Tensor:
            return self.reduce(self.score(output)[0], reduce)

        return slopes(self._cursor, self.run.with_edits(edits), chosen, first, score, self.budget)

    def differentiable(self, variant: Variant) -> Output:
        """One variant's output, with a graph to its edits' values and masks. Nothing is held.

        If the whole graph would not fit, each block is run again on the way back.
        """
        edits = self._checked(variant)
        model, run, layer = (
            self._constant_model,
            self.run.with_edits(edits),
            self.order.first_layer(edits),
        )
        # A hook must be called once in a run, so only a run without hooks is ever repeated.
        fits = self.budget.fits(footprint.run_bytes(model, self.layouts, run, grad=True))
        run = run if fits or self.run.seen else run.recomputing()
        if layer == FRONT:
            return model.complete(self.inputs, run, grad=True)
        model.require_memory(self.layouts, True, run)
        return model.finish(self._cursor.stream(layer), run, layer, grad=True)

    @cached_property
    def _constant_model(self) -> HookedTabularTransformer:
        return with_constant_weights(self.model)

    @cached_property
    def _scorer(self) -> Callable[[Output], Tensor]:
        return metrics.scorer(self.model, self._against, self._metric)

    @cached_property
    def _follower(self) -> Follower:
        with torch.no_grad():
            return Follower(self._cursor, self.order, self._paths, self.budget)

    def _outputs(self, variants: Iterable[Variant]) -> Iterator[Finished]:
        batcher = Batcher(self._follower)
        shared: SharedContext | None = None
        waiting: list[tuple[list[int], Callable[[], list[Output]], int]] = []

        def run_waiting() -> list[Finished]:
            calls = [work for _, work, _ in waiting]
            outputs = threads.side_by_side(call, calls, self.model.device)
            return [(waiting.pop(0)[0], one) for one in outputs]

        for numbers, batch, need in batcher(map(self._checked, variants)):
            at_once = batcher.at_once(batch, need)
            if len(waiting) >= at_once:
                yield from run_waiting()
            if not isinstance(batch, TestRowsOnly):
                waiting.append((numbers, self._follower.prepare(batch), at_once))
                if len(waiting) >= min(most for *_, most in waiting):
                    yield from run_waiting()
            else:
                if shared is None or batch.layer < shared.layer:
                    yield from shared.finish() if shared else ()
                    shared = SharedContext(copy(self._cursor), batch.layer, self.budget)
                yield from shared.add(batch.layer, numbers, batch.variants, need)
            del batch  # before the next one's values are made
        yield from run_waiting()
        yield from shared.finish() if shared else ()

    def _checked(self, variant: Variant) -> Edits:
        """Edits by full name, each value in its activation's shape and each mask with its axes."""
        if not isinstance(variant, Mapping) or not all(
            isinstance(e, Edit) for e in variant.values()
        ):
            raise InputError(f"A variant is a dictionary of Edits by hook name, not {variant!r}.")
        edits = {}
        for key, edit in variant.items():
            point = self.run.points[names.resolve(key, self.run.points)]
            layout, mask = self.layouts[point.stage], edit.mask
            shape = point.shape(layout)
            try:
                value = torch.as_tensor(edit.value).to(self.model.device, self.model.dtype)
                value = value.expand(shape)
                if mask is not None:
                    mask = (
                        mask.mask(point, layout)
                        if isinstance(mask, Where)
                        else torch.as_tensor(mask)
                    )
                    mask = mask[(None,) * (mask.expand(shape).ndim - mask.ndim)].clone()
            except RuntimeError as error:
                raise InputError(
                    f"The edit does not fit {point.name!r}, which is [{', '.join(point.axes)}], "
                    f"here {shape}: {error}"
                ) from None
            edits[point.name] = Edit(value, mask)
        return edits
