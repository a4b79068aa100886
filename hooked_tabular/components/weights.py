"""The weights that a model has before any are loaded or trained."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import RLock

import torch
from torch import Tensor, nn

_drawing = RLock()


def random_weight(*shape: int, fan_in: int = 1) -> nn.Parameter:
    """Normal, and scaled so that a map from `fan_in` numbers keeps their size."""
    return nn.Parameter(initial(shape, lambda: torch.randn(shape) * fan_in**-0.5))


def initial(shape: tuple[int, ...], make: Callable[[], Tensor]) -> Tensor:
    """`make()`, but not for a model without storage: arithmetic there takes seconds to import."""
    empty = torch.empty(shape)
    return empty if empty.is_meta else make()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Modules made here are drawn on the CPU from this seed, and torch's generator is put back."""
    device = "meta" if torch.empty(0).is_meta else "cpu"
    with _drawing, torch.random.fork_rng(devices=[]), torch.device(device):
        torch.default_generator.manual_seed(seed)
        yield
