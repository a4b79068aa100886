"""Probing every depth, with the controls that say what a score means."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
import torch
import xarray as xr
from jaxtyping import Float
from sklearn.metrics import r2_score, recall_score
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from hooked_tabular import activations
from hooked_tabular.core import names
from hooked_tabular.core.indices import Rows, Tokens
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.errors import InputError, some
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.probes import splits
from hooked_tabular.probes.models import Features, Logistic, Probe, Ridge
from hooked_tabular.sweeps.stacking import stack
from hooked_tabular.sweeps.tables import Tables, each, encode_all
from hooked_tabular.system import memory
from hooked_tabular.system.progress import progress_bar

if TYPE_CHECKING:
    from distributed import Client


def probe(
    model: HookedTabularTransformer,
    tables: Tables,
    target: Any,
    kind: Probe | None = None,
    sites: names.NamesFilter | None = None,
    tokens: Tokens = "label",
    rows: Rows = "test",
    groups: Any = None,
    n_folds: int = 3,
    transfer: bool = False,
    seed: int = 0,
    progress: bool = True,
    per_table: bool = False,
    client: Client | None = None,
) -> xr.Dataset:
    """How well `target` can be read from each site, on rows that the probe has not seen.

    Args:
        target: One value for each row that is read, the tables end to end; or a dict of such,
            which adds a `target` dimension.
        kind: `Ridge()`, `Logistic()` or `MLP(depth)`. By default ridge for numbers with more than
            two values, and logistic for anything else.
        sites: As in `activations.collect`; by default the stream at each depth.
        tokens: A row's vectors at these tokens are joined end to end.
        rows: "test" or "context". A context row is given its label, so there a target that the
            label determines is refused. The `answer` control says how much of any other it gives.
        groups: One value for each row; a group is never split between training and scoring.
            If the target varies mostly between tables, the tables are the groups.
        n_folds: Held-out predictions are pooled over the folds. 1 holds out a fifth, once.
        transfer: Also score each site's probe, unchanged, on every other site.
        per_table: Fit and score probes in each table alone, which adds a `table` dimension. By
            default the tables' rows are pooled.
        client: A Dask client, whose workers share out the tables.

    Returns:
        R² or balanced accuracy over `site`: `score`, `train` (on the probe's own rows), and the
        controls `shuffled` (targets) and `untrained` (network). Without `site`: the controls
        `inputs` (the encoded cells), `answer` (the true label alone) and `both`. Also `mse` for
        numbers, and with `transfer`, that over `site` and `tested_at`.
    """
    if not isinstance(rows, str) or rows not in ("test", "context"):
        raise InputError(
            f'Probes take rows="test" or "context", not {rows!r}: context rows hold their labels, '
            "so a mixture would leak."
        )
    encoded = encode_all(model, tables)
    owners = np.repeat(np.arange(len(encoded)), [_n_rows(one, rows) for one in encoded.values()])
    several = isinstance(target, Mapping)
    targets = {
        n: _per_row(t, owners, "target", f"{rows} rows")
        for n, t in (target if several else {"": target}).items()
    }
    groups = None if groups is None else _per_row(groups, owners, "groups", f"{rows} rows")
    sites = None if sites is None else names.select(sites, model.points)
    if per_table:
        work = partial(
            _probe_one,
            kind=kind,
            sites=sites,
            tokens=tokens,
            rows=rows,
            n_folds=n_folds,
            transfer=transfer,
            seed=seed,
        )
        own = {
            name: (
                inputs,
                {n: y[owners == i] for n, y in targets.items()}
                if several
                else targets[""][owners == i],
                None if groups is None else groups[owners == i],
            )
            for i, (name, inputs) in enumerate(encoded.items())
        }
        return stack(dict(each(work, model, own, client, progress)), "table")
    if rows == "context":
        labels = np.concatenate([one.y_context[0].cpu().numpy() for one in encoded.values()])
        for y in targets.values():
            splits.check_not_the_label(y, labels, owners, model.cfg.task == "classification")
    baselines = _baselines(model, list(encoded.values()), rows)
    fitted = {
        name: _Target(y, kind, splits.choose_groups(y, owners, groups), n_folds, seed)
        for name, y in targets.items()
    }

    trained, random = (
        _features(m, encoded, sites, rows, tokens, progress, client)
        for m in (model, untrained(model, seed))
    )
    if transfer and len({x.shape for x in trained.values()}) > 1:
        raise InputError("transfer needs sites of one width.")
    results = []
    with progress_bar(len(fitted) * len(trained), "probes", progress) as bar:
        for one in fitted.values():
            by_site = []
            for name, x in trained.items():
                scores = one.run(x, list(trained.values()) if transfer else [])
                scores["shuffled"] = one.run(x, shuffle=True)["score"]
                scores["untrained"] = one.run(random[name])["score"]
                by_site.append(xr.Dataset(scores))
                bar.update()
            result = xr.concat(by_site, "site").assign_coords(site=list(trained))
            results.append(
                result.assign({name: one.run(x)["score"] for name, x in baselines.items()})
            )
    result = (
        xr.concat(results, "target", data_vars="all").assign_coords(target=list(fitted))
        if several
        else results[0]
    )
    return result.assign_coords(tested_at=list(trained)) if transfer else result


def _probe_one(model: HookedTabularTransformer, own: tuple, **options: Any) -> xr.Dataset:
    inputs, target, groups = own
    return probe(model, inputs, target, groups=groups, progress=False, **options)


def _n_rows(inputs: Inputs, rows: str) -> int:
    return inputs.n_test if rows == "test" else inputs.n_context


def directions(
    vectors: Float[Tensor, "row width"], target: Any, seed: int = 0
) -> tuple[Float[Tensor, " width"], Float[Tensor, " width"]]:
    """The weights that a ridge probe reads with, and the vectors' change per unit of the target.

    Project the first out, and steer with the second, on other rows than they were fitted on.
    """
    vectors = vectors if isinstance(vectors, Tensor) else torch.tensor(vectors)
    x = vectors.detach().cpu().double().numpy()
    y = _per_row(target, x, "target").astype(float)
    scaler = StandardScaler().fit(x)
    tune = np.random.default_rng(seed).permutation(len(x)) < len(x) / 4
    weights = Ridge().solve(scaler.transform(x), y, tune)[0] / scaler.scale_
    pattern = (y - y.mean()) @ x / (len(y) * y.var())
    return vectors.new_tensor(weights), vectors.new_tensor(pattern)


@torch.no_grad()
def untrained(model: HookedTabularTransformer, seed: int = 0) -> HookedTabularTransformer:
    """The same architecture, each weight redrawn from a normal with its mean and spread."""
    state, generator = model.state_dict(), torch.Generator().manual_seed(seed)
    memory.require(
        sum(x.nbytes for x in state.values()),
        model.device,
        "The untrained control",
        "It is a second copy of the model.",
    )
    # A copy of the module tree as it is now, whose parts may have been replaced, without its hooks.
    new: dict[int, Any] = {id(buffer): buffer for buffer in model.buffers()}
    for point in model.points.values():
        new |= {id(point.handles): [], id(point.ctx): {}}
    for weight in model.parameters():
        noise = torch.randn(weight.shape, generator=generator, dtype=torch.float32, device="cpu")
        drawn = weight.mean() + weight.std(correction=0) * noise.to(weight)
        new[id(weight)] = torch.nn.Parameter(drawn)
    copy = deepcopy(model, new)
    copy.checkpoint = None
    return copy


class _Target:
    """One target, with its folds."""

    def __init__(
        self, y: np.ndarray, kind: Probe | None, groups: np.ndarray, n_folds: int, seed: int
    ) -> None:
        n_values, numeric = len(pd.unique(y)), y.dtype.kind in "iuf"
        self.kind = kind or (Ridge() if numeric and n_values > 2 else Logistic())
        if n_values < 2 or not (
            self.kind.classify or y.dtype.kind in "biuf" and np.isfinite(y).all()
        ):
            raise InputError(
                f"{self.kind} cannot fit a target with the values {some(pd.unique(y))}."
            )
        self.y = pd.factorize(y)[0] if self.kind.classify else y.astype(float)
        self.shuffled = splits.shuffled(self.y, groups, seed)
        self.folds, self.seed = splits.make_folds(groups, n_folds, seed), seed

    def run(
        self, x: Features, others: Sequence[Features] = (), shuffle: bool = False
    ) -> dict[str, Any]:
        y, own = self.shuffled if shuffle else self.y, []
        held_out: list[list[np.ndarray]] = []
        for train, test, tune in self.folds:
            if len(set(y[train])) < 2:
                raise InputError(
                    "A training fold has one value of the target. Use more rows or groups."
                )
            scaler = StandardScaler()
            scaled = scaler.fit_transform(x[train].astype(float))
            predict = self.kind.fit(scaled, y[train], tune, self.seed)
            own.append(self._score(y[train], predict(scaled)))
            held_out.append(
                [predict(scaler.transform(f[test].astype(float))) for f in (x, *others)]
            )
        truth = np.concatenate([y[fold.test] for fold in self.folds])
        predictions = np.concatenate(held_out, axis=1)
        scores = [self._score(truth, prediction) for prediction in predictions]
        result: dict[str, Any] = {"score": scores[0], "train": np.mean(own)}
        result["mse"] = np.nan if self.kind.classify else np.square(truth - predictions[0]).mean()
        return result | ({"transfer": ("tested_at", scores[1:])} if others else {})

    def _score(self, truth: np.ndarray, prediction: np.ndarray) -> float:
        if self.kind.classify:
            return recall_score(truth, prediction, labels=np.unique(truth), average="macro")
        return r2_score(truth, prediction)


def _per_row(values: Any, rows: np.ndarray, name: str, what: str = "rows") -> np.ndarray:
    array = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
    if array.shape != (len(rows),) or pd.isna(array).any():
        raise InputError(
            f"{name} needs a value for each of the {len(rows)} {what}, none missing; "
            f"got {array.shape}."
        )
    return array


def _features(
    model: HookedTabularTransformer,
    encoded: Mapping[Any, Inputs],
    sites: names.NamesFilter | None,
    rows: Literal["test", "context"],
    tokens: Tokens,
    progress: bool,
    client: Client | None,
) -> dict[str, Features]:
    collected = activations.collect(model, encoded, sites, rows, tokens, None, progress, client)
    counts = collected.index.groupby("table", sort=False).size()
    n_rows = [_n_rows(inputs, rows) for inputs in encoded.values()]
    if (counts / n_rows).nunique() > 1:
        raise InputError('The tables have different numbers of tokens. Use tokens="label".')
    return {name: x.reshape(sum(n_rows), -1) for name, x in collected.values.items()}


def _baselines(
    model: HookedTabularTransformer, tables: list[Inputs], rows: str
) -> dict[str, Features]:
    width, cells, answers = max(inputs.x.shape[2] for inputs in tables), [], []
    for inputs in tables:
        labels = inputs.y_test if rows == "test" else inputs.y_context
        part = slice(inputs.n_context, None) if rows == "test" else slice(inputs.n_context)
        if labels is None:
            raise InputError(
                "The answer control needs the test rows' labels: give each table a y_test."
            )
        x = inputs.x[0, part].nan_to_num(0, 0, 0).cpu().double().numpy()
        cells.append(np.pad(x, ((0, 0), (0, width - x.shape[1]))))
        answers.append(labels[0].cpu().numpy())
    x, answer = np.concatenate(cells), np.concatenate(answers)[:, None]
    if model.cfg.task == "classification":
        answer = answer == np.unique(answer)
    return {"inputs": x, "answer": answer.astype(float), "both": np.hstack([x, answer])}
