"""Two aligned runs: the base that is patched, and the source that the patches come from."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import zip_longest
from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor

from hooked_tabular import metrics
from hooked_tabular.components.unembed import Output
from hooked_tabular.core.hooks import HookPoint
from hooked_tabular.corruptions import Hooked
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.table import Table
from hooked_tabular.errors import InputError, check_choice, some
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.system import memory

Run = Table | Inputs | Hooked
Direction = Literal["restore", "corrupt"]

LEAST_GAP, LEAST_RELATIVE_GAP = 1e-3, 0.01


class Pair:
    """Scores are against the clean table's test labels, whichever run is the base."""

    def __init__(
        self,
        model: HookedTabularTransformer,
        clean: Run,
        corrupt: Run,
        direction: Direction,
        metric: metrics.Metric | None,
        reduce: metrics.Reduce,
        points: list[HookPoint],
    ) -> None:
        """`points` are those whose source values will be patched in."""
        check_choice("direction", direction, ("restore", "corrupt"))
        metrics.check_reduce(reduce, model.cfg.task == "classification")
        clean, corrupt = (r if isinstance(r, Hooked) else Hooked(r, ()) for r in (clean, corrupt))
        self.model, self.reduce, self.clean = model, reduce, model.encode(clean.table).single()
        self._scorer = metrics.scorer(model, self.clean, metric)
        runs = [
            replace(clean, table=self.clean),
            replace(corrupt, table=_aligned(model, corrupt.table, self.clean)),
        ]
        source, base = runs if direction == "restore" else reversed(runs)
        self.inputs, self._base_hooks = model.encode(base.table), base.fwd_hooks
        self.layouts = model.layouts(self.inputs)
        size = sum(memory.whole_bytes(p, self.layouts[p.stage], model.dtype) for p in points)
        roomy = memory.fits(memory.COPIES_IN_FLIGHT * size, model.device)
        stored = [point.name for point in points] if roomy else None  # else they are replayed
        with torch.no_grad(), model.hooks(source.fwd_hooks):
            output, self.source = model.run_with_cache(source.table, stored)
        self.source_score = self.score(output)

    def in_base(self) -> AbstractContextManager[object]:
        """The scope of the base run's own hooks."""
        return self.model.hooks(self._base_hooks)

    def score(self, output: Output) -> Float[Tensor, "*test_row"]:
        return self.scores([output])[0]

    def scores(self, outputs: Iterable[Output]) -> Float[Tensor, "variant ..."]:
        """Of each variant in each batch. They are reduced together, which may wait for a GPU."""
        rows = torch.cat([self._scorer(one) for output in outputs for one in output.split(1)])
        labels = self.clean.y_test if self.model.cfg.task == "classification" else None
        classes = None if labels is None else labels[0]
        return metrics.reduce_scores(rows.double(), self.reduce, classes)

    def gap(self, base_score: Tensor) -> Tensor:
        """What patching everything would do. A recovery is a share of it."""
        if self.reduce is None:
            raise InputError("A recovery needs reduced scores, not reduce=None.")
        gap = self.source_score - base_score
        size = max(abs(self.source_score.item()), abs(base_score.item()))
        if not abs(gap.item()) > max(LEAST_GAP, LEAST_RELATIVE_GAP * size):
            raise InputError(
                f"The two runs score {self.source_score:.4g} and {base_score:.4g}, too close for a "
                "recovery to mean anything. Use a stronger corruption, or recovery=False."
            )
        return gap


def _aligned(model: HookedTabularTransformer, table: Table | Inputs, clean: Inputs) -> Inputs:
    if isinstance(table, Table) and clean.encoding is not None:
        ignored = [
            c
            for c in clean.encoding.constant
            if c in table.columns and table.X_context[c].nunique() > 1
        ]
        if ignored:
            raise InputError(
                f"The columns {some(ignored)} vary in the corrupt context, but the clean one drops "
                "them as constant, so the two runs' tokens would not match."
            )
    corrupt = model.encode(table, like=clean).single()
    if corrupt.columns != clean.columns:
        odd = [
            c
            for pair in zip_longest(clean.columns, corrupt.columns)
            if pair[0] != pair[1]
            for c in pair
        ]
        odd = [column for column in dict.fromkeys(odd) if column is not None]
        raise InputError(f"The clean and corrupt inputs differ in the columns {some(odd)}.")
    dropped = [{*model.layouts(inputs)["blocks"].dropped_columns} for inputs in (clean, corrupt)]
    if dropped[0] != dropped[1]:
        raise InputError(
            f"The columns {some(dropped[0] ^ dropped[1])} are constant in one of the two runs, "
            "and this network leaves such columns out, so their tokens would not match."
        )
    sizes = [
        f"{inputs.n_context} context and {inputs.n_test} test rows" for inputs in (clean, corrupt)
    ]
    if sizes[0] != sizes[1]:
        raise InputError(f"The clean table has {sizes[0]}, and the corrupt one {sizes[1]}.")
    classes = [inputs.classes[0].tolist() for inputs in (clean, corrupt)]
    if model.cfg.task == "classification" and classes[0] != classes[1]:
        raise InputError(
            f"The clean context has the classes {classes[0]} and the corrupt one {classes[1]}, "
            "so their logits would not match."
        )
    return corrupt
