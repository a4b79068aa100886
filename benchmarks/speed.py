"""Our speed beside each publisher's module, in float32, with random weights at full size.

The baseline of a sweep is one full pass for each intervention; as all passes cost the same, those
of the middle layer are timed and multiplied up.

Random weights give flat attention, and trained ones sharp, so scores are also multiplied by SHARP
on both sides. That makes a random network chaotic, and no two implementations agree on it. So the
answers are compared with flat attention, and once with a milder factor.
"""

import argparse
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import chain, product

import numpy as np
import torch
from arithmetic import matmul_peak, operations
from baseline import Baseline
from measure import Measured, machine, measure, random_table
from stand_ins import FAMILIES_AND_TASKS, SHARP, full_size, sharpened

from hooked_tabular import HookedTabularTransformer, ablations, effects, metrics, patching
from hooked_tabular.upstream.verify import TOLERANCE

SWEPT = ("tabpfn-v2", "limix-2m", "mitra", "tabicl-v2")
SIZES = {"large": (1000, 500, 20), "small": (100, 50, 5)}
MITRA_COLUMNS = 5
"""It has a token for each column, and five times the work for each token."""
TRAINED = ("mini-classifier", "mini-staged-classifier")
ONLY_FLAT = ("tabpfn-v1", "tabdpt-1.3")
"""`sharpened` does not reach the first one's publisher, and the second is chaotic even at MILD."""
WORK = ("forward", "layers", "patching")
N_DONORS, MILD = 4, 4

Line = tuple[str, Measured, Measured]
"""The work, the baseline and ours."""


def agree(ours: object, theirs: torch.Tensor) -> None:
    ours = ours if isinstance(ours, torch.Tensor) else torch.tensor(np.array(ours))
    torch.testing.assert_close(ours.cpu(), theirs.cpu(), atol=TOLERANCE, rtol=0, check_dtype=False)


def forward(
    model: HookedTabularTransformer,
    baseline: Baseline,
    size: tuple,
    timed: Callable,
    check: Callable,
) -> Iterator[Line]:
    inputs = model.encode(random_table(*size))
    theirs, ours = timed(lambda: baseline.forward(inputs)), timed(lambda: model(inputs))
    check(ours.result, theirs.result)
    share = operations(model, inputs) / ours.seconds / matmul_peak(model.device)
    yield f"forward pass, at {share:.0%} of peak", theirs, ours
    cached = timed(lambda: model.run_with_cache(inputs)[0])
    check(cached.result, theirs.result)
    yield "run_with_cache, beside our pass", ours, cached


def sweeps(
    model: HookedTabularTransformer,
    baseline: Baseline,
    size: tuple,
    timed: Callable,
    check: Callable,
    work: list[str],
    every: int,
) -> Iterator[Line]:
    clean = model.encode(random_table(*size))
    donors = [model.encode(random_table(*size, seed=i + 1), like=clean) for i in range(N_DONORS)]
    layers = range(every // 2, model.cfg.n_layers, every)
    layer, layout = layers[len(layers) // 2], model.layouts(clean)["blocks"]
    score = metrics.scorer(model, clean)
    output, before, _, heads = baseline.record(clean, layer)
    donor_output, donor_before, donor_after, _ = baseline.record(donors[0], layer)

    def between(one_pass: Callable, sweep: Callable) -> tuple[Measured, Measured]:
        """The baseline has its best pass, from before or after our sweep."""
        first, ours, second = map(timed, (one_pass, sweep, one_pass))
        return min(first, second, key=lambda one: one.seconds), ours

    def times(n_passes: int, one: Measured) -> Measured:
        return one._replace(seconds=n_passes * one.seconds)

    options = {"reduce": None, "layers": layers, "progress": False}
    if "layers" in work:
        # As in the self-repair study's own code, the baseline gets each direct effect for nothing.
        ablation = ablations.Resample(donors)
        drawn = ablation.replacement(donor_after - donor_before, layout, layout, (0, layer))
        one_pass = partial(baseline.with_stream, clean, layer, before + drawn)
        sweep = partial(effects.causal_effects, model, clean, ablation, **options)
        theirs, ours = between(one_pass, sweep)
        check(
            ours.result["te"].sel(layer=layer, donor=0), (score(output) - score(theirs.result))[0]
        )
        n_passes = 1 + N_DONORS + len(layers) * N_DONORS
        yield f"layer sweep, {n_passes} passes", times(n_passes, theirs), ours
    if "patching" not in work:
        return

    arguments = model, clean, donors[0], "sample_attn.hook_z", ("layer", "head")
    n_passes = 2 + len(layers) * model.cfg.n_heads
    for name, rows in (("patching test rows", "test"), ("patching heads", None)):
        one_pass = partial(baseline.with_head, donors[0], layer, 1, heads, rows == "test")
        sweep = partial(patching.activation_patch, *arguments, rows=rows, **options)
        theirs, ours = between(one_pass, sweep)
        check(ours.result.sel(layer=layer, head=1), (score(theirs.result) - score(donor_output))[0])
        yield f"{name}, {n_passes} passes", times(n_passes, theirs), ours

    estimate = timed(partial(patching.attribution_patch, *arguments))
    pair = estimate.result.sel(layer=list(layers)), ours.result.mean("row")
    agreement = np.corrcoef(*(values.to_numpy().ravel() for values in pair))[0, 1]
    yield f"attribution, r = {agreement:.2f}", times(2 + estimate.result.size, theirs), estimate


def lines(model: HookedTabularTransformer, family: str, args: argparse.Namespace) -> Iterator[str]:
    baseline = Baseline(model.to(args.device))
    with sharpened(1 if family in ONLY_FLAT else MILD):
        inputs = model.encode(random_table(*SIZES["small"]))
        agree(model(inputs), baseline.forward(inputs))
    kinds = (
        ["its own"] if family in TRAINED else ["flat"] if family in ONLY_FLAT else args.attention
    )
    for name, attention in product(args.sizes, kinds):
        size = (*SIZES[name][:2], MITRA_COLUMNS) if family == "mitra" else SIZES[name]
        timed = partial(measure, budget=4 if name == "large" else 1, device=args.device)
        shared = model, baseline, size, timed, (lambda *_: None) if attention == "sharp" else agree
        parts = [forward(*shared)] if "forward" in args.work else []
        if family in SWEPT and args.work != ["forward"]:
            parts.append(sweeps(*shared, args.work, args.every))
        with sharpened(SHARP if attention == "sharp" else 1):
            for what, theirs, ours in chain(*parts):
                yield (
                    f"{family:23}{name:6}{attention:8}{what:32}{theirs.seconds:>12.3f}"
                    f"{ours.seconds:>9.3f}{theirs.seconds / ours.seconds:>9.2f}×"
                    f"{theirs.gigabytes:>16.2f}{ours.gigabytes:>7.2f}"
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=[*dict(FAMILIES_AND_TASKS), *TRAINED])
    for name, choices in (("sizes", SIZES), ("attention", ("flat", "sharp")), ("work", WORK)):
        parser.add_argument(f"--{name}", nargs="+", choices=list(choices), default=list(choices))
    parser.add_argument("--every", type=int, default=1, help="sweep only every nth layer")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    peak = matmul_peak(torch.empty(0, device=args.device).device)
    print(f"{machine(args.device)}, matmul peak {peak / 1e9:.0f} GFLOP/s")
    print(f"{'':69}{'baseline, s':>12}{'ours, s':>9}{'speed-up':>10}{'peak GB: theirs, ours':>23}")
    for family in args.families:
        with (
            nullcontext(HookedTabularTransformer.from_pretrained(family))
            if family in TRAINED
            else full_size(family, "classification")
        ) as model:
            for line in lines(model, family, args):
                print(line, flush=True)
