"""The study's result files, figures and page."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from hooked_tabular import plots
from hooked_tabular.core.config import ModelConfig
from hooked_tabular.studies import intervals
from hooked_tabular.studies.looking_glass import claims as rules
from hooked_tabular.studies.looking_glass import experiments as ex
from hooked_tabular.studies.looking_glass.claims import Claim
from hooked_tabular.studies.output import OutputFolder
from hooked_tabular.studies.provenance import Record
from hooked_tabular.studies.results import Files
from hooked_tabular.studies.wording import listed, number

KEYS = ["experiment", "panel", "series", "x"]
LOWEST_R2 = -0.5
BY_DEPTH, BY_PROBE = "depth", "hidden layers in the probe"
# The paper's seven figures in its order, then the causal check: the axis, and the series not drawn.
FIGURES = {
    "coefficients": (BY_DEPTH, ["train"]),
    "coefficient_depth": (BY_PROBE, []),
    "intermediates": (BY_DEPTH, ["train"]),
    "intermediate_depth": (BY_PROBE, []),
    "answer": (BY_DEPTH, ["train", "answer", "both"]),
    "lens": (BY_DEPTH, []),
    "inputs": (BY_DEPTH, ["train", "inputs", "answer", "both"]),
    "causal": (BY_DEPTH, []),
}


@dataclass(frozen=True)
class Study:
    """What `run` returns. The files are in the folder that it was given."""

    results: pd.DataFrame
    """One line per experiment, seed, panel, series and x, as in `results.csv`."""
    claims: list[Claim]
    """Each of the paper's claims with its outcome, as in `claims.csv`."""
    report: Path
    """The path of `report.html`."""
    answer: list[str]
    """The sentences that the report opens with."""


def write(
    folder: OutputFolder,
    lines: Sequence[tuple],
    producers: Mapping[str, Record],
    cfg: ModelConfig,
    settings: ex.Settings,
) -> Study:
    results = pd.DataFrame(lines, columns=["experiment", "seed", "panel", "series", "x", "value"])
    scores = results[results["series"] != "mse"]
    bounds = dict.fromkeys(scores["panel"].unique(), (-np.inf, 1.0))
    bounds |= {ex.COSINE: (-1, 1)} | dict.fromkeys((ex.REMOVED, ex.STEERED), (-np.inf, np.inf))
    summary = intervals.supported(scores, KEYS, bounds)
    claims = rules.judge(summary, cfg.n_layers)
    answer = _answer(claims, summary, cfg.n_layers)
    files = Files()
    files.add_csv("results", results)
    files.add_csv("claims", pd.DataFrame(map(asdict, claims)))
    files.add_report(
        "looking_glass.html",
        {name: _figure(name, summary[summary["experiment"] == name]) for name in FIGURES},
        model_name=folder.model_name,
        cfg=cfg,
        settings=settings,
        claims=claims,
        answer=answer,
        rules=rules,
        ex=ex,
    )
    return Study(results, claims, folder.publish(files, producers), answer)


def _answer(claims: Sequence[Claim], summary: pd.DataFrame, n_layers: int) -> list[str]:
    counts = Counter(claim.outcome for claim in claims)
    final = summary[(summary["experiment"] == "lens") & (summary["x"] == n_layers)]
    step = summary[(summary["experiment"] == "intermediates") & (summary["panel"] == "a·b")]
    read = step.groupby("series")["mean"].max().clip(lower=0)
    sentences = [
        f"This model bears out {counts[rules.AGREES] or 'none'} of the paper's "
        f"{len(claims) - counts[rules.OPEN]} claims.",
        f"For {counts[rules.CONTROLLED]} it shows the paper's pattern, but a control explains it, "
        f"so that is no evidence of what the model has learned. For {counts[rules.DIFFERS]} it "
        "does not show the pattern.",
        f"At its best, a probe explains {read[ex.SERIES['score']]:.0%} of the variance of the step "
        f"a·b in this model, and {read[ex.SERIES['untrained']]:.0%} in an untrained network.",
        "The model's own predictions explain "
        + listed(
            f"{number(max(r2, 0), '.1%')} of the variance of {formula}"
            for formula, r2 in zip(final["panel"], final["mean"], strict=True)
        )
        + ".",
    ]
    if final["mean"].min() < rules.READABLE:
        sentences.append("It does not solve these tables, so there is little inside it to find.")
    return sentences


def _figure(name: str, summary: pd.DataFrame) -> Figure:
    xlabel, hidden = FIGURES[name]
    panels = intervals.panels(summary[~summary["series"].isin([ex.SERIES[s] for s in hidden])])
    if name == "causal":
        return plots.curves(panels, xlabel, "", share_y=False)
    return plots.curves(panels, xlabel, "R²", floor=LOWEST_R2)
