"""Training a dictionary: its quality, its memory, and its time beside SAELens's trainer.

SAELens is no dependency. For the comparison, install it with what it imports into a folder of its
own, and name that folder with --saelens. Both trainers get the same activations in memory and the
same batch size. Each gets the fewest steps, at the best of several learning rates, that reach the
target on held-out tables.
"""

import argparse
import contextlib
import io
import sys
import time
from collections.abc import Callable
from itertools import count

import torch
from measure import machine, measure
from torch import Tensor

from hooked_tabular import HookedTabularTransformer, activations, sae

SITE, N_LATENTS, K, BATCH = "blocks.3.hook_resid_post", 256, 8, 256
RATES, TARGETS = (0.003, 0.01, 0.03, 0.1), (0.9, 0.92)
LADDER = [round(25 * 2 ** (i / 2)) for i in range(12)]

Fit = Callable[[Tensor, int, float], Callable[[Tensor], Tensor]]


def ours(x: Tensor, steps: int, rate: float) -> Callable[[Tensor], Tensor]:
    return sae.fit(x, N_LATENTS, K, "topk", steps, BATCH, rate, progress=False)


def theirs(x: Tensor, steps: int, rate: float) -> Callable[[Tensor], Tensor]:
    """On centred vectors, with a warm-up and a decay like ours."""
    from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
    from sae_lens.config import SAETrainerConfig
    from sae_lens.training.sae_trainer import SAETrainer

    torch.manual_seed(0)
    centre = x.mean(dim=0)
    centred = x - centre
    dictionary = TopKTrainingSAE(TopKTrainingSAEConfig(d_in=x.shape[1], d_sae=N_LATENTS, k=K))
    schedule = {"lr_warm_up_steps": 10, "lr_decay_steps": steps // 2, "lr_end": rate / 10}
    cfg = SAETrainerConfig(steps * BATCH, BATCH, rate, **schedule)
    batches = (centred[torch.randint(len(x), (BATCH,))] for _ in count())
    with contextlib.redirect_stderr(io.StringIO()):  # its progress bar
        SAETrainer(cfg, dictionary, batches).fit()
    return lambda vectors: dictionary(vectors - centre) + centre


def race(fit: Fit, x: Tensor, held_out: Tensor, clock: Callable[[], float]) -> dict[float, str]:
    """For each target, the shortest of three timings of the cheapest training that reaches it."""
    spread, reached = (held_out - held_out.mean(dim=0)).square().sum(), {}
    for steps in LADDER:
        for rate in RATES:
            rebuilt = fit(x, steps, rate)(held_out).detach()
            explained = 1 - (rebuilt - held_out).square().sum() / spread
            for target in (t for t in TARGETS if t not in reached and explained >= t):
                times = []
                for _ in range(3):
                    start = clock()
                    fit(x, steps, rate)
                    times.append(clock() - start)
                reached[target] = f"{min(times):.2f} s ({steps} steps at a rate of {rate})"
        if len(reached) == len(TARGETS):
            break
    return {target: reached.get(target, f"not within {LADDER[-1]} steps") for target in TARGETS}


def quality(model: HookedTabularTransformer, clock: Callable[[], float]) -> None:
    start = clock()
    dictionary = sae.train(model, sae.PriorTables(model), SITE, progress=False)
    print(f"With the defaults, at {SITE}: {clock() - start:.1f} s")
    print(sae.evaluate(model, dictionary, sae.PriorTables(model, 50, seed=1), progress=False))


def speed(model: HookedTabularTransformer, clock: Callable[[], float], peer: bool) -> None:
    x, held_out = (
        torch.tensor(activations.collect(model, tables, SITE, progress=False)[SITE])
        for tables in (sae.PriorTables(model), sae.PriorTables(model, 50, seed=1))
    )
    for name, fit in {"Ours": ours, **({"SAELens": theirs} if peer else {})}.items():
        for target, result in race(fit, x, held_out, clock).items():
            print(f"{name}, to an explained variance of {target}: {result}")


def memory(model: HookedTabularTransformer) -> None:
    """On every token of every row of the first block, so that the buffer fills."""

    def train(n_tables: int) -> sae.Dictionary:
        tables, site = sae.PriorTables(model, n_tables), "blocks.0.hook_resid_post"
        return sae.train(model, tables, site, rows=None, tokens=None, steps=100, progress=False)

    train(2)
    for n_tables in (150, 1500):
        peak = measure(lambda n=n_tables: train(n), 0)
        print(f"{peak.result.record['n_vectors']:,} vectors: a peak of {peak.gigabytes:.3f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--saelens", metavar="FOLDER")
    parser.add_argument("--only", choices=["quality", "speed", "memory"])
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is not quiet")
    options = parser.parse_args()
    if options.saelens:
        sys.path.append(options.saelens)
    timer = time.process_time if options.cpu_time else time.perf_counter
    classifier = HookedTabularTransformer.from_pretrained("mini-classifier", device="cpu")
    print(machine())
    if options.only in (None, "quality"):
        quality(classifier, timer)
    if options.only in (None, "memory"):
        memory(classifier)
    if options.only in (None, "speed"):
        speed(classifier, timer, bool(options.saelens))
