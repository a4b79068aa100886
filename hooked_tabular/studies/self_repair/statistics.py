"""From effects to regions, fits, intervals and nulls. Tables are the unit of every resampling."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float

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
MIN_TABLES = 4
"""With fewer, a line through the tables or an interval over them says nothing."""
MIN_DE_SPREAD = 0.1
"""The paper's best layer is chosen among those whose DE has this deviation over tables."""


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


def _interval(draws: np.ndarray) -> np.ndarray:
    """The central 95% of each column's defined draws."""
    return pd.DataFrame(draws).quantile([0.025, 0.975]).to_numpy()


def _mean_where(values: Points, chosen: np.ndarray) -> np.ndarray:
    count = chosen.sum(axis=(-2, -1))
    return (values * chosen).sum(axis=(-2, -1)) / np.where(count, count, np.nan)


@dataclass(frozen=True)
class Summary:
    """The statistics of one reducer and one kind of freezing."""

    points: pd.DataFrame
    """Per table and unit: te, de, ce and region, and the standard errors over donors."""
    shares: pd.DataFrame
    """Per region: share, low, high."""
    mean_ce: tuple[float, float, float]
    """Over the points with |DE| > τ, as published: the mean, low and high."""
    compensation: tuple[float, float, float]
    """CE over DE, summed over the points with DE > τ that something follows: value, low, high."""
    fits: pd.DataFrame
    """Per unit that something follows; the others' CE is 0. Empty with too few tables."""
    best: str | None
    """The eligible unit with the highest R²."""
    null_unrelated: float
    """95th percentile of the best unit's R² when CE is shuffled across tables."""
    null_coupled: float
    """The same when TE is shuffled and CE recomputed, which keeps the DE that CE contains."""

    @property
    def n_tables(self) -> int:
        return self.points["table"].nunique()


def unit_names(lines: pd.DataFrame, columns: list[str]) -> pd.Series:
    """A name for each line's unit: "3", "3.mlp" or "3.sample_attn.1"."""
    return lines[columns].astype(str).agg(".".join, axis=1)


def summarise(lines: pd.DataFrame, last: Collection[str], settings: Settings) -> Summary:
    """`lines` has te and de for each table, unit and donor. Nothing follows the `last` units."""
    names = unit_names(lines, settings.unit_columns)
    units = pd.Index(names.unique(), name="unit")
    lines = lines.assign(unit=pd.Categorical(names, units))
    grouped = lines.groupby(["table", "unit"], observed=True)
    points = grouped[settings.unit_columns].first().join(grouped[["te", "de"]].mean())
    points = points.join(grouped[["te", "de"]].sem().add_suffix("_error"))
    te, de = (points[kind].to_numpy().reshape(-1, len(units)) for kind in ("te", "de"))
    ce, tau = de - te, settings.threshold
    region = regions(te, de, tau)
    points = points.assign(ce=ce.ravel(), region=region.ravel()).reset_index()

    rng = np.random.default_rng(settings.seed)
    n_tables = len(te)
    enough = n_tables >= MIN_TABLES
    boot = rng.integers(n_tables, size=(settings.n_resamples, n_tables))

    def estimate(
        values: Points, chosen: np.ndarray, per: Points | None = None
    ) -> tuple[float, float, float]:
        def of(tables: np.ndarray) -> np.ndarray:
            mean = _mean_where(values[tables], chosen[tables])
            return mean if per is None else mean / _mean_where(per[tables], chosen[tables])

        spread = chosen.any(axis=1).sum() >= MIN_TABLES
        low, high = _interval(of(boot))[:, 0] if spread else (np.nan, np.nan)
        return float(of(np.arange(n_tables))), low, high

    everywhere = np.ones_like(te, dtype=bool)
    shares = pd.DataFrame(
        [estimate(region == name, everywhere) for name in REGIONS],
        index=pd.Index(REGIONS, name="region"),
        columns=["share", "low", "high"],
    )
    followed = ~units.isin(last)
    fits = _fits(lines, te, de, boot).set_axis(units)
    eligible = (followed & enough & fits["eligible"] & fits["r2"].notna()).to_numpy()

    def null(ce_draws: Points) -> float:
        r2 = pd.DataFrame(line_fit(de, ce_draws)[1][:, eligible])
        return r2.max(axis=1).quantile(0.95) if eligible.any() else np.nan

    shuffles = rng.permuted(np.tile(np.arange(n_tables), (settings.n_resamples, 1)), axis=1)
    return Summary(
        points=points,
        shares=shares,
        mean_ce=estimate(ce, abs(de) > tau),
        compensation=estimate(ce, (de > tau) & followed, per=de),
        fits=fits[followed & enough],
        best=fits.loc[eligible, "r2"].idxmax() if eligible.any() else None,
        null_unrelated=null(ce[shuffles]),
        null_coupled=null(de - te[shuffles]),
    )


def _fits(lines: pd.DataFrame, te: Points, de: Points, boot: np.ndarray) -> pd.DataFrame:
    slope, r2 = line_fit(de, de - te)
    low, high = _interval(line_fit(de[boot], (de - te)[boot])[0])
    te_slope, te_r2 = line_fit(de, te)
    fits = {
        "slope": slope,
        "slope_low": low,
        "slope_high": high,
        "r2": r2,
        "te_slope": te_slope,
        "te_r2": te_r2,
        "disjoint_slope": _disjoint_slope(lines),
        "de_spread": de.std(axis=0),
        "eligible": de.std(axis=0) >= MIN_DE_SPREAD,
    }
    return pd.DataFrame(fits)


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
