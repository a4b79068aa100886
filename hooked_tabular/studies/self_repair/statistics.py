"""From effects to regions, fits, intervals and nulls. Each table counts as one observation."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.stats import t as student

from hooked_tabular import intervals
from hooked_tabular.studies.intervals import MIN_REPEATS
from hooked_tabular.studies.self_repair.measure import Settings

Points = Float[np.ndarray, "*draw table unit"]

REGIONS = {
    "redundant": "|DE| ≤ τ and |TE| ≤ τ",
    "indirectly important": "|DE| ≤ τ and |TE| > τ",
    "load-bearing": "|DE| > τ and |CE| ≤ τ",
    "repaired": "DE > τ and CE > τ",
    "amplified": "DE > τ and CE < −τ",
    "negative direct effect": "DE < −τ and |CE| > τ",
}
MIN_DE_SPREAD = 0.1
"""The paper's best layer is chosen among those whose DE has this deviation over tables."""
MIN_R2 = 0.5
FIT_COLUMNS = (
    *("slope", "slope_low", "slope_high", "r2", "te_slope", "te_r2", "disjoint_slope"),
    *("de_spread", "eligible", "meets_rule", "beats_chance"),
)


def regions(te: np.ndarray, de: np.ndarray, threshold: float) -> np.ndarray:
    ce, small = de - te, abs(de) <= threshold
    rules = [
        small & (abs(te) <= threshold),
        small,
        abs(ce) <= threshold,
        (de > threshold) & (ce > threshold),
        de > threshold,
    ]
    *named, rest = REGIONS
    return np.select(rules, named, default=rest)


def line_fit(x: Points, y: Points) -> tuple[np.ndarray, np.ndarray]:
    """Per unit, the slope and R² of least squares over tables, with an intercept."""
    x, y = (v - v.mean(axis=-2, keepdims=True) for v in (x, y))
    xy, xx, yy = ((a * b).sum(axis=-2) for a, b in ((x, y), (x, x), (y, y)))
    xx, yy = (np.where(v > 1e-20, v, np.nan) for v in (xx, yy))
    return xy / xx, xy**2 / (xx * yy)


class Estimate(NamedTuple):
    """A value with its 95% interval over tables, which is NaN if too few tables have a part."""

    value: float
    low: float
    high: float


def ratio(values: Points, weights: Points) -> Estimate:
    """The sum of the values over that of the weights, with Student's interval.

    With few tables, the central 95% of resampled ratios would hold the truth far less often.
    """
    above, below = (x.sum(axis=1)[weights.any(axis=1)] for x in (values, weights))
    n, value = len(above), above.sum() / below.sum() if len(above) else np.nan
    if n < MIN_REPEATS:
        return Estimate(float(value), np.nan, np.nan)
    error = (above - value * below).std(ddof=1) * n**0.5 / below.sum()
    reach = intervals.reach(error, n)
    return Estimate(float(value), float(value - reach), float(value + reach))


def _share(chosen: Points) -> Estimate:
    """Tables that all have the same share, such as none, do not show that it is certain."""
    value, low, high = ratio(chosen, np.ones_like(chosen))
    if not high - low > 1e-12:
        return Estimate(value, np.nan, np.nan)
    return Estimate(value, max(low, 0), min(high, 1))


@dataclass(frozen=True)
class Summary:
    """The statistics of one reducer and one kind of freezing, over the pooled tables."""

    points: pd.DataFrame
    """Per table, pooled or not, and unit: te, de, ce, region, and standard errors over donors."""
    shares: pd.DataFrame
    """Per region: share, low, high."""
    mean_ce: Estimate
    """Over the points with |DE| > τ, as published."""
    compensation: Estimate
    """CE over DE, summed over the points with DE > τ that something follows."""
    n_damaged: int
    """How many such points there are."""
    fits: pd.DataFrame
    """Per unit that something follows; the others' CE is 0. Empty with too few tables."""
    best: str | None
    """The eligible unit with the highest R², which is the one that the paper reports."""
    null_unrelated: float
    """95th percentile of the best unit's R² when CE is shuffled across tables."""
    null_coupled: float
    """The same when TE is shuffled and CE recomputed, which keeps the DE that CE contains."""

    @property
    def pooled(self) -> pd.DataFrame:
        return self.points[self.points["pooled"]]

    @property
    def n_tables(self) -> int:
        """Those that are pooled."""
        return self.pooled["table"].nunique()


def unit_names(lines: pd.DataFrame, columns: list[str]) -> pd.Series:
    """A name for each line's unit: "3", "3.mlp" or "3.sample_attn.1"."""
    return lines[columns].astype(str).agg(".".join, axis=1)


def spoken(unit: str) -> str:
    """A unit's name for a sentence: "layer 3", "layer 3 mlp" or "layer 3 sample_attn head 1"."""
    parts = zip(("layer ", "", "head "), unit.split("."), strict=False)
    return " ".join(word + part for word, part in parts)


def summarise(
    lines: pd.DataFrame, last: Collection[str], settings: Settings, at_chance: Collection[str] = ()
) -> Summary:
    """`lines` has te and de for each table, unit and donor. Nothing follows the `last` units."""
    names, tau = unit_names(lines, settings.unit_columns), settings.threshold
    units = pd.Index(names.unique(), name="unit")
    lines = lines.assign(unit=pd.Categorical(names, units))
    points = _points(lines, settings)
    points["pooled"] = ~points["table"].isin(at_chance)
    te, de, ce, region = (
        points.loc[points["pooled"], kind].to_numpy().reshape(-1, len(units))
        for kind in ("te", "de", "ce", "region")
    )
    shares = pd.DataFrame(
        [_share(region == name) for name in REGIONS], pd.Index(REGIONS, name="region")
    )
    followed = ~units.isin(last)
    sizeable, damaged = abs(de) > tau, (de > tau) & followed
    fits, nulls = pd.DataFrame(index=units[:0], columns=FIT_COLUMNS), [np.nan, np.nan]
    if len(te) >= MIN_REPEATS:
        fits = _fits(lines[~lines["table"].isin(at_chance)], te, de).set_axis(units)
        eligible = (followed & fits["eligible"] & fits["r2"].notna()).to_numpy()
        if eligible.any():
            nulls = _nulls(te[:, eligible], de[:, eligible], settings)
        # With few tables, some shuffles change nothing, and such a tie must not count.
        above = fits["r2"] > max(nulls) + 1e-9
        fits["beats_chance"] = eligible & above & (fits["disjoint_slope"] * fits["slope"] > 0)
        fits = fits[followed]
    candidates = fits["r2"][fits["eligible"].astype(bool)].dropna()
    return Summary(
        points,
        shares.rename(columns={"value": "share"}),
        ratio(ce * sizeable, sizeable),
        ratio(ce * damaged, de * damaged),
        int(damaged.sum()),
        fits,
        candidates.idxmax() if len(candidates) else None,
        *nulls,
    )


def _points(lines: pd.DataFrame, settings: Settings) -> pd.DataFrame:
    grouped = lines.groupby(["table", "unit"], observed=True)
    effects = grouped[["te", "de"]]
    errors = effects.sem().where(effects.count() >= MIN_REPEATS).add_suffix("_error")
    points = grouped[settings.unit_columns].first().join([effects.mean(), errors])
    te, de = points["te"].to_numpy(), points["de"].to_numpy()
    return points.assign(ce=de - te, region=regions(te, de, settings.threshold)).reset_index()


def _fits(lines: pd.DataFrame, te: Points, de: Points) -> pd.DataFrame:
    slope, r2 = line_fit(de, de - te)
    freedom, spread = len(te) - 2, de.std(axis=0)
    unexplained = (de - te - slope * de).std(axis=0)
    reach = student.ppf(0.975, freedom) * unexplained / spread.clip(1e-10) / freedom**0.5
    columns = (
        *(slope, slope - reach, slope + reach, r2, *line_fit(de, te), _disjoint_slope(lines)),
        *(spread, spread >= MIN_DE_SPREAD, (r2 >= MIN_R2) & (slope > 0) & (slope < 1), False),
    )
    return pd.DataFrame(dict(zip(FIT_COLUMNS, columns, strict=True)))


def _nulls(te: Points, de: Points, settings: Settings) -> list[float]:
    """What the highest R² of these units reaches one time in twenty, with CE and TE shuffled."""
    orders = np.tile(np.arange(len(te)), (settings.n_resamples, 1))
    shuffles = np.random.default_rng(settings.seed).permuted(orders, axis=1)
    return [
        pd.DataFrame(line_fit(de, ce)[1]).max(axis=1).quantile(0.95)
        for ce in ((de - te)[shuffles], de - te[shuffles])
    ]


def _disjoint_slope(lines: pd.DataFrame) -> np.ndarray:
    """CE from one half of the donors on DE from the other, both ways round.

    A draw's noise enters DE and CE alike, and gives a positive slope where nothing is repaired.
    """
    lines = lines.assign(unit=lines["unit"].cat.codes)
    half = lines.groupby(["table", "unit"]).cumcount() % 2
    means = lines.groupby(["table", "unit", half.rename("half")])[["te", "de"]].mean()
    means = means.to_xarray().reindex(half=[0, 1]).transpose("half", "table", "unit")
    te, de = means["te"].to_numpy(), means["de"].to_numpy()
    return line_fit(de[::-1], de - te)[0].mean(axis=0)
