"""The peak memory of each of 24 passes at 10,000 context rows, with sharp attention.

The models have their full width and two of their `blocks`.
"""

import argparse
from functools import partial

from measure import machine, measure, random_table
from stand_ins import SHARP, full_size, shallow, sharpened

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=["tabpfn-v2", "limix-2m", "tabicl-v2"])
    print(machine())
    for family in parser.parse_args().families:
        with full_size(family, "classification") as whole, sharpened(SHARP):
            model = shallow(whole, 2)
            inputs = model.encode(random_table(10_000, 500, 20))
            model(model.encode(random_table(1000, 500, 20)))  # so that libraries have loaded
            peaks = [measure(partial(model, inputs), 0).gigabytes for _ in range(24)]
        spread = max(peaks) / min(peaks) - 1
        print(f"{family:13}{min(peaks):.3f} to {max(peaks):.3f} GB: {spread:.0%}", flush=True)
        print(*(f"{peak:.2f}" for peak in peaks))
