"""A short benchmark of one device: full-size models with random weights, in float32.

It also checks each forward pass against the CPU's, and runs a sweep whose attention has a larger
batch than one CUDA kernel takes.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from measure import random_table
from stand_ins import full_size

from hooked_tabular import corruptions, effects, influence, patching
from hooked_tabular.upstream.verify import TOLERANCE

FAMILIES = ("tabpfn-v2", "tabicl-v2")


def seconds(call: Callable[[], object]) -> float:
    """Each call returns values on the CPU, so the device has finished."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=FAMILIES)
    parser.add_argument("--device", default="cuda")
    parser.add_argument(
        "--rows", type=int, default=300, help="in the context; a tenth more to test"
    )
    args = parser.parse_args()
    name = torch.cuda.get_device_name(args.device) if "cuda" in args.device else args.device
    print(f"{name}, torch {torch.__version__}")
    table = random_table(args.rows, args.rows // 10, 4)
    pair, quiet = (table, corruptions.shuffle_labels(table)), {"progress": False}
    for family in args.families:
        with full_size(family, "classification") as model:
            expected = model.cpu().predict_proba(table)
            found = model.to(args.device).predict_proba(table)  # which also warms it up
            np.testing.assert_allclose(found, expected, atol=TOLERANCE, rtol=0)
            by_row = model, *pair, "hook_resid_pre", ("layer", "row")
            work = {
                "predict": partial(model.predict_proba, table),
                "effects of each layer": partial(effects.causal_effects, model, table, **quiet),
                "influence of each row": partial(influence.rows, model, table, **quiet),
                "patch each row of a layer": partial(
                    patching.activation_patch, *by_row, layers=[len(model.blocks) - 2], **quiet
                ),
            }
            for what, call in work.items():
                print(f"{family:13}{what:28}{seconds(call):>8.3f} s", flush=True)
