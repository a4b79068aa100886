"""What an analysis says that it needs, against torch's own record of what it allocates."""

import resource
import sys

import numpy as np
import psutil
import pytest
import torch
from helpers import assert_same, make_table
from peaks import ANALYSES, Estimates

from hooked_tabular.components import kernels
from hooked_tabular.errors import TooLargeError
from hooked_tabular.model import footprint
from hooked_tabular.system import memory

FAMILIES = ["tabpfn-v2", "mitra", "tabicl-v2"]


def allocated(job):
    """The result, and the most bytes that were held at once."""
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        result = job()
    events = (e for e in profile.kineto_results.events() if e.name() == "[memory]")
    return result, np.cumsum([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).max()


@pytest.fixture
def job(tiny, monkeypatch, family, name):
    """A tiny model, with tiles as much smaller than its stream as they are in earnest."""
    monkeypatch.setattr(kernels, "CPU_TILE", 2**13)
    monkeypatch.setattr(memory, "ALWAYS_FITS", 0)
    monkeypatch.setattr(footprint, "MOST_UNRETURNED", 0)  # which torch's record does not see
    task = "regression" if "regressor" in name else "classification"
    model = tiny(family, task)
    clean, corrupt = (
        make_table(120, 40, 8, 0 if task == "regression" else 3, seed) for seed in (0, 1)
    )
    clean = model.encode(clean)
    corrupt = model.encode(corrupt, like=clean)
    return lambda: ANALYSES[name](model, clean, corrupt)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", ANALYSES)
def test_the_peak_is_within_the_estimate(job, name, family):
    with Estimates() as estimates:
        _, peak = allocated(job)
    assert estimates.largest / 3 < peak <= estimates.largest


@pytest.mark.parametrize("family", ["tabpfn-v2", "mitra"])
@pytest.mark.parametrize("name", ["patching test rows", "patching heads", "attribution patching"])
def test_less_memory_means_smaller_steps_and_then_a_refusal(job, name, family, monkeypatch):
    if name == "patching heads":
        monkeypatch.setattr(kernels, "CPU_TILE", 2**19)  # so that they run in batches
    with Estimates() as estimates:
        expected = job()
    monkeypatch.setattr(memory, "available_bytes", lambda device: free)
    free = int(0.9 * estimates.largest) if name != "patching test rows" else estimates.largest // 4
    result, peak = allocated(job)
    assert_same(result, expected, 1e-5)
    assert peak <= free
    free //= 20
    with pytest.raises(TooLargeError, match="needs .* GB, and cpu has .* GB free"):
        job()


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's limits")
@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_the_processes_own_limits_count(limit):
    used = psutil.Process().memory_info()
    most = (used.vms if limit == "RLIMIT_AS" else used.data) + 10**9
    before = resource.getrlimit(getattr(resource, limit))
    resource.setrlimit(getattr(resource, limit), (most, before[1]))
    try:
        free = memory.available_bytes(torch.device("cpu"))
    finally:
        resource.setrlimit(getattr(resource, limit), before)
    assert 0.9e9 < free < 1.1e9
