"""The ways to score every part of a circuit, whether the parts are nodes or edges."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import chain, cycle
from math import ceil
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np
import torch
from jaxtyping import Float
from scipy.optimize import brentq
from torch import Tensor

from hooked_tabular import metrics
from hooked_tabular.circuits.sizes import check_count
from hooked_tabular.circuits.trials import MakeTrial, Pairs, Trial
from hooked_tabular.core.run import require_gradients
from hooked_tabular.errors import InputError, check_choice, naming
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.sweeps import tables
from hooked_tabular.sweeps.pair import Pair
from hooked_tabular.system import memory
from hooked_tabular.system.progress import progress_bar

if TYPE_CHECKING:
    from distributed import Client

Method = Literal["mask", "integrated", "attribution", "exact"]
ByPart = Float[Tensor, " part"]

MASK_STEPS, INTEGRATED_STEPS = 160, 5
"""By default: backward passes over all the tables together, and for each table."""
LEARNING_RATE, BETAS = 0.6, (0.8, 0.99)
GOLDEN = (5**0.5 - 1) / 2
"""Its multiples cover the unit interval evenly, however few are taken."""


@dataclass(frozen=True)
class Search:
    """Scores for `n_parts` parts, of which `size` are to be kept."""

    make_trial: MakeTrial
    n_parts: int
    size: int
    method: Method
    reduce: metrics.Reduce
    steps: int | None
    seed: int
    progress: bool

    def __post_init__(self) -> None:
        check_choice("method", self.method, get_args(Method))
        check_count("seed", self.seed, least=0)
        if self.steps is not None:
            check_count("steps", self.steps)
            if self.method not in ("mask", "integrated"):
                raise InputError(f"method={self.method!r} takes no steps.")

    def on(
        self, model: HookedTabularTransformer, pairs: Pairs, client: Client | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each part's score, and the parts from the most important to the least."""
        check_reduce(model, self.reduce)
        if self.method != "exact":
            require_gradients()
        if self.method == "mask":
            scores = tables.alone(self._learned, model, pairs, client).numpy()
        else:
            found = tables.each(self._effects, model, pairs, client, self.progress)
            scores = np.mean([effects.numpy() for _, effects in found], axis=0)
        importance = scores if self.method == "mask" else abs(scores)
        if not (np.isfinite(scores) if self.method == "mask" else scores).any():
            raise InputError(
                "No part changes the score. Either the corrupt tables give the same activations as "
                'the clean ones, or the metric is flat, and then needs method="exact".'
            )
        return scores.astype(float), np.argsort(-importance, kind="stable")

    def _effects(self, model: HookedTabularTransformer, pair: Pair) -> ByPart:
        """What the score loses without each part, measured or estimated."""
        trial, numbers = self.make_trial(model, pair), torch.arange(self.n_parts, device="cpu")
        if self.method == "exact":
            keeps = (numbers != left_out for left_out in chain([-1], range(self.n_parts)))
            scores = trial.sweep.reduce(trial.measure(keeps, trial.sweep.score), self.reduce)
            return finite(scores[0] - scores[1:]).cpu()
        n_steps = self.steps or INTEGRATED_STEPS
        blends = [1.0] if self.method == "attribution" else (np.arange(n_steps) + 0.5) / n_steps
        slopes = [self._slope(trial, torch.full(numbers.shape, b, device="cpu")) for b in blends]
        return torch.stack(slopes).mean(dim=0)

    def _learned(self, model: HookedTabularTransformer, pairs: Pairs) -> ByPart:
        """Logits whose largest `size` keep each test row's score close to the whole model's.

        Each step blends the parts by a noisy sigmoid of the logits, shifted so that the blends
        sum to a size between half and twice the wanted one. So no penalty needs tuning, and the
        order holds for sizes nearby. A part whose gradient is always 0 has no effect, and gets −∞.
        """
        trial_of = self._trials(model, pairs)
        n_steps = len(pairs) * (self.steps or ceil(MASK_STEPS / len(pairs)))
        logits, noise = torch.zeros(self.n_parts, device="cpu"), np.random.default_rng(self.seed)
        optimiser = torch.optim.Adam([logits], LEARNING_RATE, BETAS)
        matters = torch.zeros_like(logits, dtype=torch.bool)
        size = np.clip(self.size, 0.5, self.n_parts - 0.5)
        with progress_bar(n_steps, "steps", self.progress) as bar:
            for step, name in zip(range(n_steps), cycle(pairs)):
                odds = size / (self.n_parts - size) * 2 ** (2 * (step * GOLDEN % 1) - 1)
                drawn = logits + torch.from_numpy(noise.logistic(size=self.n_parts)).float()
                keep = _with_mean(drawn, odds / (1 + odds))
                with naming(f"Table {name!r}"):
                    trial = trial_of(name)
                    slope = self._slope(trial, keep, aim=trial.sweep.base_scores)
                matters |= slope != 0
                # Through the sigmoid, and through the shift: what one part gains, the others lose.
                give = keep * (1 - keep)
                slope = give * (slope - (give * slope).sum() / give.sum().clamp(min=1e-12))
                logits.grad = torch.nn.functional.normalize(slope, dim=0)  # tables weigh alike
                optimiser.step()
                bar.update()
        return logits.where(matters, -torch.inf)

    def _trials(self, model: HookedTabularTransformer, pairs: Pairs) -> Callable[[Hashable], Trial]:
        """Trials are held while memory is ample, and the others are made anew for each use."""
        held: dict[Hashable, Trial] = {}

        def trial_of(name: Hashable) -> Trial:
            if name in held:
                return held[name]
            trial = self.make_trial(model, pairs[name])
            if memory.fits(2 * trial.step_bytes, model.device):
                held[name] = trial
            return trial

        return trial_of

    def _slope(self, trial: Trial, keep: ByPart, aim: Tensor | None = None) -> ByPart:
        """The gradient at `keep` of the score, or of its distance from `aim`."""
        keep = keep.detach().requires_grad_()
        with torch.enable_grad():
            scores = trial.sweep.score(trial.differentiable(keep))[0]
            if not scores.requires_grad:
                raise InputError('The metric has no gradient, so it needs method="exact".')
            scores = scores if aim is None else (scores - aim).abs()
            total = trial.sweep.reduce(scores, self.reduce)
        return finite(torch.autograd.grad(total, keep, materialize_grads=True)[0])


def check_reduce(model: HookedTabularTransformer, reduce: metrics.Reduce) -> None:
    metrics.check_reduce(reduce, model.cfg.task == "classification")
    if reduce is None:
        raise InputError("A circuit needs one score for each table, so reduce cannot be None.")


def finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise InputError("The metric or its gradient is NaN or infinite.")
    return values


def _with_mean(logits: ByPart, mean: float) -> ByPart:
    """The sigmoid of the logits, after the one shift that gives it this mean."""
    reach = float(logits.abs().max()) + 40
    shift = brentq(
        lambda s: float((logits.cpu().double() + s).sigmoid().mean()) - mean, -reach, reach
    )
    return (logits + shift).sigmoid()
