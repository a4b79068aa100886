"""The tests' checkpoints with random weights in the published layouts, for the benchmarks."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from hooked_tabular import HookedTabularTransformer
from hooked_tabular.core.config import Task

ROOT = Path(__file__).parent.parent
sys.path += [str(ROOT / "tests"), str(ROOT / ".venv/references")]
warnings.simplefilter("ignore", DeprecationWarning)
_standins = import_module("standins")
FAMILIES_AND_TASKS: list[tuple[str, Task]] = _standins.FAMILIES_AND_TASKS
OTHER_VERSIONS: list[tuple[str, Task]] = _standins.OTHER_VERSIONS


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
