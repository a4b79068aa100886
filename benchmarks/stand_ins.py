"""The tests' checkpoints with random weights in the published layouts, for the benchmarks."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch.nn.functional as F
from torch import Tensor

from hooked_tabular import HookedTabularTransformer
from hooked_tabular.components import avx512
from hooked_tabular.core.config import Task

ROOT = Path(__file__).parent.parent
sys.path += [str(ROOT / "tests"), str(ROOT / ".venv/references")]
warnings.simplefilter("ignore", DeprecationWarning)
_standins = import_module("standins")
FAMILIES_AND_TASKS: list[tuple[str, Task]] = _standins.FAMILIES_AND_TASKS
OTHER_VERSIONS: list[tuple[str, Task]] = _standins.OTHER_VERSIONS
SHARP = 30
"""A query's scores then have a standard deviation of about 20. The bundled models have 1 to 4."""


@contextmanager
def full_size(family: str, task: Task) -> Iterator[HookedTabularTransformer]:
    with TemporaryDirectory() as folder:
        path = _standins.FULL_SIZE[family](Path(folder), task)
        yield HookedTabularTransformer.from_pretrained(path, task, "cpu")


def shallow(model: HookedTabularTransformer, n_layers: int) -> HookedTabularTransformer:
    """The same model with only the first of its `blocks`."""
    copy = HookedTabularTransformer(replace(model.cfg, n_layers=n_layers))
    weights = model.state_dict()
    copy.load_state_dict({name: weights[name] for name in copy.state_dict()})
    return copy


@contextmanager
def sharpened(factor: float) -> Iterator[None]:
    """A scope in which our attention's scores, and the publishers', are so much larger."""
    attend, ours = F.scaled_dot_product_attention, avx512.Attention.apply

    def sharper(query: Tensor, *args: Any, scale: float | None = None, **options: Any) -> Tensor:
        return attend(query, *args, scale=factor * (scale or query.shape[-1] ** -0.5), **options)

    with (
        patch.object(F, "scaled_dot_product_attention", sharper),
        patch.object(avx512.Attention, "apply", lambda *a: ours(*a[:3], factor * a[3])),
    ):
        yield
