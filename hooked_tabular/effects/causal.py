"""`causal_effects`: its arguments, and its labelled result."""

from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from hooked_tabular import metrics
from hooked_tabular.ablations import Ablation, Zero
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.table import Table
from hooked_tabular.effects.paths import Path, Paths
from hooked_tabular.effects.sites import UNITS, Unit, unit_coords
from hooked_tabular.effects.sweep import sweep
from hooked_tabular.errors import InputError, check_choice
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.sweeps.runs import SteppedRun, progress_bar, sublayer_outputs, watched
from hooked_tabular.system import memory

Kind = Literal["te", "de", "ie"]
Freeze = Literal["sublayers", "layers"]

DONOR_BYTES = 6 * 10**8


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
    coords |= unit_coords(model.blocks[0], unit)
    groups = _donor_groups(model, inputs, donor_inputs)

    run = SteppedRun(model, inputs)
    paths = Paths(model, run, kind_list, freezes, score)
    shape = (*map(len, coords.values()), max(len(donor_inputs), 1))
    scores = {key: paths.clean_scores.new_empty((*shape, inputs.n_test)) for key in paths.keys}
    with progress_bar(int(np.prod(shape)), "ablations", progress) as bar:
        for donors in groups:
            run = run if donors is groups[0] else SteppedRun(model, inputs)
            for cells, batch in sweep(paths, run, donors, ablation, unit, coords["layer"]):
                for key, variants in batch.items():
                    for (layer, *rest), rows in zip(cells, variants, strict=True):
                        scores[key][(coords["layer"].index(layer), *rest)] = rows
                bar.update(len(cells))

    coords["donor"] = list(range(shape[-1]))
    result = _label(scores, paths.clean_scores, coords, inputs, model.cfg.task == "classification")
    result = result if donor_inputs else result.squeeze("donor", drop=True)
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


def _label(
    scores: dict[Path, Tensor],
    clean_scores: Tensor,
    coords: dict[str, list],
    inputs: Inputs,
    has_classes: bool,
) -> xr.Dataset:
    """Effects per row, with their coordinates."""
    dims, clean = (*coords, "row"), clean_scores.cpu().double().numpy()
    result = xr.Dataset({"clean": ("row", clean)}, coords | {"row": inputs.test_ids})
    if has_classes and inputs.y_test is not None:
        result.coords["label"] = "row", inputs.original_labels(inputs.y_test[0])
    for kind in dict.fromkeys(kind for kind, _ in scores):
        drops = {
            freeze: clean - rows.cpu().double().numpy()
            for (k, freeze), rows in scores.items()
            if k == kind
        }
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


def _donor_groups(
    model: HookedTabularTransformer, inputs: Inputs, donors: list[Inputs]
) -> list[dict[int, Inputs]]:
    """Donors by number. A group runs beside one pass of the clean table, within `DONOR_BYTES`."""

    def size(table: Inputs) -> int:
        layout = model.layouts(table)["blocks"]
        return memory.whole_bytes(model.unembed.hook_in, layout, model.dtype)

    groups: list[dict[int, Inputs]] = [{}]
    held = [0]
    for d, donor in enumerate(donors):
        if groups[-1] and held[-1] + size(donor) > DONOR_BYTES:
            groups, held = [*groups, {}], [*held, 0]
        groups[-1][d] = donor
        held[-1] += size(donor)
    # With hooks attached, every frozen output is kept whole.
    n_clean = 1 + watched(model) * len(sublayer_outputs(model))
    memory.require(
        max(held)
        + n_clean * size(inputs)
        + memory.COPIES_IN_FLIGHT * max(map(size, [inputs, *donors])),
        model.device,
        "This sweep",
        "Use fewer rows (n_context, n_test) or columns.",
    )
    return groups
