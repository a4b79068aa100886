"""Total, direct and indirect effects of ablating a layer, a sublayer or a head."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Literal

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from hooked_tabular import memory, metrics
from hooked_tabular.ablations import Ablation, Zero
from hooked_tabular.components.attention import Attention
from hooked_tabular.components.block import Block
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.table import Table
from hooked_tabular.errors import InputError, check_choice
from hooked_tabular.hooks import HookPoint
from hooked_tabular.layout import Layout, Resid
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.runs import (
    SteppedRun,
    Values,
    frozen_crop,
    progress_bar,
    recording,
    sublayer_outputs,
)

Unit = Literal["layer", "sublayer", "head"]
Kind = Literal["te", "de", "ie"]
Freeze = Literal["sublayers", "layers"]

UNITS = ("layer", "sublayer", "head")


@torch.no_grad()
def causal_effects(
    model: HookedTabularTransformer,
    table: Table | Inputs,
    ablation: Ablation | None = None,
    unit: Unit = "layer",
    metric: metrics.Metric | None = None,
    reduce: metrics.Reduce = "median",
    kinds: Kind | Sequence[Kind] = ("te", "de"),
    freeze: Freeze | Sequence[Freeze] = "sublayers",
    layers: Iterable[int] | None = None,
    progress: bool = True,
) -> xr.Dataset:
    """Ablate each unit in turn. An effect is a drop: the clean score minus the intervened one.

    Args:
        ablation: `Zero()` (the default), `Mean()` or `Resample(donors)`.
        unit: A layer's write, a sublayer's output, or one head's `z`.
        metric: One score per test row; see `metrics`. By default the logit margin, or the
            negative squared error.
        reduce: How each run's scores are combined over rows; see `metrics.reduce_scores`.
        kinds: "te", everything after the ablation reacts. "de", every later sublayer outputs its
            clean value. "ie", the unit is clean, and later sublayers output what they did in the
            "te" run. All share one draw.
        freeze: "sublayers" reruns the norms after the frozen outputs. "layers" freezes whole
            writes, which on a post-norm model reports repair where nothing reacted. A list of both
            adds a `freeze` dimension.
        layers: The layers to ablate; all by default.

    Returns:
        `clean`, each kind, and `ce = de - te` (positive means repair), over the dimensions
        `layer[, sublayer[, head]][, donor]`. Hooks attached to the model apply to every run.
    """
    ablation = Zero() if ablation is None else ablation
    kind_list, freezes = _listed(kinds), _listed(freeze)
    _check_arguments(ablation, unit, kind_list, freezes)
    metrics.check_reduce(reduce, model.cfg.task == "classification")
    inputs = model.encode(table).single()
    score = metrics.scorer(model, inputs, metric)
    donor_inputs = [model.encode(donor) for donor in ablation.donors]
    coords = {"layer": model.check_layers(layers)}
    coords |= _unit_coords(model.blocks[0], unit)
    _require_memory(model, [inputs, *donor_inputs])

    run = SteppedRun(model, inputs)
    paths = _Paths(model, run.resid, run.layout, kind_list, freezes, score)
    donors = [SteppedRun(model, donor) for donor in donor_inputs]
    shape = (*map(len, coords.values()), max(len(donors), 1))
    scores = {key: np.empty((*shape, inputs.n_test)) for key in paths.keys}
    with progress_bar(int(np.prod(shape)), "ablations", progress) as bar:
        for i, layer in enumerate(coords["layer"]):
            sites = _sites(model.blocks[layer], unit)
            read = {site.reads for site in sites}
            resid, clean = run.step(layer, read.union(*(site.before for site in sites)))
            for d, source in enumerate(donors or [run]):
                values = source.step(layer, read)[1] if donors else clean
                for site in sites:
                    vectors = site.vectors(values)
                    draw = (d, layer, *site.index)
                    new = ablation.replacement(vectors, source.layout, run.layout, draw)
                    ablated = site.output(new, clean, run.layout)
                    before = {point: clean[point] for point in site.before}
                    for key, rows in paths.scores(resid, layer, site.writes, ablated, before):
                        scores[key][(i, *site.index, d)] = rows
                    bar.update()

    coords["donor"] = list(range(shape[-1]))
    result = _label(scores, paths.clean_scores, coords, inputs, model.cfg.task == "classification")
    result = result if donors else result.squeeze("donor", drop=True)
    if isinstance(freeze, str) and "freeze" in result.dims:
        result = result.squeeze("freeze", drop=True)
    result.attrs = {"unit": unit, "ablation": repr(ablation), "freeze": ", ".join(freezes)}
    return reduce_rows(result, reduce)


def reduce_rows(result: xr.Dataset, reduce: metrics.Reduce) -> xr.Dataset:
    """Turn effects per row into differences of reduced scores: the clean run's minus the other's.

    The reducers are those of `metrics.reduce_scores`.
    """
    classes = None
    if "label" in result.coords:
        classes = torch.from_numpy(pd.factorize(result["label"].to_numpy())[0])

    def over_rows(scores: np.ndarray) -> np.ndarray:
        return metrics.reduce_scores(torch.tensor(scores), reduce, classes).numpy()

    def combine(scores: xr.DataArray) -> xr.DataArray:
        return xr.apply_ufunc(over_rows, scores, input_core_dims=[["row"]]) if reduce else scores

    clean = result["clean"]
    reduced = xr.Dataset({"clean": combine(clean)}, attrs=result.attrs)
    for kind in ("te", "de", "ie"):
        if kind in result:
            reduced[kind] = -combine(-result[kind] + clean) + reduced["clean"]
    if "te" in reduced and "de" in reduced:
        reduced["ce"] = reduced["de"] - reduced["te"]
    return reduced


@dataclass(frozen=True)
class _Site:
    """One unit within a block."""

    index: tuple[int, ...]
    reads: HookPoint
    """Where its vectors are."""
    writes: HookPoint
    """Where its ablation enters the stream."""
    before: tuple[HookPoint, ...] = ()
    """The outputs of the block's earlier sublayers."""
    attention: Attention | None = None

    def vectors(self, values: Values) -> Tensor:
        return values[self.reads][..., self.index[1], :] if self.attention else values[self.reads]

    def output(self, replacement: Tensor, clean: Values, layout: Layout) -> Resid:
        if self.attention is None:
            return replacement
        z = clean[self.reads].clone()
        z[..., self.index[1], :] = replacement
        return self.attention.emit(self.attention.project(z, layout), layout)


def _sites(block: Block, unit: Unit) -> list[_Site]:
    if unit == "layer":
        return [_Site((), block.hook_write, block.hook_write)]
    sublayers = list(block.sublayers.values())
    before = {s: tuple(e.hook_out for e in sublayers[:i]) for i, s in enumerate(sublayers)}
    if unit == "sublayer":
        return [_Site((i,), s.hook_out, s.hook_out, before[s]) for i, s in enumerate(sublayers)]
    return [
        _Site((i, head), s.hook_z, s.hook_out, before[s], s)
        for i, s in enumerate(s for s in sublayers if isinstance(s, Attention))
        for head in range(s.n_heads)
    ]


def _unit_coords(block: Block, unit: Unit) -> dict[str, list]:
    if unit == "layer":
        return {}
    if unit == "sublayer":
        return {"sublayer": list(block.sublayers)}
    heads = {name: s.n_heads for name, s in block.sublayers.items() if isinstance(s, Attention)}
    return {"sublayer": list(heads), "head": list(range(max(heads.values())))}


class _Paths:
    """Scores one ablation along each path, against one clean run."""

    def __init__(
        self,
        model: HookedTabularTransformer,
        resid: Resid,
        layout: Layout,
        kinds: Sequence[str],
        freezes: Sequence[str],
        score: Callable[[Tensor], Tensor],
    ) -> None:
        self.model, self.layout, self.kinds, self.score = model, layout, kinds, score
        frozen_kinds = [kind for kind in kinds if kind != "te"]
        self.keys = [("te", "")] * ("te" in kinds) + list(product(frozen_kinds, freezes))
        points = {
            "sublayers": sublayer_outputs(model),
            "layers": [block.hook_write for block in model.blocks],
        }
        self.freezable = {freeze: points[freeze] for freeze in freezes if frozen_kinds}
        self.crop = frozen_crop(model, layout)
        wanted = [point for group in self.freezable.values() for point in group]
        with recording(wanted, self.crop) as self.clean:
            self.clean_scores = self._run(resid, 0, {})

    def scores(
        self, resid: Resid, layer: int, point: HookPoint, ablated: Resid, before: Values
    ) -> Iterable[tuple[tuple[str, str], np.ndarray]]:
        """The scores of each kind of run, given the input of the ablated block."""
        reacted: Values = {}
        if "te" in self.kinds or "ie" in self.kinds:
            watched = [p for group in self.freezable.values() for p in group if "ie" in self.kinds]
            # Only what runs is recorded, which is what comes after the ablation.
            with recording([p for p in watched if p is not point], self.crop) as reacted:
                total = self._run(resid, layer, before | {point: ablated})
            if "te" in self.kinds:
                yield ("te", ""), total
        for freeze, points in self.freezable.items():
            clean = {p: self.clean[p] for p in points}
            if "de" in self.kinds:
                yield ("de", freeze), self._run(resid, layer, clean | {point: ablated})
            if "ie" in self.kinds:
                later = {p: reacted[p] for p in points if p in reacted}
                yield ("ie", freeze), self._run(resid, layer, clean | later)

    def _run(self, resid: Resid, layer: int, frozen: Values) -> np.ndarray:
        output = self.model.resume(resid, self.layout, layer, frozen)
        return self.score(output)[0].cpu().double().numpy()


def _label(
    scores: dict[tuple[str, str], np.ndarray],
    clean: np.ndarray,
    coords: dict[str, list],
    inputs: Inputs,
    has_classes: bool,
) -> xr.Dataset:
    """Effects per row, with their coordinates."""
    dims = (*coords, "row")
    result = xr.Dataset({"clean": ("row", clean)}, coords | {"row": inputs.test_ids})
    if has_classes and inputs.y_test is not None:
        result.coords["label"] = "row", inputs.original_labels(inputs.y_test[0])
    for kind in dict.fromkeys(kind for kind, _ in scores):
        drops = {freeze: clean - rows for (k, freeze), rows in scores.items() if k == kind}
        if kind == "te":
            result[kind] = dims, drops[""]
        else:
            result[kind] = ("freeze", *dims), np.stack(list(drops.values()))
            result.coords["freeze"] = list(drops)
    return result


def _listed(choice: str | Sequence[str]) -> list[str]:
    return [choice] if isinstance(choice, str) else list(dict.fromkeys(choice))


def _check_arguments(ablation: object, unit: str, kinds: list[str], freezes: list[str]) -> None:
    if not isinstance(ablation, Ablation):
        raise InputError(f"ablation must be Zero(), Mean() or Resample(donors), not {ablation!r}.")
    check_choice("unit", unit, UNITS)
    for kind in kinds or [""]:
        check_choice("Each of kinds", kind, ("te", "de", "ie"))
    for freeze in freezes or [""]:
        check_choice("freeze", freeze, ("sublayers", "layers"))
    if "layers" in freezes and unit != "layer":
        raise InputError(
            f'freeze="layers" freezes whole blocks, so it needs unit="layer", not {unit!r}.'
        )


def _require_memory(model: HookedTabularTransformer, tables: list[Inputs]) -> None:
    """One stream for each table, a few more in flight, and with user hooks every frozen output."""
    stream = model.unembed.hook_in
    sizes = [memory.whole_bytes(stream, model.layouts(t)["blocks"], model.dtype) for t in tables]
    frozen = len(sublayer_outputs(model)) if model.hooked else 0
    memory.require(
        sum(sizes) + memory.COPIES_IN_FLIGHT * max(sizes) + frozen * sizes[0],
        model.device,
        "This sweep",
        "Use fewer donors, rows (n_context, n_test) or columns.",
    )
