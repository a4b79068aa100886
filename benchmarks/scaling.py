"""Time and memory of a forward pass at ten times the usual rows, and ten times the columns.

The models have their full width and two of their `blocks`. Time should grow no faster than the
arithmetic, which torch counts, and memory no faster than the table.
"""

import argparse
from functools import partial

from arithmetic import operations
from measure import machine, measure, random_table
from stand_ins import full_size, shallow

SIZES = {"usual": (1000, 500, 20), "10× rows": (10_000, 5000, 20), "10× columns": (1000, 500, 200)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=["tabpfn-v2", "limix-2m", "tabicl-v2"])
    args = parser.parse_args()
    print(machine())
    print(f"{'':26}{'s':>8}{'peak GB':>9}   growth: time, arithmetic, memory")
    for family in args.families:
        with full_size(family, "classification") as whole:
            model = shallow(whole, 2)
        results = {}
        for name, size in SIZES.items():
            inputs = model.encode(random_table(*size))
            seconds, gigabytes, _ = measure(partial(model, inputs))
            results[name] = seconds, operations(model, inputs), gigabytes
            ratios = (a / b for a, b in zip(results[name], results["usual"], strict=True))
            growth = "".join(f"{ratio:>10.1f}×" for ratio in ratios)
            print(f"{family:13}{name:13}{seconds:>8.2f}{gigabytes:>9.2f}  {growth}", flush=True)
