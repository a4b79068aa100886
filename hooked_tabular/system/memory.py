"""Refusing what cannot fit in memory, before it is allocated."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from math import inf
from pathlib import Path

import psutil
import torch

from hooked_tabular.errors import TooLargeError

ALWAYS_FITS = 2**26
ADVICE = "Use fewer rows (n_context, n_test) or columns."

OWN_GROUPS, ALL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
GROUP_FILES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}
"""For both versions of Linux's control groups: the limit, and the statistic of what is in use."""


def available_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + reusable
    return min([psutil.virtual_memory().available, *_left_in_groups(), *_left_in_process()])


def _left_in_process() -> Iterator[int]:
    """What `ulimit -v` and `ulimit -d` allow, which count memory that is only reserved."""
    if psutil.LINUX:
        process = psutil.Process()
        used = process.memory_info()
        for resource, size in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                yield limit - size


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


class Budget:
    """The memory that was free when a piece of work began, and how much of it is spoken for."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.reserved = device, 0
        self.free = inf if device.type == "meta" else max(available_bytes(device), ALWAYS_FITS)

    def fits(self, n_bytes: int) -> bool:
        return self.reserved + n_bytes <= self.free

    def require(self, n_bytes: int, what: str, advice: str = ADVICE) -> None:
        """Refuse a step that needs this much beside what is reserved."""
        if not self.fits(n_bytes):
            raise TooLargeError(
                f"{what} needs {(self.reserved + n_bytes) / 1e9:,.2f} GB, and {self.device} has "
                f"{self.free / 1e9:,.2f} GB free. {advice}"
            )

    def reserve(self, n_bytes: int, what: str, advice: str = ADVICE) -> None:
        """The same for what is held until the work ends."""
        self.require(n_bytes, what, advice)
        self.reserved += n_bytes

    def most(self, n_bytes: Callable[[int], int], wanted: int) -> int:
        """The wanted count, or a smaller one whose need fits; at least 1."""
        while wanted > 1 and not self.fits(n_bytes(wanted)):
            wanted //= 2
        return max(wanted, 1)


def fits(n_bytes: int, device: torch.device) -> bool:
    return n_bytes <= ALWAYS_FITS or Budget(device).fits(n_bytes)


def require(n_bytes: int, device: torch.device, what: str, advice: str = ADVICE) -> None:
    if n_bytes > ALWAYS_FITS:
        Budget(device).require(n_bytes, what, advice)
