"""The study's conclusion. The headline and its explanation need no term to be defined."""

import math
from dataclasses import dataclass

import pandas as pd

from hooked_tabular.studies.intervals import MIN_REPEATS
from hooked_tabular.studies.self_repair.statistics import MIN_DE_SPREAD, MIN_R2, Summary, spoken
from hooked_tabular.studies.wording import counted, listed, number

MIN_COMPENSATION = 0.25
"""The share of the direct effect that must be made up for CE to count as comparable to DE."""
MOST_NAMED = 4

MEANINGS = {
    "redundant": "makes little difference",
    "indirectly important": "matters only because the rest of the model reads what it wrote",
    "load-bearing": "changes the answer directly, and the rest of the model does nothing about it",
    "repaired": "harms the answer directly, and the rest of the model makes up for some of that",
    "amplified": "harms the answer directly, and the rest of the model makes that worse",
    "negative direct effect": "helps the answer directly, and the rest of the model reacts to that",
}
"""What replacing a unit does, in each region."""


@dataclass(frozen=True)
class Check:
    """One of the verdict's three questions, with its answer."""

    question: str
    """The question, as the report asks it."""
    passed: bool
    """Whether the answer is yes."""
    evidence: str
    """The numbers behind the answer, in sentences."""
    tested: bool = True
    """False if there was nothing to test."""

    @property
    def answer(self) -> str:
        """The answer in words: yes, no, or not tested."""
        return "Yes." if self.passed else "No." if self.tested else "Not tested."


@dataclass(frozen=True)
class Verdict:
    """The study's conclusion."""

    headline: str
    """The outcome, in one sentence."""
    explanation: str
    """What that means, in plain words."""
    checks: tuple[Check, ...] = ()
    """The three checks, or none if there are too few tables."""


def judge(summary: Summary, unit: str = "layer") -> Verdict:
    """The paper's two criteria, then whether the second could have come about without repair."""
    if summary.n_tables < MIN_REPEATS:
        needed = (
            f"A verdict needs at least {MIN_REPEATS} tables on which the model does better than "
            f"chance, and this run has {summary.n_tables}."
        )
        return Verdict("Too few tables for a verdict.", _with_counts(needed, summary, unit))
    checks = mass, fit, robust = (_mass(summary, unit), *_fit(summary, unit))
    rest = "The rest of the model"
    if mass.passed and robust.passed:
        headline = "Evidence of self-repair."
        words = f"{rest} makes up for much of a lost {unit}, and for more where more was lost."
    elif mass.passed and fit.passed:
        headline = "Signs of self-repair, but not proof."
        words = (
            f"{rest} makes up for much of a lost {unit}. It seems to make up for more where more "
            "was lost, but chance could give that pattern."
        )
    elif mass.passed:
        headline = "Weak evidence of self-repair."
        words = f"{rest} makes up for much of a lost {unit}, but " + (
            "not in proportion to what was lost, as repair would."
            if fit.tested
            else "the tables are too alike to show whether that is in proportion to what was lost."
        )
    else:
        headline = "No evidence of self-repair."
        words = f"{rest} does not reliably make up for a lost {unit}."
        if robust.passed:
            headline = "No evidence of self-repair overall."
            words += (
                f" Only for {listed(map(spoken, _meeting(summary, 'beats_chance').index))} does "
                "its reaction grow with the loss more closely than chance would give."
            )
        elif fit.passed:
            words += (
                f" For {counted(len(_meeting(summary)), unit)} its reaction does grow with the "
                "loss, but chance could give that pattern."
            )
    return Verdict(headline, _with_counts(words, summary, unit), checks)


def _with_counts(words: str, summary: Summary, unit: str) -> str:
    sentences, regions = [words], summary.pooled["region"]
    if len(regions):
        commonest = summary.shares["share"].idxmax()
        sentences += [
            f"Of {counted(len(regions), 'case')}, each one {unit} on one table, "
            f"{(regions == 'repaired').sum() or 'none'} showed repair.",
            f"Most often, in {(regions == commonest).sum()}, the loss of the {unit} "
            f"{MEANINGS[commonest]}.",
        ]
    if apart := sorted({*summary.points["table"]} - {*summary.pooled["table"]}):
        sentences.append(f"Not counted, as the score is at chance there: {listed(apart)}.")
    return " ".join(sentences)


def _mass(summary: Summary, unit: str) -> Check:
    value, low, high = summary.compensation
    evidence = f"No {unit} that something follows has a DE above the threshold."
    if not math.isnan(value):
        interval = f"95% interval {number(low, '.0%')} to {number(high, '.0%')}"
        if math.isnan(low):
            interval = f"in fewer than {MIN_REPEATS} tables, too few for an interval"
        does = f"makes up for {value:.0%} of" if value >= 0 else f"adds {-value:.0%} to"
        evidence = (
            f"In the {counted(summary.n_damaged, 'case')} with a DE above the threshold and a "
            f"later sublayer to react, the rest of the model {does} the direct harm: CE is "
            f"{number(value, '.0%')} of DE ({interval}). Repair needs at least "
            f"{MIN_COMPENSATION:.0%}, and an interval above 0."
        )
    question = "Is much of the direct effect reliably made up for?"
    passed = value >= MIN_COMPENSATION and low > 0
    return Check(question, bool(passed), evidence, tested=not math.isnan(value))


def _fit(summary: Summary, unit: str) -> tuple[Check, Check]:
    """Every eligible unit is tested. The nulls are of the highest R², so they allow for that."""
    follows = f"For some {unit}, does compensation grow with the direct effect?"
    robust = "Is that closer than chance would give?"
    fits, meeting, beating = summary.fits, _meeting(summary), _meeting(summary, "beats_chance")
    rule = (
        f"The line of CE against DE needs a slope between 0 and 1, and R² of at least {MIN_R2}. "
        f"It is tested where DE varies between tables by {MIN_DE_SPREAD} or more"
    )
    tested = (
        f"{rule}: for {fits['eligible'].sum()} of the {counted(len(fits), unit)} that a later "
        "sublayer can react to."
    )
    if len(meeting):
        tested += f" It is met by {len(meeting)}: {_named(meeting)}."
    elif summary.best is not None:
        tested += f" None meets it. The highest R² is that of {_named(fits.loc[[summary.best]])}."
    if untested := (fits["meets_rule"] & ~fits["eligible"]).sum():
        tested += f" Of the others, {untested} would meet it, on effects too small to count."
    evidence = "No line meets the rule above."
    if len(meeting):
        evidence = (
            f"With the tables shuffled, the best of the tested {unit}s reaches R² "
            f"{number(max(summary.null_unrelated, summary.null_coupled))} one time in twenty. A "
            "line must beat that, and keep its slope's sign when CE and DE use separate donors. "
        )
        if len(beating):
            evidence += f"Both hold for {_named(beating)}."
        elif meeting["disjoint_slope"].isna().all():
            evidence += "That takes two donors for each table, which this run does not have."
        else:
            evidence += "None does both."
    return (
        Check(follows, bool(len(meeting)), tested, summary.best is not None),
        Check(robust, bool(len(beating)), evidence, bool(len(meeting))),
    )


def _meeting(summary: Summary, *also: str) -> pd.DataFrame:
    chosen = summary.fits[["eligible", "meets_rule", *also]].all(axis=1)
    return summary.fits[chosen].sort_values("r2", ascending=False)


def _named(fits: pd.DataFrame) -> str:
    names = [
        f"{spoken(str(unit))} (slope {number(fit['slope'], '+.2f')}, R² {number(fit['r2'])})"
        for unit, fit in fits[:MOST_NAMED].iterrows()
    ]
    return listed([*names, f"{len(fits) - MOST_NAMED} more"] if len(fits) > MOST_NAMED else names)
