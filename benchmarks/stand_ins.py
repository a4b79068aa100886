"""The tests' checkpoints with random weights in the published layouts, for the benchmarks."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from hooked_tabular import HookedTabularTransformer
from hooked_tabular.config import Task

ROOT = Path(__file__).parent.parent
sys.path += [str(ROOT / "tests"), str(ROOT / ".venv/references")]
warnings.simplefilter("ignore", DeprecationWarning)
_standins = import_module("standins")
FAMILIES_AND_TASKS: list[tuple[str, Task]] = _standins.FAMILIES_AND_TASKS


@contextmanager
def full_size(family: str, task: Task) -> Iterator[HookedTabularTransformer]:
    with TemporaryDirectory() as folder:
        path = _standins.FULL_SIZE[family](Path(folder), task)
        yield HookedTabularTransformer.from_pretrained(path, task, "cpu")
