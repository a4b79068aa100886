"""Time and peak memory. Memory is read from Linux's /proc on a CPU, and from torch on a GPU."""

import ctypes
import gc
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from hooked_tabular import Table
from hooked_tabular.system.devices import cpu_name


class Measured(NamedTuple):
    seconds: float
    gigabytes: float
    """The peak, over what was in use before."""
    result: Any


def resident_gigabytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) * 1024 / 1e9


def measure(call: Callable[[], Any], budget: float = 3.0, device: str = "cpu") -> Measured:
    """The shortest time of as many calls as start within the budget, in seconds."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # restarts the peak
    on_gpu = device != "cpu"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated() / 1e9 if on_gpu else resident_gigabytes("VmRSS")
    times: list[float] = []
    while not times or sum(times) < budget:
        result, start = None, time.perf_counter()
        result = call()
        if on_gpu:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() / 1e9 if on_gpu else resident_gigabytes("VmHWM")
    return Measured(min(times), peak - before, result)


def machine(device: str = "cpu") -> str:
    capability = torch.backends.cpu.get_cpu_capability()
    cpu = f"{cpu_name()} ({capability}), {torch.get_num_threads()} threads"
    return f"{cpu if device == 'cpu' else torch.cuda.get_device_name()}, torch {torch.__version__}"


def random_table(n_context: int, n_test: int, n_columns: int, seed: int = 0) -> Table:
    x = np.random.default_rng(seed).normal(size=(n_context + n_test, n_columns))
    y = x[:, 0] + x[:, 1] * x[:, 2] > 0
    return Table(x[:n_context], y[:n_context], x[n_context:], y[n_context:])
