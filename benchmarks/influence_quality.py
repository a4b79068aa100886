"""How well influence on the bundled models tracks removal, and finds flipped labels.

python benchmarks/influence_quality.py [--n-context 250] [FILE ...]

Each file's last column is its target. Without files, scikit-learn's tables are used.
"""

import argparse
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold

from hooked_tabular import HookedTabularTransformer, Table, attention, influence, metrics
from hooked_tabular.errors import ColumnsWarning
from hooked_tabular.studies.tables import sample_tables

MODELS = {
    "classification": HookedTabularTransformer.from_pretrained("mini-classifier"),
    "regression": HookedTabularTransformer.from_pretrained("mini-regressor"),
}


def tables(files: list[Path], n_context: int, n_test: int) -> Iterator[tuple[str, Table]]:
    for path in files:
        yield path.stem, Table.from_file(path, n_context=n_context, n_test=n_test)
    for task in () if files else MODELS:
        yield from sample_tables(task, n_context, n_test).items()


def against_removal(table: Table) -> dict[str, float]:
    """Pearson's r over the context rows, averaged over the test rows.

    Attention has no sign, so it is given that of whether a row's label pulls towards the truth.
    """
    model = MODELS[table.task]
    exact, estimate = (
        influence.rows(model, table, method, reduce=None, progress=False)
        for method in ("drop", "gradient")
    )
    weights = attention.attended_rows(model, table).mean(["layer", "head"])
    if table.task == "classification":
        sign = np.where(exact["test_label"] == exact["label"], 1, -1)
    else:
        made = exact["prediction"]
        sign = np.sign((exact["test_label"] - made) * (exact["label"] - made)).to_numpy()
    truth = exact.to_pandas().replace([np.inf, -np.inf], np.nan)
    guesses = {"gradient": estimate, "attention": weights, "signed attention": weights * sign}
    return {name: x.to_pandas().corrwith(truth, axis=1).mean() for name, x in guesses.items()}


def flipped_labels(table: Table) -> dict[str, float]:
    """The AUC of finding the flipped context rows, with a tenth of all labels flipped."""
    model, rng, n_context = MODELS[table.task], np.random.default_rng(0), len(table.y_context)
    X = pd.concat([table.X_context, table.X_test])
    y, classes = pd.factorize(pd.concat([table.y_context, table.y_test]), sort=True)
    flipped = rng.permutation(len(y)) < len(y) // 10
    y = (y + flipped * rng.integers(1, len(classes), len(y))) % len(classes)
    noisy = Table(X[:n_context], y[:n_context], X[n_context:], y[n_context:])
    helps = influence.rows(model, noisy, metric=metrics.probability, progress=False)
    believed = np.zeros(len(y))
    for rest, held in KFold(5, shuffle=True, random_state=0).split(X):
        chances = model.predict_proba(Table(X.iloc[rest], y[rest], X.iloc[held]))
        believed[held] = (chances * (np.unique(y[rest]) == y[held, None])).sum(axis=1)
    trust = {"influence": helps.to_numpy(), "cross-validation": believed[:n_context]}
    return {name: roc_auc_score(flipped[:n_context], -x) for name, x in trust.items()}


def report(title: str, figures: dict[tuple[str, str], dict[str, float]]) -> None:
    frame = pd.DataFrame(figures).T.sort_index().round(3)
    print(f"{title}\n{frame.to_string()}\n\n{frame.groupby(level=0).mean().round(3)}\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--n-context", type=int, default=250, help="for the correlations")
    files, n_context = (arguments := parser.parse_args()).files, arguments.n_context
    warnings.simplefilter("ignore", ColumnsWarning)
    found = {(t.task, name): against_removal(t) for name, t in tables(files, n_context, 10)}
    report(f"Correlation with removal: {n_context} context rows, 10 test rows", found)
    classes = ((name, t) for name, t in tables(files, 300, 300) if t.task == "classification")
    found = {(t.task, name): flipped_labels(t) for name, t in classes}
    report("AUC of finding flipped labels: 300 context rows, 300 test rows", found)
