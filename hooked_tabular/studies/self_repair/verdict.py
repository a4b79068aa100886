"""The study's conclusion in plain words."""

import math
from dataclasses import dataclass

from hooked_tabular.studies.self_repair.statistics import MIN_TABLES, Summary

MIN_COMPENSATION = 0.25
"""The share of the direct effect that must be made up for CE to count as comparable to DE."""
MIN_R2 = 0.5


@dataclass(frozen=True)
class Check:
    question: str
    passed: bool
    evidence: str


@dataclass(frozen=True)
class Verdict:
    headline: str
    explanation: str
    checks: tuple[Check, ...] = ()


def judge(summary: Summary, unit: str = "layer") -> Verdict:
    """The paper's two criteria, then whether the second could have come about without repair."""
    if summary.n_tables < MIN_TABLES:
        return Verdict(
            "Too few tables for a verdict.",
            f"Intervals and fits are taken over tables, and need at least {MIN_TABLES}; this run "
            f"has {summary.n_tables}. The effects describe only the tables that were given.",
        )
    checks = mass, fit, robust = (_mass(summary, unit), *_fit(summary, unit))
    if mass.passed and fit.passed and robust.passed:
        words = (
            "Evidence of self-repair.",
            f"Later sublayers make up for a sizeable part of an ablated {unit}'s direct effect, "
            "and for more where more was lost.",
        )
    elif mass.passed and fit.passed:
        words = (
            "Signs of self-repair, but not proof.",
            "Both of the paper's criteria are met, but a fit as good can arise just because CE "
            f"contains DE and the best {unit} was picked.",
        )
    elif mass.passed:
        words = (
            "Weak evidence of self-repair.",
            f"Total effects are smaller than direct effects on the whole, but in no {unit} does "
            "the compensation follow the damage as repair would.",
        )
    else:
        words = (
            "No evidence of self-repair.",
            f"Later sublayers do not reliably make up for an ablated {unit}'s direct effect.",
        )
    commonest = summary.shares["share"].idxmax()
    share = summary.shares["share"].max()
    return Verdict(
        words[0],
        f"{words[1]} The commonest region is “{commonest}”, with {share:.0%} of the points.",
        checks,
    )


def _mass(summary: Summary, unit: str) -> Check:
    value, low, high = summary.compensation
    evidence = f"No {unit} before the last has a direct effect above the threshold."
    if not math.isnan(value):
        interval = f"95% interval {low:z.0%} to {high:z.0%}"
        if math.isnan(low):
            interval = f"in fewer than {MIN_TABLES} tables, too few for an interval"
        evidence = (
            f"Where a {unit} before the last has a direct effect, CE is {value:z.0%} of it "
            f"({interval}). Repair needs at least {MIN_COMPENSATION:.0%}, and an interval above 0."
        )
    passed = value >= MIN_COMPENSATION and low > 0
    return Check("Do the points lie under the diagonal?", bool(passed), evidence)


def _fit(summary: Summary, unit: str) -> tuple[Check, Check]:
    follows = f"Does compensation follow the damage in some {unit}?"
    robust = "Is that fit better than chance?"
    if summary.best is None:
        reason = f"No {unit}'s direct effect varies enough between tables to fit a line."
        return Check(follows, False, reason), Check(robust, False, "There is no fit to test.")
    best = summary.fits.loc[summary.best].to_dict()
    r2, slope, disjoint = best["r2"], best["slope"], best["disjoint_slope"]
    return (
        Check(
            follows,
            bool(r2 >= MIN_R2 and 0 < slope < 1),
            f"The best {unit} is {summary.best}, with slope {slope:+.2f} and R² {r2:.2f}. "
            f"Repair needs a slope between 0 and 1, and R² of at least {MIN_R2}.",
        ),
        Check(
            robust,
            bool(r2 > max(summary.null_unrelated, summary.null_coupled) and disjoint * slope > 0),
            f"One time in twenty, the best {unit} reaches R² {summary.null_unrelated:.2f} with CE "
            f"shuffled across tables, and {summary.null_coupled:.2f} with TE shuffled. With "
            f"separate donors for the two axes the slope is {disjoint:+.2f}. The fit must beat "
            "both and keep its sign.",
        ),
    )
