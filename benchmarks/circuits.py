"""How faithful the circuits of each method are, and how fast one is found at TabPFN v2's size.

The default method's settings were chosen on a ring, a line, three bands and `product`.
The three classification tasks here played no part in that.
"""

import argparse
from functools import partial

import pandas as pd
from baseline import Baseline
from measure import machine, measure
from stand_ins import full_size

from hooked_tabular import HookedTabularTransformer, circuits
from hooked_tabular.circuits import tasks

TASKS = {
    "threshold": "mini-classifier",
    "xor": "mini-classifier",
    "nearest_cluster": "mini-classifier",
    "product": "mini-regressor",
}
METHODS = ("mask", "integrated", "attribution", "exact")


def quality(methods: list[str], corrupt: str, names: list[str], size: float) -> None:
    """Circuits that are found on 8 tables and tested on 16 others."""
    lines = {}
    for name in names:
        model = HookedTabularTransformer.from_pretrained(TASKS[name], device="cpu")
        task = partial(getattr(tasks, name), corrupt=corrupt)
        found_on, held_out = task(8, seed=0), task(16, seed=1)
        for method in methods:
            circuit = circuits.find(model, *found_on, size=size, method=method, progress=False)
            n_random = 8 if method == methods[0] else 1
            result = circuits.faithfulness(
                circuit, model, *held_out, n_random=n_random, progress=False
            )
            low, high = result["interval"].sel(of="faithfulness").to_numpy()
            shown = ["faithfulness", "complement", "random", "best_random", "kl", "empty_kl"]
            lines[name, method] = {"low": low, "high": high} | {k: float(result[k]) for k in shown}
    print(pd.DataFrame(lines).T.round(2).to_string())


def speed() -> None:
    """All of the publisher's passes cost the same, so some are timed and multiplied up.

    They are plain passes, with no hook, and those that record the corrupt runs are not counted.
    """
    found_on = tasks.xor(8, n_context=150, n_test=50, n_columns=10)
    with full_size("tabpfn-v2", "classification") as model:
        baseline, inputs = Baseline(model), model.encode(found_on.tables[0])
        theirs = measure(partial(baseline.forward, inputs))
        ours = measure(partial(circuits.find, model, *found_on, progress=False), budget=0)
    n_passes = len(ours.result.all_nodes) * len(found_on.tables)
    print(f"{ours.result}, in {ours.seconds:.1f} s and {ours.gigabytes:.2f} GB")
    print(f"{n_passes} passes of the publisher's module, at {theirs.seconds:.3f} s each")
    print(f"{n_passes * theirs.seconds / ours.seconds:.1f} times as fast")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["quality", "speed"])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS[:3]))
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--corrupt", choices=["labels", "cells", "both"], default="labels")
    parser.add_argument("--size", type=float, default=0.1)
    args = parser.parse_args()
    print(machine())
    if args.what == "speed":
        speed()
    else:
        quality(args.methods, args.corrupt, args.tasks, args.size)
