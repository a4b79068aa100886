"""The choices that training takes, checked."""

from dataclasses import dataclass
from math import inf
from numbers import Integral, Real
from typing import Literal

from hooked_tabular.errors import InputError, check_choice

Kind = Literal["topk", "batchtopk"]

STEPS, BATCH_SIZE, LEARNING_RATE, BUFFER = 2000, 256, 0.01, 2**17


@dataclass(frozen=True)
class Settings:
    n_latents: int
    k: int
    kind: Kind = "topk"
    steps: int = STEPS
    batch_size: int = BATCH_SIZE
    learning_rate: float = LEARNING_RATE
    seed: int = 0

    def __post_init__(self) -> None:
        check_counts(1, n_latents=self.n_latents, k=self.k, batch_size=self.batch_size)
        check_counts(0, steps=self.steps, seed=self.seed)
        check_choice("kind", self.kind, ("topk", "batchtopk"))
        if self.k > self.n_latents:
            raise InputError(f"k={self.k} is more than n_latents={self.n_latents}.")
        if not (isinstance(self.learning_rate, Real) and 0 < self.learning_rate < inf):
            raise InputError(f"learning_rate must be above 0, not {self.learning_rate!r}.")
        for name, value in vars(self).items():  # JSON cannot hold NumPy's numbers
            object.__setattr__(self, name, value.item() if hasattr(value, "item") else value)


def check_counts(least: int, **counts: object) -> None:
    for name, count in counts.items():
        if not isinstance(count, Integral) or int(count) < least:
            raise InputError(f"{name} must be a whole number, at least {least}, not {count!r}.")
