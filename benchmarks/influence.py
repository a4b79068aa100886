"""Influence beside the publishers' code, on random weights at the published sizes.

python benchmarks/influence.py rows      # one gradient, beside leave-one-out
python benchmarks/influence.py shapley   # beside tabpfn_extensions, which must be importable
python benchmarks/influence.py memory    # 10,000 context rows, which takes many minutes
"""

import argparse
import os
from dataclasses import replace

import numpy as np
import torch
from baseline import Baseline
from measure import machine, measure, random_table
from stand_ins import full_size, shallow

from hooked_tabular import Table, influence

FAMILIES = ("tabpfn-v2", "tabicl-v2")
N_COLUMNS, BUDGET, N_EXPLAINED = 20, 512, 4


def rows(n_context: int = 1000) -> None:
    """Every pass of leave-one-out has the same size, so its time is that of one, multiplied."""
    for family in FAMILIES:
        with full_size(family, "classification") as model:
            inputs, theirs = model.encode(random_table(n_context, 1, N_COLUMNS)), Baseline(model)
            fewer = replace(
                inputs, x=inputs.x[:, 1:], y_context=inputs.y_context[:, 1:], row_ids=None
            )
            one = measure(lambda: theirs.forward(fewer))  # noqa: B023
            ours = measure(lambda: influence.rows(model, inputs, progress=False))  # noqa: B023
        ratio = n_context * one.seconds / ours.seconds
        print(
            f"{family}: gradient {ours.seconds:.1f} s in {ours.gigabytes:.1f} GB; leave-one-out "
            f"{n_context} × {one.seconds:.2f} s; {ratio:.0f} times",
            flush=True,
        )


def memory(n_layers: int | None) -> None:
    table = random_table(10_000, 1, N_COLUMNS)
    for family in FAMILIES:
        with full_size(family, "classification") as whole:
            model = shallow(whole, n_layers) if n_layers else whole
            ours = measure(lambda: influence.rows(model, table, progress=False), 0)  # noqa: B023
        size = f"{family}, {len(model.blocks)} layers, 10,000 context rows"
        print(f"{size}: {ours.seconds:.0f} s in {ours.gigabytes:.1f} GB", flush=True)


def shapley() -> None:
    """Both sides run the context, and then explain the same rows against one background row."""
    os.environ["TABPFN_DISABLE_TELEMETRY"] = "1"
    from tabpfn import TabPFNClassifier
    from tabpfn_extensions.interpretability.shapiq import get_tabpfn_imputation_explainer

    table = random_table(1000, N_EXPLAINED, N_COLUMNS)
    X, y, X_test = (part.to_numpy() for part in (table.X_context, table.y_context, table.X_test))
    with full_size("tabpfn-v2", "classification") as model:
        estimator = TabPFNClassifier(
            n_estimators=1,
            model_path=model.checkpoint,
            device="cpu",
            fit_mode="fit_with_cache",
            kv_cache_precision="auto",
            inference_precision=torch.float32,
            # Without the columns that it would add, so that both networks get the same tokens.
            inference_config={
                "FINGERPRINT_FEATURE": False,
                "PREPROCESS_TRANSFORMS": [{"name": "none", "categorical_name": "numeric"}],
            },
        )
        fit = measure(lambda: estimator.fit(X, y), 0)
        explainer = get_tabpfn_imputation_explainer(estimator, X[:1], "SV", 1, class_index=1)
        theirs = measure(lambda: [explainer.explain(x, budget=BUDGET) for x in X_test], 0)
        bare = Table(X, y, X_test)
        ours = measure(lambda: influence.columns(model, bare, budget=BUDGET, progress=False), 0)
        fitted = model.with_context(table)
        same = type(explainer)(fitted.predict, X[:1], imputer="baseline", index="SV", max_order=1)
        theirs_on_ours = measure(lambda: [same.explain(x, budget=BUDGET) for x in X_test], 0)
        context = measure(lambda: model.with_context(table), 0)
    total = fit.seconds + theirs.seconds
    print(
        f"{N_EXPLAINED} rows at a budget of {BUDGET}, as context + explaining:\n"
        f"tabpfn_extensions {fit.seconds:.1f} + {theirs.seconds:.1f} s\n"
        f"shapiq on with_context {context.seconds:.1f} + {theirs_on_ours.seconds:.1f} s: "
        f"{total / (context.seconds + theirs_on_ours.seconds):.1f} times\n"
        f"influence.columns {ours.seconds:.1f} s in all: {total / ours.seconds:.1f} times"
    )
    _agreement_with_shapiq()


def _agreement_with_shapiq() -> None:
    from shapiq import TabularExplainer

    from hooked_tabular import HookedTabularTransformer

    model, table = (
        HookedTabularTransformer.from_pretrained("mini-regressor"),
        random_table(100, 1, 6),
    )
    other, [row] = table.X_context[:1].to_numpy(), table.X_test.to_numpy()
    predict = model.with_context(table).predict
    explainer = TabularExplainer(predict, other, imputer="baseline", index="SV", max_order=1)
    theirs = explainer.explain(row, budget=64).get_n_order_values(1)
    ours = influence.columns(model, table, of="prediction", background=other)
    print(f"On 6 columns, shapiq's exact values differ by {np.abs(ours - theirs).max().item():.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("part", choices=["rows", "shapley", "memory"])
    parser.add_argument("--layers", type=int, help="for memory: only the first blocks")
    arguments = parser.parse_args()
    print(machine())
    {"rows": rows, "shapley": shapley, "memory": lambda: memory(arguments.layers)}[arguments.part]()
