"""The forward pass beside each publisher's module, in float32 with random weights at full size.

python benchmarks/speed.py [FAMILY...] [--context 1000] [--test 500] [--columns 20]
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from stand_ins import FAMILIES_AND_TASKS, full_size

from hooked_tabular import Table
from hooked_tabular.upstream.verify import TOLERANCE, reference_for

SECONDS_PER_ENTRY = 4


def fastest(call: Callable[[], torch.Tensor]) -> tuple[float, torch.Tensor]:
    """The shortest time, over as many calls as fit in a few seconds, and the result."""
    times: list[float] = []
    while sum(times) < SECONDS_PER_ENTRY:
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    return min(times), result


@torch.no_grad()
def compare(family: str, table: Table) -> str:
    with full_size(family, "classification") as model:
        reference, inputs = reference_for(model), model.encode(table)
        theirs, expected = fastest(lambda: reference.forward(replace(inputs, x=inputs.x.clone())))
        ours, output = fastest(lambda: model(inputs))
        cached, _ = fastest(lambda: model.run_with_cache(inputs)[0])
    torch.testing.assert_close(output, expected[..., : output.shape[-1]], atol=TOLERANCE, rtol=0)
    return f"{family:12}{theirs:>10.3f}{ours:>10.3f}{theirs / ours:>9.2f}×{cached / ours:>14.2f}×"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(dict(FAMILIES_AND_TASKS)))
    for option, default in (("--context", 1000), ("--test", 500), ("--columns", 20)):
        parser.add_argument(option, type=int, default=default)
    args = parser.parse_args()
    x = np.random.default_rng(0).normal(size=(args.context + args.test, args.columns))
    table = Table(x[: args.context], x[: args.context, 0] > 0, x[args.context :])
    capability = torch.backends.cpu.get_cpu_capability()
    print(f"{table}, torch {torch.__version__}, {torch.get_num_threads()} threads, {capability}")
    print(f"{'':12}{'theirs, s':>10}{'ours, s':>10}{'speed-up':>10}{'cost of cache':>15}")
    for family in args.families:
        print(compare(family, table), flush=True)
