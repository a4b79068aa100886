"""What the check's promises share: the plain run, and the way to compare with it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from hooked_tabular.core.hooks import HookPoint
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.upstream.verify import LARGE_VALUE, TOLERANCE


class NotApplicable(Exception):
    """A promise that cannot be tested on this model."""


@dataclass(frozen=True)
class Comparison:
    fault: str
    """What is wrong if it did not pass."""
    passed: bool
    error: float = 0.0

    def __str__(self) -> str:
        return f"{self.fault} (by {self.error:.1e})" if 0 < self.error < math.inf else self.fault


def same(actual: Tensor, expected: Tensor, fault: str) -> Comparison:
    """Equal within `verify`'s tolerance, which grows with large values. NaN equals nothing."""
    if actual.shape != expected.shape:
        shapes = f"the shape is {tuple(actual.shape)}, not {tuple(expected.shape)}"
        return Comparison(f"{fault}: {shapes}", False, math.inf)
    actual = actual.detach().to(expected)
    difference = (actual - expected).abs().masked_fill(actual == expected, 0)
    error = difference.nan_to_num(math.inf, math.inf).max().item()
    size = expected.nan_to_num(0, 0, 0).abs().max().item()
    return Comparison(fault, error <= TOLERANCE * max(1, size / LARGE_VALUE), error)


class Trial:
    """A model, a table, and the plain run: with a hook on every point, it takes no shortcut."""

    def __init__(self, model: HookedTabularTransformer, inputs: Inputs) -> None:
        self.model, self.inputs, self.layouts = model, inputs, model.layouts(inputs)
        self.points = model.points
        self.seen: dict[str, list[Tensor]] = {name: [] for name in self.points}
        """What each point's hook was given, each time that it was called."""
        self._generator = torch.Generator().manual_seed(0)

        def keep(x: Tensor, hook: HookPoint) -> None:
            self.seen[hook.name].append(x)

        with torch.no_grad():
            self.output = model.run_with_hooks(inputs, [(list(self.points), keep)])
        self.values = {name: seen[0] for name, seen in self.seen.items()}

    def varied(self, x: Tensor) -> Tensor:
        """Other values of about the same size. They keep their sign, as a divisor must."""
        return x * (0.5 + torch.rand(x.shape, generator=self._generator).to(x))
