"""What the measurements say about this model, in sentences."""

from collections.abc import Hashable
from dataclasses import dataclass

import pandas as pd

from hooked_tabular.studies import chance, intervals
from hooked_tabular.studies.layer_dynamics import measure as m
from hooked_tabular.studies.wording import listed, number

SMALL = 0.01
"""The largest change in AUC or R² that counts as little."""
KEYS = ["experiment", "panel", "series", "x"]
VERBS = {
    m.SKIPPED: "Skipping layer {}",
    m.REPEATED: "Running layer {} twice",
    m.SWAPPED: "Swapping layer {} with the next",
}


@dataclass(frozen=True)
class Findings:
    headline: str
    schedules: list[str]
    """One for each way of rearranging the layers."""
    recovery: str
    distortion: str
    representations: str


def changes(lines: pd.DataFrame) -> pd.DataFrame:
    """Each value less its table's clean one, so that intervals are not about the tables' ease."""
    is_clean = lines["series"] == m.CLEAN
    places = [lines["table"], lines["panel"], lines["x"]]
    clean = lines["value"].where(is_clean).groupby(places).transform("max")
    return lines.assign(value=lines["value"] - clean)[~is_clean]


def shocks(results: pd.DataFrame) -> pd.DataFrame:
    """For each measure and kind of ablation: the layer whose mean is furthest from 1."""
    lines = results[results["experiment"] == "distortion"]
    means = lines.groupby(["panel", "series", "x"], sort=False)["value"].mean().dropna()
    furthest = (means - 1).abs().groupby(["panel", "series"], sort=False).idxmax()
    found = means[furthest.to_list()].reset_index("x")
    return found.assign(mean=means.groupby(["panel", "series"]).mean())


def find(results: pd.DataFrame, similarity: pd.DataFrame, task: str) -> Findings:
    """Both frames are as in the CSV files, with only the pooled tables."""
    name = chance.skill_name(task)
    lines = changes(results[(results["experiment"] == "schedules") & (results["panel"] == name)])
    kinds = {kind: lines[lines["series"] == kind] for kind in VERBS}
    return Findings(
        _headline(kinds[m.SKIPPED]),
        [_schedule(own, VERBS[kind], name) for kind, own in kinds.items() if len(own)],
        _recovery(changes(results[results["panel"] == f"{name}, {m.SKIPPED}"]), name),
        _distortion(shocks(results)),
        _representations(results, similarity),
    )


def _headline(skipped: pd.DataFrame) -> str:
    by_table = skipped.pivot(index="table", columns="x", values="value")
    means, n_tables = by_table.mean(), len(by_table)
    if means.min() >= -SMALL:
        return "On average, any one layer can be skipped at little cost."
    n_agreeing = (by_table[means.idxmin()] == by_table.min(axis=1)).sum()
    if n_tables == 1:
        return f"Layer {means.idxmin()} matters most on this table."
    if n_agreeing == n_tables:
        return f"Layer {means.idxmin()} matters most, on each of the {n_tables} tables."
    agreement = "and on" if 2 * n_agreeing > n_tables else "but on only"
    return (
        f"Layer {means.idxmin()} matters most on average, {agreement} {n_agreeing} of "
        f"{n_tables} tables."
    )


def _schedule(lines: pd.DataFrame, verb: str, name: str) -> str:
    summary = intervals.supported(lines, ["panel", "x"], {}).set_index("x")
    means, n_tables = summary["mean"], lines["table"].nunique()
    measure = f"mean {name}" if n_tables > 1 else name

    def change(layer: Hashable) -> str:
        mean, low, high = summary.loc[layer, ["mean", "low", "high"]]
        span = f"{number(low, '+.3f')} to {number(high, '+.3f')}"
        spread = f" (from {span} over the {n_tables} tables)" if n_tables > 1 else ""
        if n_tables >= intervals.MIN_REPEATS:
            doubt = ", which includes zero" if low <= 0 <= high else ""
            spread = f" (95% interval {span}{doubt})"
        return f"the {measure} changes by {number(mean, '+.3f')}{spread}"

    sentences = []
    if means.min() < -SMALL:
        sentences.append(f"{verb.format(means.idxmin())} loses most: {change(means.idxmin())}.")
    if means.max() > SMALL:
        sentences.append(f"{verb.format(means.idxmax())} gains most: {change(means.idxmax())}.")
    if len(little := means.index[means.abs() <= SMALL]):
        which = verb.format(listed(little, last="or"))
        if len(little) == len(means):
            which = verb.replace("layer {}", "any one layer")
        sentences.append(f"{which} changes the {measure} by {SMALL} at most.")
    return " ".join(sentences)


def _recovery(lines: pd.DataFrame, name: str) -> str:
    means = lines.groupby(["series", "x"])["value"].mean()
    last = lines["x"].max()
    dips = pd.Series({layer: means[layer, layer + 1] for layer in range(last - 1)}, dtype=float)
    if not dips.min() < -SMALL:
        return (
            f"No skipped layer before the last lowers the lens's {name} at the next depth by more "
            f"than {SMALL}, so there is no dip to recover from."
        )
    layer = int(dips.idxmin())
    dip, end = dips[layer], means[layer, last]
    outcome = "none of it" if end <= dip else "part of it" if end < -SMALL else "nearly all of it"
    return (
        f"The deepest dip follows the skipping of layer {layer}: the lens's {name} is "
        f"{number(dip, '+.3f')} from the clean run's at the next depth, and {number(end, '+.3f')} "
        f"at the output. Later layers recover {outcome}."
    )


def _distortion(found: pd.DataFrame) -> str:
    def furthest(kind: str) -> str:
        (size, size_at), (cosine, cosine_at) = (
            found.loc[(panel, kind), ["value", "x"]] for panel in (m.NORM, m.STREAM_COSINE)
        )
        return (
            f"{number(size)} times its clean size (layer {size_at:.0f}) and a cosine of "
            f"{number(cosine)} with its clean direction (layer {cosine_at:.0f})"
        )

    return (
        f"At its furthest, skipping leaves the stream with {furthest(m.SKIPPED)}. "
        f"Resampling from a donor leaves it with {furthest(m.FROM_DONOR)}."
    )


def _representations(results: pd.DataFrame, similarity: pd.DataFrame) -> str:
    steps = similarity[similarity["other_depth"] == similarity["depth"] + 1]
    means = steps.groupby("depth")[["cosine", "cka"]].mean()
    sentences = [
        f"Layer {means['cosine'].idxmin()} turns the stream most: the cosine between its input and "
        f"its output is {number(means['cosine'].min())}."
    ]
    for panel, spec in ((m.SEPARATION, ".2f"), (m.RANK, ".1f")):
        by_depth = results[results["panel"] == panel].groupby("x")["value"].mean().dropna()
        if len(by_depth):
            peak = number(by_depth.max(), spec)
            sentences.append(f"The {panel} peaks at depth {by_depth.idxmax()}, at {peak}.")
    return " ".join(sentences)
