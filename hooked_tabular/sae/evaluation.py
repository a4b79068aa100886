"""How well a dictionary stands in for its site, beside what would do so for no good reason."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import nan
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from hooked_tabular import metrics, probes
from hooked_tabular.components.readouts import BarDistribution
from hooked_tabular.components.unembed import Output
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.errors import InputError
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.sae import sites, stream
from hooked_tabular.sae.dictionary import LATENTS_AT_ONCE, Dictionary
from hooked_tabular.sae.settings import BUFFER, Settings
from hooked_tabular.sae.synthetic import PriorTables
from hooked_tabular.sae.training import Training
from hooked_tabular.sweeps import Edit, Sweep
from hooked_tabular.sweeps.tables import Tables
from hooked_tabular.system.progress import progress_bar

if TYPE_CHECKING:
    from distributed import Client

TRAINED, UNTRAINED, UNTRAINED_MODEL = "trained", "untrained", "untrained model"
LEAST_COST = 1e-3
"""Of a smaller rise in the loss, no share is given."""
EFFECTS = ["kl", "kl_ablated", "loss", "loss_spliced", "loss_ablated"]


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The scores of a dictionary and of its controls. It prints as its `summary`."""

    summary: pd.DataFrame
    """A line for each dictionary, over all the tables."""
    by_table: xr.Dataset
    """The same over (dictionary, table), for `intervals.interval`."""
    frequency: xr.DataArray
    """The share of the vectors on which each latent fires, over (dictionary, latent)."""

    def __repr__(self) -> str:
        return self.summary.T.to_string(float_format="{:.3f}".format)

    def _repr_html_(self) -> str:
        return self.summary.T.to_html(float_format="{:.3f}".format)


class _Scores(NamedTuple):
    """Those of one dictionary on one table."""

    numbers: dict[str, float]
    fired: np.ndarray
    mean: np.ndarray


def evaluate(
    model: HookedTabularTransformer,
    dictionary: Dictionary,
    tables: Tables,
    trained_on: Tables | None = None,
    controls: bool = True,
    held_out: bool = True,
    progress: bool = True,
    client: Client | None = None,
) -> Evaluation:
    """Score a dictionary at its own site, rows and tokens. Hooks attached to the model apply.

    Args:
        trained_on: The tables that it was trained on. The control on an untrained model is
            trained on them, and without them is NaN. `PriorTables` are remembered.
        controls: Whether to score the two controls, one of which takes a second training.
        held_out: Refuse a table that the dictionary was trained on.
    """
    if not isinstance(dictionary, Dictionary):
        raise InputError(f"Expected a sae.Dictionary, not a {type(dictionary).__name__}.")
    site, encoded = dictionary.site_in(model), stream.Encoded(model, tables)
    seen = set(dictionary.record.get("tables", ())) if held_out else set()

    def unseen(name: Hashable, inputs: Inputs) -> Inputs:
        if stream.fingerprint(inputs, site) in seen:
            raise InputError(
                "The dictionary was trained on these rows. Hold tables out, give PriorTables "
                "another seed, or pass held_out=False."
            )
        return inputs

    def scored(encoded: stream.Encoded, site: sites.Site, one: Dictionary) -> list[_Scores]:
        results = []
        with progress_bar(len(encoded.names), "scoring", progress) as bar:
            for scores in encoded.each(partial(_score, site, one), client, extra=unseen):
                results.append(scores)
                bar.update()
        return results

    scores = {TRAINED: scored(encoded, site, dictionary)}
    if controls:
        record = dictionary.record
        l0 = np.mean([one.numbers["l0"] for one in scores[TRAINED]])
        like = {"n_latents": dictionary.n_latents, "k": dictionary.k or max(1, round(l0))}
        settings = Settings(**record.get("settings", like))
        few = stream.Encoded(model, [encoded[name] for name in encoded.names[:16]])
        start = Training(few, site, replace(settings, steps=0), BUFFER, at_random=True)
        scores[UNTRAINED] = scored(encoded, site, start.complete(False, client))
        if trained_on is None and record.get("prior"):
            trained_on = PriorTables(model, **record["prior"])
        if trained_on is not None:
            blank = probes.untrained(model, settings.seed)
            site = dictionary.moved(blank).site_in(blank)
            size = record.get("buffer", BUFFER)
            training = Training(stream.Encoded(blank, trained_on), site, settings, size)
            control = training.complete(progress, client)
            scores[UNTRAINED_MODEL] = scored(encoded.for_model(blank), site, control)
    order = [TRAINED, UNTRAINED, UNTRAINED_MODEL] if controls else [TRAINED]
    return _gathered(scores, encoded.names, pd.Index(order, name="dictionary"))


@torch.no_grad()
def _score(
    site: sites.Site, dictionary: Dictionary, model: HookedTabularTransformer, inputs: Inputs
) -> _Scores:
    sweep, region = Sweep(model, inputs), site.region
    values, layout = sweep.values([site.reads, site.name]), sweep.layouts[region.point.stage]
    stream.check_reached(site, values)
    read, wanted = (
        region.vectors(values[name], layout).float() for name in (site.reads, site.name)
    )
    if not wanted.isfinite().all():
        raise InputError(f"{site.name!r} holds NaN or infinity.")
    fired, parts = np.zeros(dictionary.n_latents, np.int64), []
    for part in read.flatten(0, -2).split(max(1, LATENTS_AT_ONCE // dictionary.n_latents)):
        latents = dictionary.encode(part)
        fired += (latents > 0).sum(dim=0).cpu().numpy()
        parts.append(dictionary.decode(latents))
    rebuilt, flat = torch.cat(parts).to(wanted), wanted.flatten(0, -2)
    mean = flat.mean(dim=0)

    def variant(vectors: Tensor) -> dict[str, Edit]:
        value, index = values[site.name].clone(), region.index(layout)
        mask = torch.zeros(value.shape[: len(index)], dtype=torch.bool, device="cpu")
        value[index], mask[index] = vectors.reshape(value[index].shape).to(value), True
        return {site.name: Edit(value, mask[(...,) + (None,) * (value.ndim - mask.ndim)])}

    spliced, ablated = sweep.measure(map(variant, (rebuilt, mean.expand_as(flat))), torch.clone)
    base = sweep.base_output[0]
    effects = [_kl(model, base, x) for x in (spliced, ablated)]
    effects += [_loss(model, inputs, x) for x in (base, spliced, ablated)]
    numbers = {
        "n_vectors": len(flat),
        "l0": fired.sum() / len(flat),
        "error": float((rebuilt - flat).square().sum()),
        "spread": float((flat - mean).square().sum()),
    }
    numbers |= dict(zip(EFFECTS, effects, strict=True))
    return _Scores(numbers, fired, mean.cpu().double().numpy())


def _kl(model: HookedTabularTransformer, base: Output, output: Output) -> float:
    """NaN for a regressor whose outputs are quantiles or a point, and not a distribution's bins."""
    if not isinstance(model.unembed.readout, BarDistribution | None):
        return nan
    p, q = (x.cpu().double().log_softmax(dim=-1) for x in (base, output))
    return float((p.exp() * (p - q)).sum(dim=-1).mean())


def _loss(model: HookedTabularTransformer, inputs: Inputs, output: Output) -> float:
    if inputs.y_test is None:
        return nan
    metric = metrics.log_probability if model.cfg.task == "classification" else None
    return -float(metrics.scorer(model, inputs, metric)(output[None]).mean())


def _gathered(
    scores: Mapping[str, list[_Scores]], names: Sequence[Hashable], order: pd.Index
) -> Evaluation:
    index, summary, by_table, frequency = (
        pd.Index(names, name="table", tupleize_cols=False),
        {},
        [],
        [],
    )
    for label, results in scores.items():
        frame = pd.DataFrame([one.numbers for one in results])
        n, total = frame["n_vectors"].to_numpy(), frame.sum()
        means = np.stack([one.mean for one in results])
        between = n @ ((means - n @ means / n.sum()) ** 2).sum(axis=1)
        frequency.append(np.sum([one.fired for one in results], axis=0) / n.sum())
        summary[label] = {
            "l0": frequency[-1].sum(),
            "explained_variance": _explained(total["error"], total["spread"] + between),
            "explained_within": _explained(total["error"], total["spread"]),
            "dead": (frequency[-1] == 0).mean(),
            **frame[EFFECTS].mean(),
        }
        frame["explained_within"] = _explained(frame.pop("error"), frame.pop("spread"))
        frame = _with_recovery(frame)
        by_table.append(xr.Dataset({c: ("table", frame[c].to_numpy()) for c in frame}))
    scored = pd.Index(list(scores), name="dictionary")
    latents = pd.RangeIndex(len(frequency[0]), name="latent")
    return Evaluation(
        _with_recovery(pd.DataFrame(summary).T.reindex(order)),
        xr.concat(by_table, scored).assign_coords(table=index).reindex(dictionary=order),
        xr.DataArray(frequency, [scored, latents], name="frequency").reindex(dictionary=order),
    )


def _explained(error: float | pd.Series, spread: float | pd.Series) -> np.ndarray:
    return 1 - np.asarray(error) / np.where(spread > 0, spread, nan)


def _with_recovery(frame: pd.DataFrame) -> pd.DataFrame:
    cost = frame["loss_ablated"] - frame["loss"]
    recovered = (frame["loss_ablated"] - frame["loss_spliced"]) / cost.where(cost > LEAST_COST)
    return frame.assign(ablation_cost=cost, loss_recovered=recovered)
