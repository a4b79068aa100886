"""Refusing what cannot fit in memory, before it is allocated."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from hooked_tabular.errors import TooLargeError

ALWAYS_FITS = 2**26
COPIES_IN_FLIGHT = 4
"""Whole copies of an activation that are alive while it is computed and hooked."""

OWN_GROUPS, ALL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
GROUP_FILES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}
"""For both versions of Linux's control groups: the limit, and the statistic of what is in use."""


def available_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + reusable
    return min([psutil.virtual_memory().available, *_left_in_groups()])


def _left_in_groups() -> Iterator[int]:
    """A container or a batch job is limited by its own control group, or by one above it."""
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in GROUP_FILES:
            continue
        (limit, used), own = GROUP_FILES[controller], Path(path.lstrip("/"))
        for group in (ALL_GROUPS / controller / part for part in (own, *own.parents)):
            with suppress(OSError, ValueError, KeyError):  # not mounted here, or no limit ("max")
                statistics = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                yield int((group / limit).read_text()) - int(statistics[used])


def fits(n_bytes: int, device: torch.device) -> bool:
    return n_bytes <= ALWAYS_FITS or device.type == "meta" or n_bytes <= available_bytes(device)


def require(n_bytes: int, device: torch.device, what: str, advice: str) -> None:
    if not fits(n_bytes, device):
        raise TooLargeError(
            f"{what} needs {n_bytes / 1e9:,.2f} GB, and {device} has "
            f"{available_bytes(device) / 1e9:,.2f} GB free. {advice}"
        )
