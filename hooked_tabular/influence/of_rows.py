"""The influence of each context row."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
import torch
import xarray as xr
from jaxtyping import Float, Int
from torch import Tensor

from hooked_tabular import metrics
from hooked_tabular.components.unembed import Output
from hooked_tabular.core.run import Run, require_gradients
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.errors import InputError, check_choice, some
from hooked_tabular.influence.ensemble import Ensemble
from hooked_tabular.influence.request import Of, Request, Scorer
from hooked_tabular.model import HookedTabularTransformer, footprint
from hooked_tabular.model.kept_context import opaque_parts
from hooked_tabular.sweeps.gradients import with_constant_weights
from hooked_tabular.sweeps.tables import Tables
from hooked_tabular.system import memory, threads
from hooked_tabular.system.progress import progress_bar

if TYPE_CHECKING:
    from distributed import Client

Method = Literal["gradient", "drop", "flip"]
Influences = Float[np.ndarray, "score context_row"]
Chosen = Int[np.ndarray, "score chosen"]

LARGEST_GRAPH = 3 * 10**9
"""Bytes, past which blocks run again in the backward pass and are not kept for it."""


def rows(
    model: HookedTabularTransformer,
    table: Tables,
    method: Method = "gradient",
    *,
    rows: Any = None,
    metric: metrics.Metric | None = None,
    reduce: metrics.Reduce = "mean",
    of: Of = None,
    confirm: int = 0,
    progress: bool = True,
    client: Client | None = None,
) -> xr.DataArray:
    """The score with each context row, minus the score without it. A row that helps is positive.

    Args:
        method: "drop" runs the model without each row in turn, on cells and labels encoded as
            before. "gradient" estimates that for all rows by one backward pass for each score.
            "flip" keeps the row and changes its label: to each other class in turn, taking the
            mean, or to the target whose rank mirrors its own.
        rows: The ids of the test rows to score, or their `Positions`. Only these are run.
        metric: One score for each test row, as in `metrics`.
        reduce: How scores are combined over test rows. None keeps a `row` dimension.
        of: Score the test "label" or the "prediction" made; the label if there is one. The score
            of a regressor's prediction is that prediction, in the target's units.
        confirm: Replace this many of each score's largest estimates by the values of "drop".

    Returns:
        An array over `context_row`, with each row's `label`, whether each value is `exact`, and
        the unchanged `score`. With `confirm` it has the gradient's `estimate` too, and for the
        confirmed rows its `correlation` with the exact values and its relative `error`.
    """
    check_choice("method", method, ("gradient", "drop", "flip"))
    if not isinstance(confirm, int | np.integer) or confirm < 0:
        raise InputError(f"confirm is a number of rows, not {confirm!r}.")
    if confirm and method != "gradient":
        raise InputError(f"confirm checks the gradient, and method={method!r} is exact already.")
    work = partial(row_influence, method, partial(_largest, confirm) if confirm else None)
    return Request(rows, metric, reduce, of).on(work, model, table, client, progress)


def _largest(k: int, values: Influences) -> Chosen:
    return np.argsort(-abs(values), axis=1, kind="stable")[:, :k]


def row_influence(
    method: Method, confirm: Callable[[Influences], Chosen] | None, scorer: Scorer, progress: bool
) -> xr.DataArray:
    """`confirm` chooses the estimates that are to be made exact."""
    ensemble = scorer.ensemble
    n_scores, n_context = 1 if scorer.reduce else len(ensemble.test_ids), len(ensemble.labels)
    memory.require(24 * n_scores * n_context, torch.device("cpu"), "The result", "Use fewer rows.")
    if method == "gradient":
        values = _gradients(scorer, n_scores, progress)
    else:
        values = _exact(scorer, method, np.arange(n_context), progress)
    both, exact = ("row", "context_row"), np.full(values.shape, method != "gradient")
    coords: dict[str, tuple] = {"label": ("context_row", ensemble.labels), "exact": (both, exact)}
    if confirm:
        chosen = confirm(values)
        np.put_along_axis(exact, chosen, True, axis=1)
        estimate, values, places = values, values.copy(), np.unique(chosen)
        values[:, places] = _exact(scorer, "drop", places, progress)
        values = np.where(exact, values, estimate)
        pairs = (np.take_along_axis(x, chosen, axis=1) for x in (estimate, values))
        correlation, error = np.transpose(list(map(_agreement, *pairs)))
        coords["estimate"] = both, estimate
        coords |= {"correlation": ("row", correlation), "error": ("row", error)}
    result = scorer.labelled(values, "context_row", ensemble.context_ids, coords)
    return result.assign_attrs(method=method)


def _gradients(scorer: Scorer, n_scores: int, progress: bool) -> Influences:
    """A bias b weighs a row by exp(b), so the slope at 0 is that of a weight going from 0 to 1."""
    require_gradients()
    ensemble, model = scorer.ensemble, with_constant_weights(scorer.ensemble.model)
    if opaque := opaque_parts(model):
        raise InputError(
            f"The gradient follows context rows through attention, and {some(opaque)} may read "
            'them in another way. Use method="drop".'
        )
    totals = torch.zeros(n_scores, len(ensemble.labels), dtype=torch.float64, device="cpu")
    bar = progress_bar(n_scores * len(ensemble.members), "backward passes", progress)
    with bar, torch.enable_grad():
        for number, member in enumerate(ensemble.members):
            inputs, run = model.start(member)
            graph = footprint.run_bytes(model, model.layouts(inputs), run, grad=True)
            if graph > LARGEST_GRAPH or not memory.fits(graph, model.device):
                run = run.recomputing()
            bias = torch.zeros(1, inputs.n_context, device=model.device, requires_grad=True)
            output = model.complete(inputs, run.with_row_bias(bias), grad=True)
            if len(ensemble.members) == 1:
                ensemble.outputs = ensemble.checked([output.detach()])  # which saves a pass
            outputs = [*ensemble.outputs[:number], output, *ensemble.outputs[number + 1 :]]
            scores, places = scorer(ensemble.combine(outputs)), ensemble.places[number]
            if not scores.requires_grad:
                raise InputError('The score has no gradient in the rows. Use method="drop".')
            at_once = 1 if run.recomputes else _at_once(model, inputs, run, grad=True)
            slopes = threads.in_rounds(partial(_slope, bias), list(scores), model.device, at_once)
            for total, slope in zip(totals, slopes, strict=True):
                total.index_add_(0, torch.as_tensor(places, device="cpu"), slope)
                bar.update()
            del output, outputs, scores, slopes  # before the next member's graph is made
    if not totals.isfinite().all():
        raise InputError('The gradient is not finite on this table. Use method="drop".')
    return totals.numpy()


def _slope(bias: Tensor, score: Tensor) -> Float[Tensor, " context_row"]:
    [slope] = torch.autograd.grad(score, bias, retain_graph=True, materialize_grads=True)
    return slope[0].cpu().double()


def _at_once(model: HookedTabularTransformer, inputs: Inputs, run: Run, grad: bool) -> int:
    """How many such passes go side by side. Hooks and a user's code stay in the caller's thread."""
    if run.seen or not threads.may_share(model):
        return 1
    layouts = model.layouts(inputs)
    need = footprint.run_bytes(model, layouts, run.recomputing(), grad)
    streams = (model.blocks_of(s)[0].hook_resid_pre.shape(one) for s, one in layouts.items())
    return threads.runs_at_once(max(map(prod, streams)), need, memory.Budget(model.device))


def _exact(scorer: Scorer, method: Method, places: np.ndarray, progress: bool) -> Influences:
    ensemble, base = scorer.ensemble, scorer.base
    if method == "drop" and len(ensemble.labels) < 2:
        raise InputError("Without its one row the context would be empty.")

    def run_changed(place: int, label: Any) -> list[Output]:
        outputs = list(unchanged)
        for number, member in enumerate(ensemble.members):
            if (own := torch.as_tensor(ensemble.places[number] == place, device="cpu")).any():
                changed = (
                    _without(member, own) if label is None else _relabelled(member, own, label)
                )
                outputs[number] = ensemble.run_changed(number, changed)
        return outputs

    def runs_of(place: int) -> list[list[Output]]:
        labels = [None] if method == "drop" else _other_labels(ensemble, place)
        return [run_changed(place, label) for label in labels]

    model, unchanged, changes = ensemble.model, ensemble.outputs, []
    at_once = min(_at_once(model, *model.start(one), grad=False) for one in ensemble.members)
    with progress_bar(len(places), "context rows", progress) as bar, torch.no_grad():
        for runs in threads.in_rounds(runs_of, places.tolist(), model.device, at_once):
            scores = [scorer(ensemble.combine(outputs)) for outputs in runs]
            changes.append(base - torch.stack(scores).mean(dim=0))
            bar.update()
    return torch.stack(changes, dim=1).numpy()


def _without(inputs: Inputs, gone: Tensor) -> Inputs:
    kept = torch.cat([~gone, gone.new_ones(inputs.n_test)])
    return replace(
        inputs,
        x=inputs.x[:, kept],
        y_context=inputs.y_context[:, ~gone],
        row_ids=inputs.ids[kept.numpy()],
    )


def _relabelled(inputs: Inputs, changed: Tensor, label: Any) -> Inputs:
    y, encoding = inputs.y_context.clone(), inputs.encoding
    code = encoding.labels(pd.Series([label]), "y_context") if encoding else torch.tensor(label)
    y[:, changed] = code.to(y)
    return replace(inputs, y_context=y)


def _other_labels(ensemble: Ensemble, place: int) -> Iterator[Any]:
    y = ensemble.y_context
    if ensemble.classes is not None:
        yield from np.delete(ensemble.classes, int(y[place]))
    else:  # equal targets share their middle rank, so the order of the rows plays no part
        rank = int((y < y[place]).sum() + (y <= y[place]).sum() - 1) // 2
        yield ensemble.labels[int(y.argsort(descending=True)[rank])]


def _agreement(estimate: np.ndarray, exact: np.ndarray) -> tuple[float, float]:
    """Pearson's r, and the length of the difference over that of the exact values."""
    estimate, exact = (x[np.isfinite(exact)] for x in (estimate, exact))
    varies = len(exact) > 2 and estimate.std() > 0 and exact.std() > 0
    size = np.linalg.norm(exact)
    return (
        np.corrcoef(estimate, exact)[0, 1] if varies else np.nan,
        float(np.linalg.norm(estimate - exact) / size) if size else np.nan,
    )
