"""Our speed beside each publisher's module, in float32, with random weights at full size.

Every line checks that both gave the same answer. The baseline of a sweep is one full pass for each
intervention; as all passes cost the same, those of the middle layer are timed and multiplied up.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from baseline import Baseline
from measure import Measured, machine, measure, random_table
from stand_ins import FAMILIES_AND_TASKS, full_size

from hooked_tabular import HookedTabularTransformer, ablations, effects, metrics, patching
from hooked_tabular.upstream.verify import TOLERANCE

SWEPT = ("tabpfn-v2", "limix-2m", "mitra", "tabicl-v2")
SIZES = {"large": (1000, 500, 20), "small": (100, 50, 5)}
N_DONORS = 4

Line = tuple[str, Measured, Measured]
"""The work, the baseline and ours."""


def check(ours: object, theirs: torch.Tensor) -> None:
    ours = ours if isinstance(ours, torch.Tensor) else torch.tensor(np.array(ours))
    torch.testing.assert_close(ours.cpu(), theirs.cpu(), atol=TOLERANCE, rtol=0, check_dtype=False)


def forward(
    model: HookedTabularTransformer, baseline: Baseline, size: tuple, timed: Callable
) -> Iterator[Line]:
    inputs = model.encode(random_table(*size))
    theirs, ours = timed(lambda: baseline.forward(inputs)), timed(lambda: model(inputs))
    check(ours.result, theirs.result)
    yield "forward pass", theirs, ours
    cached = timed(lambda: model.run_with_cache(inputs)[0])
    check(cached.result, theirs.result)
    yield "run_with_cache, beside our pass", ours, cached


def sweeps(
    model: HookedTabularTransformer, baseline: Baseline, size: tuple, timed: Callable, every: int
) -> Iterator[Line]:
    clean = model.encode(random_table(*size))
    donors = [model.encode(random_table(*size, seed=i + 1), like=clean) for i in range(N_DONORS)]
    layers = range(every // 2, model.cfg.n_layers, every)
    layer, layout = layers[len(layers) // 2], model.layouts(clean)["blocks"]
    score = metrics.scorer(model, clean)
    output, before, _, heads = baseline.record(clean, layer)
    donor_output, donor_before, donor_after, _ = baseline.record(donors[0], layer)

    def times(n_passes: int, one: Measured) -> Measured:
        return one._replace(seconds=n_passes * one.seconds)

    # As in the self-repair study's own code, the baseline gets each direct effect for nothing.
    ablation = ablations.Resample(donors)
    drawn = ablation.replacement(donor_after - donor_before, layout, layout, (0, layer))
    theirs = timed(lambda: baseline.with_stream(clean, layer, before + drawn))
    options = {"reduce": None, "layers": layers, "progress": False}
    ours = timed(partial(effects.causal_effects, model, clean, ablation, **options))
    check(ours.result["te"].sel(layer=layer, donor=0), (score(output) - score(theirs.result))[0])
    n_passes = 1 + N_DONORS + len(layers) * N_DONORS
    yield f"layer sweep, {n_passes} passes", times(n_passes, theirs), ours

    arguments = model, clean, donors[0], "sample_attn.hook_z", ("layer", "head")
    n_passes = 2 + len(layers) * model.cfg.n_heads
    for name, rows in (("patching test rows", "test"), ("patching heads", None)):
        theirs = timed(partial(baseline.with_head, donors[0], layer, 1, heads, rows == "test"))
        ours = timed(partial(patching.activation_patch, *arguments, rows=rows, **options))
        check(ours.result.sel(layer=layer, head=1), (score(theirs.result) - score(donor_output))[0])
        yield f"{name}, {n_passes} passes", times(n_passes, theirs), ours

    estimate = timed(partial(patching.attribution_patch, *arguments))
    pair = estimate.result.sel(layer=list(layers)), ours.result.mean("row")
    agreement = np.corrcoef(*(values.to_numpy().ravel() for values in pair))[0, 1]
    yield f"attribution, r = {agreement:.2f}", times(2 + estimate.result.size, theirs), estimate


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(dict(FAMILIES_AND_TASKS)))
    parser.add_argument("--sizes", nargs="+", choices=list(SIZES), default=list(SIZES))
    parser.add_argument("--every", type=int, default=1, help="sweep only every nth layer")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    print(machine(args.device))
    print(f"{'':52}{'baseline, s':>12}{'ours, s':>9}{'speed-up':>10}{'peak GB: theirs, ours':>23}")
    for family in args.families:
        with full_size(family, "classification") as model:
            baseline = Baseline(model.to(args.device))
            for name in args.sizes:
                timed = partial(measure, budget=4 if name == "large" else 1, device=args.device)
                work = [forward(model, baseline, SIZES[name], timed)]
                if family in SWEPT:
                    work.append(sweeps(model, baseline, SIZES[name], timed, args.every))
                for what, theirs, ours in (line for lines in work for line in lines):
                    print(
                        f"{family:13}{name:7}{what:32}{theirs.seconds:>12.3f}{ours.seconds:>9.3f}"
                        f"{theirs.seconds / ours.seconds:>9.2f}×"
                        f"{theirs.gigabytes:>16.2f}{ours.gigabytes:>7.2f}",
                        flush=True,
                    )
