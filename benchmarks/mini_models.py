"""How good the bundled models are: on CSV files beside a linear model, and on two formulas.

    python benchmarks/mini_models.py [FILE...]

Without files it uses the tables that scikit-learn ships.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.pipeline import make_pipeline

from hooked_tabular import HookedTabularTransformer, Table
from hooked_tabular.errors import DroppedColumnsWarning
from hooked_tabular.model.loading.registry import BUNDLED_NAMES
from hooked_tabular.studies.tables import sample_tables

MODELS = {name: HookedTabularTransformer.from_pretrained(name) for name in BUNDLED_NAMES}
REGRESSOR = MODELS["mini-regressor"]


def on_table(table: Table) -> dict[str, float | str]:
    """The linear model gets the same encoded columns as the first network of the table's task."""
    classify = table.task == "classification"
    models = {name: model for name, model in MODELS.items() if model.cfg.task == table.task}
    x, n_context = (
        next(iter(models.values())).encode(table).x[0].cpu().numpy(),
        len(table.X_context),
    )
    linear = make_pipeline(
        SimpleImputer(), LogisticRegression(max_iter=2000) if classify else Ridge()
    )
    linear.fit(x[:n_context], table.y_context)

    def score(prediction: np.ndarray) -> float:
        if not classify:
            return r2_score(table.y_test, prediction)
        classes = enumerate(linear.classes_)
        return np.mean([roc_auc_score(table.y_test == c, prediction[:, i]) for i, c in classes])

    method = "predict_proba" if classify else "predict"
    return {
        "score": "AUC" if classify else "R²",
        "columns": len(table.columns),
        **{name: score(getattr(model, method)(table)) for name, model in models.items()},
        "linear": score(getattr(linear, method)(x[n_context:])),
    }


def on_formulas(seed: int) -> dict[str, float]:
    """R² with 500 context rows and 500 test rows of standard normal inputs."""
    rng = np.random.default_rng(seed)
    x, weights = rng.normal(size=(1000, 3)), rng.uniform(1, 10, 2)
    cases = {"αx + βy": (x[:, :2], x[:, :2] @ weights), "a·b + c": (x, x[:, 0] * x[:, 1] + x[:, 2])}
    return {
        name: r2_score(z[500:], REGRESSOR.predict(Table(columns[:500], z[:500], columns[500:])))
        for name, (columns, z) in cases.items()
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore", DroppedColumnsWarning)
    tables = {Path(file).stem: Table.from_file(file) for file in sys.argv[1:]}
    tables = tables or sample_tables("classification")
    results = pd.DataFrame.from_dict({name: on_table(t) for name, t in tables.items()}, "index")
    means = results.drop(columns="columns").groupby("score").mean()
    print(results.round(3).to_string(), means.round(3).to_string(), sep="\n\n")
    print("\nR² over 10 seeds")
    print(pd.DataFrame(map(on_formulas, range(10))).agg(["mean", "min"]).round(4))
