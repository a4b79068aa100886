"""Each of the paper's claims, beside what this model showed and what the controls explain."""

from dataclasses import dataclass
from math import ceil

import pandas as pd

from hooked_tabular.studies.looking_glass import experiments as ex

READABLE, HIGH, MARGIN = 0.5, 0.9, 0.02
"""R² from which a target counts as readable, and as found; and the least difference that counts."""


@dataclass(frozen=True)
class Claim:
    paper: str
    agrees: bool | None
    """None where the paper makes no claim."""
    showed: str
    controls: str


def judge(summary: pd.DataFrame, n_layers: int) -> list[Claim]:
    """`summary` has the mean over seeds for each experiment, panel, series and x."""
    curves = {
        key: g.set_index("x")["mean"]
        for key, g in summary.groupby(["experiment", "panel", "series"])
    }

    def curve(experiment: str, panel: str, series: str = "score") -> pd.Series:
        return curves[experiment, panel, ex.SERIES.get(series, series)]

    def best(*key: str) -> str:
        return f"{curve(*key).max():z.2f} at depth {curve(*key).idxmax()}"

    def level(*key: str) -> str:
        return f"{curve(*key).max():z.2f}"

    def first_high(*key: str) -> float:
        high = curve(*key)[lambda values: values > HIGH]
        return high.index[0] if len(high) else float("inf")

    def when(depth: float) -> str:
        return f"from depth {depth}" if depth <= n_layers else "at no depth"

    def probe_depth(experiment: str, panel: str, what: str) -> Claim:
        scores, train = curve(experiment, panel), curve(experiment, panel, "train")
        return Claim(
            f"Deeper probes read {what} less well, so the code is linear.",
            scores.iloc[-1] < scores.iloc[0] - MARGIN,
            f"At depth {ex.probed_depth(n_layers)}, R² is {scores.iloc[0]:z.2f} with no hidden "
            f"layer and {scores.iloc[-1]:z.2f} with {scores.index[-1]}.",
            f"The deepest probe scores {train.iloc[-1]:z.2f} on its training rows, and "
            f"{curve(experiment, panel, 'inputs').iloc[-1]:z.2f} from the inputs alone.",
        )

    def intermediate(name: str) -> Claim:
        key, scores = ("intermediates", name), curve("intermediates", name)
        return Claim(
            f"The intermediate {name} is readable, best in the middle, and fades at the end.",
            scores.max() > max(READABLE, scores.iloc[-1] + MARGIN),
            f"R² peaks at {best(*key)}, and ends at {scores.iloc[-1]:z.2f}.",
            f"The answer alone gives {level(*key, 'answer')}, with the inputs "
            f"{level(*key, 'both')}, and an untrained network {level(*key, 'untrained')}.",
        )

    found = {name: first_high("answer", name) for name in (ex.LINEAR, ex.PRODUCT)}
    lens = {name: first_high("lens", name, "logit lens") for name in found}
    early = ceil(5 / 12 * n_layers)
    inputs = {name: curve("inputs", name)[early] for name in ("a", "b", "c", "a·b")}
    removed, steered, cosine = summary.loc[summary["experiment"] == "causal", "panel"].unique()
    probed, random = "probed direction", "random direction"
    peak = curve("causal", steered, probed).idxmax()
    return [
        Claim(
            "Across separate fits, a probe cannot read the coefficients.",
            curve("coefficients", ex.SEPARATE).max() < READABLE,
            f"On held-out fits, R² for α is at best {best('coefficients', ex.SEPARATE)}.",
            "The target is standardised, so the network sees only the ratio of α and β. For that, "
            f"R² reaches {best('coefficients', ex.SEPARATE_SHARE)}, against "
            f"{level('coefficients', ex.SEPARATE_SHARE, 'untrained')} in an untrained network.",
        ),
        Claim(
            "Within one fit with a switch column, it can, from layer 6 of 12.",
            curve("coefficients", ex.SWITCH).max() > READABLE,
            f"On held-out rows, R² peaks at {best('coefficients', ex.SWITCH)}.",
            "A probe can score by recognising the group. On groups that it has not seen, R² is at "
            f"best {best('coefficients', ex.SWITCH_GROUPED)}. An untrained network gives "
            f"{level('coefficients', ex.SWITCH, 'untrained')} on held-out rows.",
        ),
        probe_depth("coefficient_depth", ex.SWITCH, "the coefficients"),
        intermediate("a·b"),
        intermediate("a/b"),
        probe_depth("intermediate_depth", "a·b", "a·b"),
        Claim(
            "A probe reads the answer (layer 5) before the model's own head does (layer 8).",
            all(found[name] < lens[name] for name in found),
            " ".join(
                f"For {name}, R² is above {HIGH} {when(found[name])} by probe, "
                f"{when(lens[name])} by lens."
                for name in found
            ),
            f"The inputs alone give {level('answer', ex.LINEAR, 'inputs')} for the linear formula, "
            f"so it is readable once they are copied; for the product, "
            f"{level('answer', ex.PRODUCT, 'inputs')}.",
        ),
        Claim(
            "The logit lens converges about two thirds of the way up.",
            abs(lens[ex.LINEAR] / n_layers - 2 / 3) <= 1 / 6 + 1e-9,
            f"For {ex.LINEAR}, R² is above {HIGH} {when(lens[ex.LINEAR])} of {n_layers}.",
            "The lens fits nothing, so it needs no control. It can lag behind the stream.",
        ),
        Claim(
            "The answer token holds a, b, c and a·b by layer 5 of 12.",
            min(inputs.values()) > READABLE,
            f"At depth {early}, R² is "
            + ", ".join(f"{r2:z.2f} for {name}" for name, r2 in inputs.items())
            + ".",
            "An untrained network gives "
            + ", ".join(f"{curve('inputs', name, 'untrained')[early]:z.2f}" for name in inputs)
            + ": attention copies inputs whether or not it was trained.",
        ),
        Claim(
            "Left open: does the model use the direction that holds a·b?",
            None,
            f"Steering by one unit of a·b moves z by up to {best('causal', steered, probed)}. "
            f"Removing the probe's direction costs an R² of "
            f"{best('causal', removed, probed)} at most.",
            f"At depth {peak} a random direction moves z by "
            f"{curve('causal', steered, random)[peak]:z.2f}. "
            "The cosine with the direction of c is "
            f"{curve('causal', cosine, probed)[peak]:z.2f} there; "
            "near 1, the direction is the answer's and not the intermediate's.",
        ),
    ]
