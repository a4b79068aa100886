"""The experiments. Each yields lines of (panel, series, x, value) for one seed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from sklearn.metrics import r2_score

from hooked_tabular import activations, interventions, lens, plots, probes
from hooked_tabular.data.table import Table
from hooked_tabular.errors import InputError
from hooked_tabular.model import HookedTabularTransformer

Line = tuple[str, str, int, float]

N_FITS, N_GROUPS = 20, 10
PROBE_DEPTH_AT = 8 / 12
"""How far up the model the paper compares probes of different depths."""

SERIES = plots.PROBE_SERIES | {"mse": "mse"}
SEPARATE, SEPARATE_SHARE = "separate fits: α", "separate fits: α / √(α² + β²)"
SWITCH, SWITCH_GROUPED = "one fit: held-out rows", "one fit: held-out groups"
LINEAR, PRODUCT = "z = αx + βy", "z = a·b + c"
REMOVED, STEERED = "removed: R² lost", "steered by one unit of a·b: change in z"
COSINE = "cosine with the direction of c"
LENS, PROBED, RANDOM = "logit lens", "probed direction", "random direction"


@dataclass(frozen=True)
class Settings:
    """The choices that a study's numbers depend on."""

    n_seeds: int = 3
    """How many times each experiment is repeated."""
    seed: int = 0
    """The first of the seeds."""
    n_context: int = 1000
    """The context rows of each table."""
    n_test: int = 1000
    """Its test rows. The intermediates use half of both kinds, and each separate fit a tenth."""
    max_probe_depth: int = 5
    """The most hidden layers that a probe is given."""

    def __post_init__(self) -> None:
        if min(self.n_context, self.n_test) < 100 or min(self.n_seeds, self.max_probe_depth) < 1:
            raise InputError(
                f"This needs 100 context and test rows, a seed and a probe depth: {self}."
            )


def run_experiment(
    model: HookedTabularTransformer, name: str, settings: Settings, seed: int
) -> list[tuple]:
    lines = getattr(Experiments(model, settings, seed), name)()
    return [(*keys, float(value)) for *keys, value in lines]


class Experiments:
    """Each public method is an experiment. Inputs are standard normal."""

    def __init__(self, model: HookedTabularTransformer, settings: Settings, seed: int) -> None:
        self.model, self.settings, self.seed = model, settings, seed
        self.probe = partial(probes.probe, model, seed=seed, progress=False)

    def coefficients(self) -> Iterator[Line]:
        weights = self._rng(0).integers(1, 11, (N_FITS, 2))
        tables = [
            self._table(10 + i, "xy", partial(np.dot, b=w), 10) for i, w in enumerate(weights)
        ]
        alpha, beta = weights.repeat(len(tables[0].X_test), axis=0).T.astype(float)
        # The target is standardised, so of α and β only their ratio reaches the network.
        targets = {SEPARATE: alpha, SEPARATE_SHARE: alpha / np.hypot(alpha, beta)}
        yield from _by_depth(self.probe(tables, targets, tokens=None, n_folds=5))
        table, alpha, tokens = self._switch
        yield from _by_depth(self.probe(table, {SWITCH: alpha}, tokens=tokens))
        yield from _by_depth(
            self.probe(table, {SWITCH_GROUPED: alpha}, tokens=tokens, groups=alpha, n_folds=5)
        )

    def coefficient_depth(self) -> Iterator[Line]:
        table, alpha, tokens = self._switch
        return self._by_probe_depth(SWITCH, table, alpha, tokens)

    def intermediates(self) -> Iterator[Line]:
        table = self._product(2)
        yield from _by_depth(self.probe(table, {"a·b": _ab(table)}, tokens=None))

        def ratio(d: pd.DataFrame) -> pd.Series:
            d["b"] += 0.5 * np.sign(d.b)  # near zero, a / b would have no variance to explain
            return d.a / d.b + d.c

        table = self._table(3, "abc", ratio, 2)
        yield from _by_depth(
            self.probe(table, {"a/b": table.X_test.a / table.X_test.b}, tokens=None)
        )

    def intermediate_depth(self) -> Iterator[Line]:
        table = self._product(2)
        return self._by_probe_depth("a·b", table, _ab(table), None)

    def answer(self) -> Iterator[Line]:
        for name, table in self._formulas.items():
            yield from _by_depth(self.probe(table, {name: table.y_test}))

    def lens(self) -> Iterator[Line]:
        for name, table in self._formulas.items():
            decoded = (
                self.model.decode(lens.logit_lens(self.model, table), table)[:, 0].cpu().numpy()
            )
            for depth, prediction in enumerate(decoded):
                yield name, LENS, depth, r2_score(table.y_test, prediction)
                yield name, "mse", depth, np.square(table.y_test - prediction).mean()

    def inputs(self) -> Iterator[Line]:
        table = self._formulas[PRODUCT]
        return _by_depth(self.probe(table, {**table.X_test, "a·b": _ab(table)}))

    def causal(self) -> Iterator[Line]:
        """Directions for a·b are fitted on half the test rows, and tried on the rest."""
        model, table = self.model, self._product(2)
        inputs, half = model.encode(table), len(table.X_test) // 2
        truth, clean = np.asarray(table.y_test)[half:], model.predict(inputs)[half:]
        where: dict[str, Any] = {"rows": "test", "tokens": "label"}
        streams = activations.collect(model, inputs, "hook_resid_post").values
        for depth, (name, x) in enumerate(streams.items(), start=1):
            vectors = torch.from_numpy(x[:half])
            weights, pattern = probes.directions(vectors, _ab(table)[:half], self.seed)
            random = interventions.random_direction(pattern, self.seed + depth)
            for series, read, push in (
                (PROBED, weights, pattern),
                (RANDOM, random, random),
            ):
                remove = interventions.project_out(read, vectors.mean(dim=0), **where)
                with model.hooks([(name, remove)]):
                    lost = r2_score(truth, clean) - r2_score(truth, model.predict(inputs)[half:])
                with model.hooks([(name, interventions.steer(push, **where))]):
                    moved = np.mean(model.predict(inputs)[half:] - clean)
                yield REMOVED, series, depth, lost
                yield STEERED, series, depth, moved
            other = probes.directions(vectors, table.X_test.c[:half], self.seed)[1]
            yield (
                COSINE,
                PROBED,
                depth,
                torch.cosine_similarity(pattern, other, dim=0).item(),
            )

    def _rng(self, purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, purpose])

    def _table(
        self, purpose: int, columns: str, formula: Callable[[pd.DataFrame], Any], shrink: int = 1
    ) -> Table:
        n_context, n_test = self.settings.n_context // shrink, self.settings.n_test // shrink
        x = pd.DataFrame(
            self._rng(purpose).normal(size=(n_context + n_test, len(columns))),
            columns=list(columns),
        )
        z = np.asarray(formula(x))
        return Table(x[:n_context], z[:n_context], x[n_context:], z[n_context:])

    def _product(self, shrink: int) -> Table:
        return self._table(2, "abc", lambda d: d.a * d.b + d.c, shrink)

    @cached_property
    def _formulas(self) -> dict[str, Table]:
        alpha, beta = self._rng(4).integers(1, 11, 2)
        return {
            LINEAR: self._table(5, "xy", lambda d: alpha * d.x + beta * d.y),
            PRODUCT: self._product(1),
        }

    @cached_property
    def _switch(self) -> tuple[Table, np.ndarray, list[int]]:
        """One table in which a code picks α = β; each test row's α; the tokens without the code.

        The code comes after the two inputs, so that a model that pairs columns leaves it alone.
        """
        rng = self._rng(6)
        codes = rng.choice(1000, N_GROUPS, replace=False)
        group = rng.permutation(self.settings.n_context + self.settings.n_test) % N_GROUPS

        def formula(d: pd.DataFrame) -> pd.Series:
            d["switch"] = codes[group]
            return (group + 1) * (d.x + d.y)

        table = self._table(7, "xy", formula)
        layout = self.model.layouts(table)["blocks"]
        tokens = [
            token for token in range(layout.n_tokens) if token not in layout.tokens_of("switch")
        ]
        return table, group[self.settings.n_context :] + 1.0, tokens

    def _by_probe_depth(
        self, panel: str, table: Table, target: Any, tokens: list[int] | None
    ) -> Iterator[Line]:
        site = f"blocks.{probed_depth(self.model.cfg.n_layers) - 1}.hook_resid_post"
        for depth in range(self.settings.max_probe_depth + 1):
            kind = probes.MLP(depth) if depth else probes.Ridge()
            result = self.probe(table, target, kind, site, tokens, n_folds=1)
            yield from (
                (panel, series, depth, result[name].item()) for name, series in SERIES.items()
            )


def probed_depth(n_layers: int) -> int:
    return max(1, round(PROBE_DEPTH_AT * n_layers))


def _ab(table: Table) -> np.ndarray:
    return (table.X_test.a * table.X_test.b).to_numpy()


def _by_depth(result: xr.Dataset) -> Iterator[Line]:
    for target in result["target"].to_numpy():
        for name, series in SERIES.items():
            values = result[name].sel(target=target).broadcast_like(result["site"]).to_numpy()
            yield from ((str(target), series, depth, value) for depth, value in enumerate(values))
