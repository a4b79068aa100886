"""Refusing what cannot fit in memory, before it is allocated."""

from contextlib import suppress
from math import prod
from pathlib import Path

import psutil
import torch

from hooked_tabular.errors import TooLargeError
from hooked_tabular.hooks import HookPoint
from hooked_tabular.layout import Layout

ALWAYS_FITS = 2**26
COPIES_IN_FLIGHT = 4
"""Whole copies of an activation that are alive while it is computed and hooked."""

CONTAINER_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)


def available_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + reusable
    free = psutil.virtual_memory().available
    for path in CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # no such controller, or no limit ("max")
            free = min(free, int(path.read_text()) - psutil.Process().memory_info().rss)
    return free


def whole_bytes(point: HookPoint, layout: Layout, dtype: torch.dtype) -> int:
    return prod(point.shape(layout)) * dtype.itemsize


def require(n_bytes: int, device: torch.device, what: str, advice: str) -> None:
    if n_bytes > ALWAYS_FITS and device.type != "meta":
        free = available_bytes(device)
        if n_bytes > free:
            raise TooLargeError(
                f"{what} needs {n_bytes / 1e9:,.2f} GB, and {device} has {free / 1e9:,.2f} GB "
                f"free. {advice}"
            )
