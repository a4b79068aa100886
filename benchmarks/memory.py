"""Each analysis's peak of resident memory, over the need that it states before it allocates.

The models have their published widths and two blocks, and the table 200 + 100 rows and 80 columns.
"""

import argparse
from functools import partial

import pandas as pd
from measure import machine, measure, random_table
from stand_ins import full_size, shallow

from hooked_tabular import HookedTabularTransformer
from hooked_tabular.components import kernels

FAMILIES = ("tabpfn-v2", "limix-2m", "tabicl-v2")


def ratios(family: str) -> dict[str, float]:
    from peaks import ANALYSES, Estimates  # of the tests, which stand_ins puts on the path

    models: dict[str, HookedTabularTransformer] = {}
    for task in ("classification", "regression"):
        with full_size(family, task) as whole:
            models[task] = shallow(whole, 2)
    found = {}
    for name, analysis in ANALYSES.items():
        model = models["regression" if "regressor" in name else "classification"]
        clean = model.encode(random_table(200, 100, 80))
        corrupt = model.encode(random_table(200, 100, 80, seed=1), like=clean)
        if name == "patching test rows":  # a variant for each test row, so fewer of them
            clean, corrupt = (inputs.with_test_rows(range(30)) for inputs in (clean, corrupt))
        small = model.encode(random_table(20, 4, 3))
        with kernels.scaled_down():
            analysis(model, small, small)  # so that libraries have loaded
        with Estimates() as estimates:
            peak = measure(partial(analysis, model, clean, corrupt), 0).gigabytes
        found[name] = 1e9 * peak / estimates.largest
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=FAMILIES)
    print(machine())
    print(
        pd.DataFrame({family: ratios(family) for family in parser.parse_args().families}).round(2)
    )
