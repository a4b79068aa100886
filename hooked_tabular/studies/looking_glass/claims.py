"""Each of the paper's claims, beside what this model showed and what the controls explain."""

from dataclasses import dataclass
from math import ceil, inf

import pandas as pd

from hooked_tabular.studies.looking_glass import experiments as ex
from hooked_tabular.studies.wording import listed, number

READABLE, HIGH, MARGIN = 0.5, 0.9, 0.02
"""R² from which a target counts as readable, and as found; and the least difference that counts."""
NEAR = 0.1
"""A control whose R² is no further than this below the probe's scores the same."""

AGREES, CONTROLLED, DIFFERS, OPEN = "agrees", "a control explains it", "differs", "no claim"
CONTROLS = {
    "untrained": "an untrained network",
    "inputs": "the inputs alone",
    "answer": "the answer alone",
    "both": "the inputs with the answer",
    "shuffled": "shuffled targets",
}


@dataclass(frozen=True)
class Claim:
    """One of the paper's claims, and what this model makes of it."""

    experiment: str
    """The experiment that tests it."""
    paper: str
    """What the paper says."""
    outcome: str
    """It agrees only if the paper's pattern is there and no control explains it."""
    showed: str
    """What was measured here."""
    controls: str
    """What the controls gave."""

    @property
    def agrees(self) -> bool | None:
        """None where the paper makes no claim, or where a control leaves it undecided."""
        return {AGREES: True, DIFFERS: False}.get(self.outcome)


def judge(summary: pd.DataFrame, n_layers: int) -> list[Claim]:
    """`summary` has the mean over seeds for each experiment, panel, series and x."""
    means = _Means(summary, n_layers)
    return [
        means.separate_fits(),
        means.one_fit(),
        means.probe_depth("coefficient_depth", ex.SWITCH, "the coefficient"),
        means.intermediate("a·b"),
        means.intermediate("a/b"),
        means.probe_depth("intermediate_depth", "a·b", "a·b"),
        means.answer(ex.LINEAR),
        means.answer(ex.PRODUCT),
        means.lens(),
        means.inputs(),
        means.causal(),
    ]


def _outcome(seen: bool, explained: bool) -> str:
    return DIFFERS if not seen else CONTROLLED if explained else AGREES


def _peak(curve: pd.Series) -> str:
    return f"{number(curve.max())} at depth {curve.idxmax()}"


def _first_high(curve: pd.Series) -> float:
    return min(curve.index[curve > HIGH], default=inf)


def _when(depth: float) -> str:
    return "at no depth" if depth == inf else f"at depth {depth}"


class _Means:
    """Each public method judges one claim."""

    def __init__(self, summary: pd.DataFrame, n_layers: int) -> None:
        groups = summary.groupby(["experiment", "panel", "series"])
        self._curves = {key: lines.set_index("x")["mean"] for key, lines in groups}
        self._n_layers = n_layers

    def separate_fits(self) -> Claim:
        scores, untrained = (
            self._curve("coefficients", ex.SEPARATE, series) for series in ("score", "untrained")
        )
        share, untrained_share = (
            self._curve("coefficients", ex.SEPARATE_SHARE, s) for s in ("score", "untrained")
        )
        return Claim(
            "coefficients",
            "A probe cannot read the coefficient α across separate fits.",
            _outcome(scores.max() < READABLE, untrained.max() < READABLE),
            f"On fits that the probe has not seen, R² is at best {_peak(scores)}.",
            f"An untrained network gives {number(untrained.max())}. The answers are standardised "
            "before any network sees them, which leaves only the ratio of α and β. For that, R² "
            f"reaches {_peak(share)}, and {number(untrained_share.max())} in an untrained network.",
        )

    def one_fit(self) -> Claim:
        scores = self._curve("coefficients", ex.SWITCH)
        grouped = self._curve("coefficients", ex.SWITCH_GROUPED)
        matched, controls = self._controls("coefficients", ex.SWITCH, scores.max())
        return Claim(
            "coefficients",
            "A probe can read the coefficient α within one fit that has a switch.",
            _outcome(scores.max() > READABLE, matched or grouped.max() < READABLE),
            f"On rows that the probe has not seen, R² peaks at {_peak(scores)}.",
            f"{controls} A probe can also score by recognising the group, without reading α. On "
            f"groups that it has not seen, R² is at best {_peak(grouped)}.",
        )

    def probe_depth(self, experiment: str, panel: str, what: str) -> Claim:
        scores, untrained, train = (
            self._curve(experiment, panel, series) for series in ("score", "untrained", "train")
        )
        drop, untrained_drop = (curve.iloc[0] - curve.iloc[-1] for curve in (scores, untrained))
        return Claim(
            experiment,
            f"Probes with more hidden layers read {what} less well, so it is held linearly.",
            _outcome(drop > MARGIN, untrained_drop > max(MARGIN, drop - NEAR)),
            f"At depth {ex.probed_depth(self._n_layers)}, R² is {number(scores.iloc[0])} with no "
            f"hidden layer and {number(scores.iloc[-1])} with {scores.index[-1]}.",
            f"In an untrained network it goes from {number(untrained.iloc[0])} to "
            f"{number(untrained.iloc[-1])}. The deepest probe scores {number(train.iloc[-1])} on "
            "its own training rows.",
        )

    def intermediate(self, name: str) -> Claim:
        scores = self._curve("intermediates", name)
        middle = scores.loc[self._n_layers // 3 : ceil(2 * self._n_layers / 3)].max()
        seen = middle > max(READABLE, scores.iloc[-1] + MARGIN, scores.max() - MARGIN)
        matched, controls = self._controls("intermediates", name, scores.max())
        return Claim(
            "intermediates",
            f"The intermediate {name} is readable, best in the middle, and fades at the end.",
            _outcome(seen, matched),
            f"R² peaks at {_peak(scores)}, and ends at {number(scores.iloc[-1])}.",
            controls,
        )

    def answer(self, formula: str) -> Claim:
        scores = self._curve("answer", formula)
        by_probe, by_lens = map(_first_high, (scores, self._curve("lens", formula, ex.LENS)))
        depth = int(scores.idxmax() if by_probe == inf else by_probe)
        matched, controls = self._controls("answer", formula, scores[depth], depth)
        return Claim(
            "answer",
            f"For {formula}, a probe reads the answer before the logit lens does.",
            _outcome(by_probe < by_lens, matched),
            f"R² first passes {HIGH} {_when(by_probe)} by probe, and {_when(by_lens)} by lens. "
            f"At depth {depth} the probe scores {number(scores[depth])}.",
            controls,
        )

    def lens(self) -> Claim:
        depths = {f: _first_high(self._curve("lens", f, ex.LENS)) for f in (ex.LINEAR, ex.PRODUCT)}
        seen = all(abs(d / self._n_layers - 2 / 3) <= 1 / 6 + 1e-9 for d in depths.values())
        return Claim(
            "lens",
            "The logit lens finds the answer about two thirds of the way through the model.",
            _outcome(seen, explained=False),
            f"R² first passes {HIGH} "
            + listed(f"{_when(depth)} for {formula}" for formula, depth in depths.items())
            + f". Both must lie between depths {self._n_layers / 2:.3g} and "
            f"{5 * self._n_layers / 6:.3g} of {self._n_layers}.",
            "The lens fits nothing, so it needs no control.",
        )

    def inputs(self) -> Claim:
        depth, names = ceil(5 / 12 * self._n_layers), ("a", "b", "c", "a·b")
        scores, untrained = (
            pd.Series({name: self._curve("inputs", name, series)[depth] for name in names})
            for series in ("score", "untrained")
        )
        showed, control = (
            listed(f"{number(r2)} for {name}" for name, r2 in some.items())
            for some in (scores, untrained)
        )
        return Claim(
            "inputs",
            "The label token holds a, b, c and a·b by the middle of the model.",
            _outcome(scores.min() > READABLE, (untrained >= scores - NEAR).any()),
            f"At depth {depth}, R² is {showed}.",
            f"An untrained network gives {control}.",
        )

    def causal(self) -> Claim:
        steered, removed = (self._curve("causal", p, ex.PROBED) for p in (ex.STEERED, ex.REMOVED))
        depth = steered.abs().idxmax()
        random = self._curve("causal", ex.STEERED, ex.RANDOM)[depth]
        return Claim(
            "causal",
            "The paper leaves open whether the model uses the direction that holds a·b.",
            OPEN,
            f"Adding one unit of a·b along it moves the prediction most at depth {depth}, by "
            f"{number(steered[depth])}, where full use would give 1. Removing it costs an R² of at "
            f"most {_peak(removed)}.",
            f"At depth {depth} a random direction moves the prediction by {number(random)}. The "
            "cosine with the direction of c is "
            f"{number(self._curve('causal', ex.COSINE, ex.PROBED)[depth])} there; near 1, the "
            "direction would be the answer's and not the intermediate's.",
        )

    def _curve(self, experiment: str, panel: str, series: str = "score") -> pd.Series:
        return self._curves[experiment, panel, ex.SERIES.get(series, series)]

    def _controls(
        self, experiment: str, panel: str, score: float, depth: int | None = None
    ) -> tuple[bool, str]:
        """Whether any scores the same as the probe, at best or at one depth; and what they do."""
        given = ("answer", "both") if experiment == "answer" else ()  # these hold the target
        curves = {
            words: self._curve(experiment, panel, series)
            for series, words in CONTROLS.items()
            if series not in given
        }
        levels = {w: curve.max() if depth is None else curve[depth] for w, curve in curves.items()}
        scores = listed(f"{number(level)} on {words}" for words, level in levels.items())
        return max(levels.values()) >= score - NEAR, f"The same probe scores {scores}."
