"""Running pieces of work side by side, each on one core.

That is faster than giving each operator all cores in turn: a piece stays in its core's cache, and
no core waits for another at the end of an operator.
"""

import ctypes
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import suppress
from functools import cache
from typing import TypeVar

import torch
from torch import nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from hooked_tabular.system import memory

Item = TypeVar("Item")
Result = TypeVar("Result")

LEAST_STREAM = 2**16
"""Elements of a run's stream, below which Python's own time outweighs a second core."""
BYTES_PER_CORE = 2**29
"""Runs that need more share the cores by their tiles, which is nearly as fast."""
SOFT_PAUSE = 1


def n_cores(device: torch.device) -> int:
    """How many pieces can run at once: on a CPU, `torch.get_num_threads()`.

    It is 1 under a mode, a transform, autocast or the profiler, which do not reach other threads.
    """
    if device.type != "cpu" or not torch.backends.openmp.is_available():
        return 1
    n = _worker.n_cores or torch.get_num_threads()
    confined = n > 1 and (
        torch._C._is_torch_function_mode_enabled()
        or is_in_torch_dispatch_mode()
        or torch._C._are_functorch_transforms_active()
        or torch.is_autocast_enabled("cpu")
        or torch.autograd._profiler_enabled()
        or not threading.main_thread().is_alive()  # after which Python starts no work in a pool
    )
    return 1 if confined else n


def may_share(module: nn.Module) -> bool:
    """Whether it runs only our code and torch's. A user's may keep state, or expect an order."""
    every = nn.modules.module
    return not (every._global_forward_hooks or every._global_forward_pre_hooks) and all(
        type(part).__module__.startswith(("hooked_tabular.", "torch.nn."))
        and not {"forward", "branch"} & vars(part).keys()
        and not (part._forward_hooks or part._forward_pre_hooks)
        and not (part._backward_hooks or part._backward_pre_hooks)
        for part in module.modules()
    )


def runs_at_once(n_elements: int, need: int, budget: memory.Budget) -> int:
    """How many runs should go side by side, given the size of one's stream and its bytes."""
    cores = n_cores(budget.device) if n_elements >= LEAST_STREAM else 1
    # One more, since the C library keeps freed memory for the calling thread too.
    n = budget.most(lambda n: (n + 1) * need, min(cores, cores * BYTES_PER_CORE // need))
    if n > 1:
        budget.require((n + 1) * need, "Running side by side")
    return n


def side_by_side(
    work: Callable[[Item], Result], items: Iterable[Item], device: torch.device
) -> list[Result]:
    """What `work` makes of each item. Each core takes the next item as soon as it is free.

    A lone item stays in this thread. Work that calls this itself gets the cores that are idle then.
    """
    items, cores, within = list(items), n_cores(device), bool(_worker.n_cores)
    width = min(len(items), cores - _pool.n_busy + 1 if within else cores)
    if width <= 1:
        return list(map(work, items))
    waiting, results = deque(enumerate(items)), dict[int, Result]()

    def take_turns() -> None:
        while True:
            try:
                place, item = waiting.popleft()
            except IndexError:
                return
            results[place] = work(item)

    # After an operator, torch's threads spin for milliseconds on the cores that we need.
    _openmp_pause()(SOFT_PAUSE)
    try:
        started = [_pool.start(take_turns, cores) for _ in range(width - 1 if within else width)]
        if within:  # a worker takes part, and never waits for one that may not come
            take_turns()
            started = [future for future in started if not future.cancel()]
        for future in as_completed(started):
            future.result()
    finally:
        waiting.clear()  # after an error or an interrupt, nothing more is begun
    return [results.pop(place) for place in range(len(items))]


def in_rounds(
    work: Callable[[Item], Result], items: Sequence[Item], device: torch.device, at_once: int
) -> Iterator[Result]:
    """`side_by_side`, a few items at a time."""
    for start in range(0, len(items), at_once):
        yield from side_by_side(work, items[start : start + at_once], device)


class _Worker(threading.local):
    n_cores = 0
    """In a worker, those of the thread that it works for."""


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock, self.n_busy = threading.Lock(), 0
        self.executors: dict[int, ThreadPoolExecutor] = {}
        """By their size. With more workers than cores, each would keep freed memory of its own."""

    def start(self, work: Callable[[], Result], cores: int) -> Future[Result]:
        grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()

        def in_worker() -> Result:
            _worker.n_cores = cores
            with torch.inference_mode(inference), torch.set_grad_enabled(grad):
                return work()

        with self.lock:
            if cores not in self.executors:
                self.executors[cores] = ThreadPoolExecutor(cores, __name__, self._take_one_core)
        future = self.executors[cores].submit(in_worker)
        self._count(1)
        future.add_done_callback(lambda _: self._count(-1))
        return future

    def _count(self, change: int) -> None:
        with self.lock:
            self.n_busy += change

    def _take_one_core(self) -> None:
        """Torch's setting is each thread's own, but it also becomes the default of new threads."""
        with self.lock:
            default = torch.get_num_threads()
            torch.set_num_threads(1)
            restoring = threading.Thread(target=torch.set_num_threads, args=[default])
            restoring.start()
            restoring.join()


@cache
def _openmp_pause() -> Callable[[int], object]:
    """OpenMP's call to rest a thread's team until its next operator, where torch's has it."""
    if sys.platform == "linux":
        with suppress(AttributeError):
            return ctypes.CDLL(torch._C.__file__).omp_pause_resource_all
    return lambda kind: None


_worker, _pool = _Worker(), _Pool()
if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=_pool.reset)
