"""Probing every depth, with the controls that say what a score means."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from jaxtyping import Float
from sklearn.metrics import r2_score, recall_score
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from hooked_tabular import activations
from hooked_tabular.core.layout import Rows, Tokens
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.errors import InputError, some
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.probes import splits
from hooked_tabular.probes.models import Features, Logistic, Probe, Ridge
from hooked_tabular.sweeps.runs import progress_bar
from hooked_tabular.system import memory


def probe(
    model: HookedTabularTransformer,
    tables: activations.Tables,
    target: Any,
    kind: Probe | None = None,
    sites: str | Iterable[str] | None = None,
    tokens: Tokens = "label",
    rows: Rows = "test",
    groups: Any = None,
    n_folds: int = 3,
    transfer: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> xr.Dataset:
    """How well `target` can be read from each site, on rows that the probe has not seen.

    Args:
        target: One value for each test row, the tables end to end; or a dict of such, which adds
            a `target` dimension.
        kind: `Ridge()`, `Logistic()` or `MLP(depth)`. By default ridge for numbers with more than
            two values, and logistic for anything else.
        sites: As in `activations.collect`; by default the stream at each depth.
        tokens: A row's vectors at these tokens are joined end to end.
        rows: Only "test": a context row holds its own label.
        groups: One value for each test row; a group is never split between training and scoring.
            If the target varies mostly between tables, the tables are the groups.
        n_folds: Held-out predictions are pooled over the folds. 1 holds out a fifth, once.
        transfer: Also score each site's probe, unchanged, on every other site.

    Returns:
        R² or balanced accuracy over `site`: `score`, `train` (on the probe's own rows), and the
        controls `shuffled` (targets) and `untrained` (network). Without `site`: the controls
        `inputs` (the encoded cells), `answer` (the true label alone) and `both`. Also `mse` for
        numbers, and with `transfer`, that over `site` and `tested_at`.
    """
    if not isinstance(rows, str) or rows != "test":
        raise InputError(
            'Probes take rows="test" only: a context row holds its label, which would leak.'
        )
    encoded = activations.encode_all(model, tables)
    baselines = _baselines(model, list(encoded.values()))
    owners = np.repeat(np.arange(len(encoded)), [inputs.n_test for inputs in encoded.values()])
    several = isinstance(target, Mapping)
    targets = {
        n: _per_row(t, owners, "target") for n, t in (target if several else {"": target}).items()
    }
    groups = None if groups is None else _per_row(groups, owners, "groups")
    tasks = {
        name: _Task(y, kind, splits.choose_groups(y, owners, groups), n_folds, seed)
        for name, y in targets.items()
    }

    sites = sites if sites is None or isinstance(sites, str) else list(sites)
    trained, random = (
        _features(m, encoded, sites, tokens, progress) for m in (model, untrained(model, seed))
    )
    if transfer and len({x.shape for x in trained.values()}) > 1:
        raise InputError("transfer needs sites of one width.")
    results = []
    with progress_bar(len(tasks) * len(trained), "probes", progress) as bar:
        for task in tasks.values():
            by_site = []
            for name, x in trained.items():
                scores = task.run(x, list(trained.values()) if transfer else [])
                scores["shuffled"] = task.run(x, shuffle=True)["score"]
                scores["untrained"] = task.run(random[name])["score"]
                by_site.append(xr.Dataset(scores))
                bar.update()
            result = xr.concat(by_site, "site").assign_coords(site=list(trained))
            results.append(
                result.assign({name: task.run(x)["score"] for name, x in baselines.items()})
            )
    result = (
        xr.concat(results, "target", data_vars="all").assign_coords(target=list(tasks))
        if several
        else results[0]
    )
    return result.assign_coords(tested_at=list(trained)) if transfer else result


def directions(
    vectors: Float[Tensor, "row width"], target: Any, seed: int = 0
) -> tuple[Float[Tensor, " width"], Float[Tensor, " width"]]:
    """The weights that a ridge probe reads with, and the vectors' change per unit of the target.

    Project the first out, and steer with the second, on other rows than they were fitted on.
    """
    x = vectors.detach().double().cpu().numpy()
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
    with torch.device("meta"):
        copy = HookedTabularTransformer(model.cfg)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator).to(weight)
        state[name] = weight.mean() + weight.std(correction=0) * noise
    copy.load_state_dict(state, assign=True)
    return copy


class _Task:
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


def _per_row(values: Any, rows: np.ndarray, name: str) -> np.ndarray:
    array = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
    if array.shape != (len(rows),) or pd.isna(array).any():
        raise InputError(
            f"{name} needs a value for each of the {len(rows)} test rows, none missing; "
            f"got {array.shape}."
        )
    return array


def _features(
    model: HookedTabularTransformer,
    encoded: Mapping[Any, Inputs],
    sites: str | Iterable[str] | None,
    tokens: Tokens,
    progress: bool,
) -> dict[str, Features]:
    collected = activations.collect(model, encoded, sites, "test", tokens, progress=progress)
    counts = collected.index.groupby("table", sort=False).size()
    n_test = [inputs.n_test for inputs in encoded.values()]
    if (counts / n_test).nunique() > 1:
        raise InputError('The tables have different numbers of tokens. Use tokens="label".')
    return {name: x.reshape(sum(n_test), -1) for name, x in collected.values.items()}


def _baselines(model: HookedTabularTransformer, tables: list[Inputs]) -> dict[str, Features]:
    width, cells, answers = max(inputs.x.shape[2] for inputs in tables), [], []
    for inputs in tables:
        if inputs.y_test is None:
            raise InputError(
                "The answer control needs the test rows' labels: give each table a y_test."
            )
        x = inputs.x[0, inputs.n_context :].nan_to_num(0, 0, 0).double().cpu().numpy()
        cells.append(np.pad(x, ((0, 0), (0, width - x.shape[1]))))
        answers.append(inputs.y_test[0].cpu().numpy())
    x, answer = np.concatenate(cells), np.concatenate(answers)[:, None]
    if model.cfg.task == "classification":
        answer = answer == np.unique(answer)
    return {"inputs": x, "answer": answer.astype(float), "both": np.hstack([x, answer])}
