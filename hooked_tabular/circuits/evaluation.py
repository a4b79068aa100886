"""How much of the model's behaviour a circuit keeps, beside the controls that give that meaning."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
import xarray as xr
from jaxtyping import Float
from scipy.stats import t as student
from torch import Tensor

from hooked_tabular import metrics
from hooked_tabular.circuits.circuit import Circuit, check_circuit
from hooked_tabular.circuits.search import check_reduce, finite
from hooked_tabular.circuits.sizes import check_count, count_of
from hooked_tabular.circuits.trials import Keep, MakeTrial, pairs_of
from hooked_tabular.components.readouts import BarDistribution
from hooked_tabular.components.unembed import Output
from hooked_tabular.errors import InputError
from hooked_tabular.intervals import check_level
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.patching.request import Corrupt, Sides, too_close
from hooked_tabular.sweeps.pair import Pair
from hooked_tabular.sweeps.tables import each

if TYPE_CHECKING:
    from distributed import Client

SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
"""The sizes of the Mechanistic Interpretability Benchmark (MIB)."""
ByTable = Float[np.ndarray, "table *size"]


def faithfulness(
    circuit: Circuit,
    model: HookedTabularTransformer,
    tables: Sides,
    corrupt: Corrupt,
    metric: metrics.Metric | None = None,
    reduce: metrics.Reduce = "mean",
    n_random: int = 8,
    level: float = 0.95,
    seed: int = 0,
    progress: bool = True,
    client: Client | None = None,
) -> xr.Dataset:
    """(circuit − empty) / (full − empty), of mean scores over tables that it was not found on.

    "Empty" has every node corrupt and the embedding clean. For a circuit with edges it has no
    edge, which is the corrupt run, and the controls are drawn from the edges among its nodes.

    Returns:
        `faithfulness`; the same for all that is outside the circuit (`complement`) and for the
        mean of `n_random` circuits of its size (`random`); and `best_random`. The first three have
        an `interval` over tables, as in `result["interval"].sel(of="random")`. `kl` is the mean
        divergence of the circuit's predictions from the model's, in nats, and `deviation` the mean
        distance of its test rows' scores from the model's; `empty_kl` and `empty_deviation` give
        their scale. `score` holds each table's scores.
    """
    check_circuit(circuit)
    options = metric, reduce, n_random, level, seed, progress, client
    result = _at_sizes(circuit, [circuit.ranking.size], model, tables, corrupt, *options)
    return result.squeeze("share")


def curve(
    circuit: Circuit,
    model: HookedTabularTransformer,
    tables: Sides,
    corrupt: Corrupt,
    sizes: Iterable[float] = SHARES,
    metric: metrics.Metric | None = None,
    reduce: metrics.Reduce = "mean",
    n_random: int = 2,
    level: float = 0.95,
    seed: int = 0,
    progress: bool = True,
    client: Client | None = None,
) -> xr.Dataset:
    """`faithfulness` of the circuit's first parts, for each of `sizes`, along a `share` dimension.

    `cpr` is the area under the curve, and `cmd` the area between it and 1. With the default sizes
    these are MIB's circuit performance ratio and circuit-model distance.
    """
    check_circuit(circuit)
    total = len(circuit.ranking.order)
    listed = list(sizes) if isinstance(sizes, Iterable) else [sizes]
    counts = [count_of(size, total, circuit.parts) for size in listed]
    shares = (size if isinstance(size, float) else size / total for size in listed)
    by_share = dict(sorted(zip(shares, counts, strict=True)))
    if not by_share:
        raise InputError("sizes is empty.")
    options = metric, reduce, n_random, level, seed, progress, client
    result = _at_sizes(circuit, list(by_share.values()), model, tables, corrupt, *options)
    result = result.assign_coords(share=list(by_share))
    kept = result["faithfulness"].drop_vars("n_kept")
    return result.assign(cpr=kept.integrate("share"), cmd=abs(1 - kept).integrate("share"))


def _at_sizes(
    circuit: Circuit,
    counts: Sequence[int],
    model: HookedTabularTransformer,
    tables: Sides,
    corrupt: Corrupt,
    metric: metrics.Metric | None,
    reduce: metrics.Reduce,
    n_random: int,
    level: float,
    seed: int,
    progress: bool,
    client: Client | None,
) -> xr.Dataset:
    check_reduce(model, reduce)
    check_count("n_random", n_random)
    check_count("seed", seed, least=0)
    check_level(level)
    pairs, ranking, rng = (
        pairs_of(model, tables, corrupt),
        circuit.ranking,
        np.random.default_rng(seed),
    )
    draws = [torch.from_numpy(rng.permutation(len(ranking.order))) for _ in range(n_random)]
    keeps = [ranking.keep(0)]
    for count in counts:
        keeps += [ranking.keep(count), ~ranking.keep(count), *(draw < count for draw in draws)]
    work = partial(_measured, circuit.trials(model, pairs, metric), keeps, reduce)
    found = np.stack([values for _, values in each(work, model, pairs, client, progress)])

    full, empty = found[:, 0], found[:, 1]
    runs = found[:, 2:].reshape(len(pairs), len(counts), 2 + n_random, -1)
    baselines = empty[:, 0].mean(), full[:, 0].mean()
    if too_close(*baselines):
        raise InputError(
            f"The model scores {baselines[1]:.4g}, and {baselines[0]:.4g} with no {circuit.parts} "
            "kept: too close for faithfulness to mean anything. Use a stronger corruption, or "
            "sites that it must pass through."
        )
    gap, gains = full[:, :1] - empty[:, :1], runs[..., 0] - empty[:, 0, None, None]
    subjects = {
        "faithfulness": gains[..., 0],
        "complement": gains[..., 1],
        "random": gains[..., 2:].mean(axis=-1),
    }
    result: dict[str, tuple] = {
        n: ("share", g.mean(axis=0) / gap.mean()) for n, g in subjects.items()
    }
    result["best_random"] = "share", (gains[..., 2:].mean(axis=0) / gap.mean()).max(axis=-1)
    result["interval"] = (
        ("of", "end", "share"),
        [_fieller(g, gap, level) for g in subjects.values()],
    )
    for i, name in ((1, "kl"), (2, "deviation")):
        result[name] = "share", runs[:, :, 0, i].mean(axis=0)
        result[f"empty_{name}"] = (), empty[:, i].mean()
    scores = np.broadcast_arrays(full[:, :1], runs[:, :, 0, 0], empty[:, :1])
    result["score"] = ("run", "table", "share"), np.stack(scores)
    coords = {
        "share": np.divide(counts, len(ranking.order)),
        "n_kept": ("share", list(counts)),
        "of": list(subjects),
        "end": ["low", "high"],
        "run": ["full", "circuit", "empty"],
        "table": pd.Index(list(pairs), name="table", tupleize_cols=False),
    }
    return xr.Dataset(result, coords, {"parts": circuit.parts, "level": level})


def _measured(
    make_trial: MakeTrial,
    keeps: Sequence[Keep],
    reduce: metrics.Reduce,
    model: HookedTabularTransformer,
    pair: Pair,
) -> Float[np.ndarray, "run measure"]:
    """The score, the KL and the deviation: of the whole model, and then of each choice."""
    trial = make_trial(model, pair)
    sweep, readout = trial.sweep, model.unembed.readout
    aim, whole = sweep.base_scores, sweep.base_output.float().log_softmax(dim=-1)

    def summary(output: Output) -> Tensor:
        scores = finite(sweep.score(output))
        kl = (whole.exp() * (whole - output.float().log_softmax(dim=-1))).sum(dim=-1).mean(dim=-1)
        if readout is not None and not isinstance(readout, BarDistribution):
            kl = torch.full_like(kl, torch.nan)  # the output is no distribution
        measures = sweep.reduce(scores, reduce), kl, (scores - aim).abs().mean(dim=-1)
        return torch.stack([measure.cpu().double() for measure in measures], dim=-1)

    with torch.no_grad():
        return torch.cat([summary(sweep.base_output), trial.measure(keeps, summary)]).numpy()


def _fieller(gain: ByTable, gap: ByTable, level: float) -> tuple[np.ndarray, np.ndarray]:
    """The ends of Fieller's interval: the ratios r at which Student's test accepts that
    gain − r · gap has mean 0. They are infinite if the gap itself may be 0, and NaN for one table.
    """
    n = len(gap)
    if n < 2:
        return np.full(gain.shape[1:], np.nan), np.full(gain.shape[1:], np.nan)
    width = student.ppf((1 + level) / 2, n - 1) ** 2 / n

    def term(x: ByTable, y: ByTable) -> np.ndarray:
        covariance = ((x - x.mean(axis=0)) * (y - y.mean(axis=0))).sum(axis=0) / (n - 1)
        return x.mean(axis=0) * y.mean(axis=0) - width * covariance

    a, b, c = term(gap, gap), term(gain, gap), term(gain, gain)
    if a <= 0:
        return np.full(b.shape, -np.inf), np.full(b.shape, np.inf)
    reach = np.sqrt((b * b - a * c).clip(0))
    return (b - reach) / a, (b + reach) / a
