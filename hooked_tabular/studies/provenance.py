"""What produces a study's numbers, apart from its weights, tables and settings."""

import hashlib
import inspect
import platform
from collections.abc import Iterator
from functools import cache
from importlib.metadata import version
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch import nn

import hooked_tabular
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.system import checksums
from hooked_tabular.system.devices import cpu_name

LIBRARIES = ("torch", "numpy", "pandas", "scikit-learn", "scipy", "xarray", "tabpfn")
COVERED = ("hooked_tabular", "torch", "builtins", "abc", "typing")
"""Packages whose classes are accounted for by `software`."""

Record = dict[str, Any]


def software() -> Record:
    """A version number alone would miss every change between two releases."""
    own = {"hooked_tabular": hooked_tabular.__version__, "python": platform.python_version()}
    return {"code": _code(), "versions": _library_versions() | own}


def environment(device: torch.device) -> Record:
    """All about this process that a stored piece must share with it to be reused."""
    return software() | {
        "device": device.type,
        "matmul_precision": torch.get_float32_matmul_precision(),
        "autocast": torch.is_autocast_enabled(device.type),
    }


def machine(device: torch.device) -> Record:
    """It changes only rounding, so it is recorded, and a study may resume on another."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu_name()
    return {"processor": name, "threads": torch.get_num_threads()}


def modules(model: HookedTabularTransformer) -> str:
    """A hash of the model's module tree, with the code of any class in it that is the user's.

    The weights would not show a replaced activation function, or an edit to a family of one's own.
    """
    parts = [(name, *_described(module)) for name, module in model.named_modules()]
    classes = {base for one in (model.family, *model.modules()) for base in type(one).__mro__}
    sources = sorted(_source(one) for one in classes if one.__module__.split(".")[0] not in COVERED)
    return hashlib.sha256(repr((parts, sources)).encode()).hexdigest()


@cache
def _code() -> str:
    """If files changed while modules were being imported, this process runs neither state."""
    return "+".join(dict.fromkeys([checksums.SOURCE_AT_IMPORT, checksums.of_source()]))


@cache
def _library_versions() -> dict[str, str]:
    return {name: version(name) for name in LIBRARIES}


def _described(module: nn.Module) -> Iterator[object]:
    yield type(module).__qualname__
    for name, value in sorted(vars(module).items()):
        if name == "training" or name.startswith("_"):
            continue
        if isinstance(value, int | float | str):
            yield name, value
        elif inspect.isroutine(value):
            yield name, value.__name__, _instructions(getattr(value, "__code__", None))


def _source(defined: type) -> str:
    """Its whole file, with any helpers. A class from a notebook has none, but its methods do."""
    try:
        file = Path(inspect.getfile(defined)).read_bytes()
    except (OSError, TypeError):
        file = b""
    methods = [_instructions(x.__code__) for x in vars(defined).values() if inspect.isfunction(x)]
    return repr((file, methods))


def _instructions(code: object) -> object:
    """Compiled code, without the addresses and orders that differ between processes."""
    if isinstance(code, CodeType):
        return code.co_code, code.co_names, [_instructions(x) for x in code.co_consts]
    return sorted(map(repr, code)) if isinstance(code, frozenset) else code
