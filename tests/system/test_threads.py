"""Work that goes side by side: what reaches it, and what it leaves as it was."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import assert_same, make_table, on_cores
from torch.utils.flop_counter import FlopCounterMode

from hooked_tabular import ablations, effects, influence
from hooked_tabular.components import kernels
from hooked_tabular.custom import MLP, HeadMap
from hooked_tabular.sweeps import paths
from hooked_tabular.system import memory, threads

CPU = torch.device("cpu")


@pytest.fixture
def five_threads():
    torch.set_num_threads(5)
    yield
    torch.set_num_threads(1)


@pytest.fixture
def threads_of(monkeypatch):
    """The threads in which a function comes to be called."""

    def watch(owner, name):
        seen, function = set(), getattr(owner, name)

        def watched(*args, **options):
            seen.add(threading.get_ident())
            return function(*args, **options)

        monkeypatch.setattr(owner, name, watched)
        return seen

    return watch


def test_every_core_works_on_one_thread_and_the_settings_stay(five_threads, monkeypatch):
    monkeypatch.setattr(threads, "_pool", threads._Pool())  # so that its workers start here
    together = threading.Barrier(5)

    def work(item):
        together.wait(timeout=60)
        return item, torch.get_num_threads()

    assert threads.side_by_side(work, range(10), CPU) == [(item, 1) for item in range(10)]
    assert torch.get_num_threads() == 5
    with ThreadPoolExecutor(1) as later:
        assert later.submit(torch.get_num_threads).result() == 5


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad, torch.inference_mode])
def test_the_caller_s_autograd_mode_holds(five_threads, mode):
    def state(_=None):
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    with mode():
        assert threads.side_by_side(state, range(2), CPU) == [state()] * 2


@pytest.mark.parametrize(
    "scope",
    [
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
        lambda: FlopCounterMode(display=False),
        torch.profiler.profile,
    ],
)
def test_work_stays_where_a_scope_can_see_it(five_threads, scope):
    def where():
        return set(threads.side_by_side(lambda _: threading.get_ident(), range(4), CPU))

    assert threading.get_ident() not in where()
    with scope():
        assert where() == {threading.get_ident()}


def test_an_error_reaches_the_caller_and_nothing_more_is_begun():
    begun, raised = [], threading.Event()

    def work(item):
        begun.append(item)
        if item == 0:
            raise ValueError("the first")
        raised.wait(timeout=60)

    with on_cores(2), pytest.raises(ValueError, match="the first"):
        threads.side_by_side(work, range(50), CPU)
    raised.set()
    with on_cores(2):
        assert threads.side_by_side(abs, [-1, -2], CPU) == [1, 2]
    assert len(begun) <= 2


@pytest.mark.parametrize("n_outer", [2, 3, 9])
def test_work_within_work_takes_no_more_threads_than_cores(n_outer):
    def inner(item):
        return item, threading.get_ident()

    def outer(start):
        return threads.side_by_side(inner, range(start, start + 50), CPU)

    with on_cores(4):
        found = sum(threads.side_by_side(outer, range(0, 50 * n_outer, 50), CPU), [])
    items, workers = zip(*found, strict=True)
    assert items == tuple(range(50 * n_outer))
    assert len(set(workers)) <= 4


def test_fewer_runs_go_side_by_side_when_memory_is_short():
    budget, need = memory.Budget(CPU), threads.BYTES_PER_CORE
    with on_cores(8):
        budget.free = 100 * need
        assert [threads.runs_at_once(1, n * need, budget) for n in (1, 4, 9)] == [8, 2, 1]
        budget.free = 3 * need
        assert threads.runs_at_once(1, need, budget) == 2


def test_every_family_gives_the_same_side_by_side(model, table, threads_of, monkeypatch):
    ablation = ablations.Resample([make_table(seed=seed) for seed in (1, 2)])

    def results():
        found = effects.causal_effects(model, table, ablation, kinds=("te", "de", "ie"))
        rows = influence.rows(model, table, reduce=None, confirm=3)
        return model(table), found["te"], found["de"], found["ie"], rows, rows["estimate"]

    expected = results()
    monkeypatch.setattr(kernels, "CPU_TILE", 1500)
    used = [threads_of(paths.Follower, "_outputs"), threads_of(influence.of_rows, "_slope")]
    used.append(threads_of(influence.of_rows, "_without"))
    with on_cores(3):
        for actual, right in zip(results(), expected, strict=True):
            assert_same(actual, right, 1e-5)
    assert all(seen - {threading.get_ident()} for seen in used)


def test_hooks_and_metrics_run_in_the_caller_s_thread(tiny, table, monkeypatch):
    model, seen = tiny(), set()
    monkeypatch.setattr(kernels, "CPU_TILE", 500)

    def note(*args):
        seen.add(threading.get_ident())

    def metric(prediction, target):
        return note() or prediction[..., 0]

    def analyses():
        effects.causal_effects(model, table, metric=metric)
        influence.rows(model, table, metric=metric, reduce=None, confirm=1)

    with on_cores(3):
        analyses()
        hooks = [("blocks.1.mlp.hook_out", lambda x, hook: note())]
        with model.hooks(hooks, hooks):
            analyses()
    assert seen == {threading.get_ident()}


@pytest.mark.parametrize("how", ["subclass", "head map", "method", "torch's hook"])
def test_a_user_s_code_in_the_model_runs_in_the_caller_s_thread(tiny, table, how, monkeypatch):
    model, seen = tiny(), set()
    mlp = model.blocks[1].mlp

    def noted(result):
        seen.add(threading.get_ident())
        return result

    class Own(MLP):
        mixes = ()

        def branch(self, *args):
            return noted(super().branch(*args))

    class Same(HeadMap):
        mixes = ()

        def forward(self, q, k):
            return noted((q, k))

    if how == "subclass":
        mlp.__class__ = Own
    elif how == "head map":
        model.blocks[1].sample_attn.head_maps["own"] = Same()
    elif how == "method":
        mlp.branch = lambda *args: noted(MLP.branch(mlp, *args))
    else:
        mlp.post_norm.register_forward_hook(lambda module, args, output: noted(output))
    monkeypatch.setattr(kernels, "CPU_TILE", 500)
    with on_cores(3):
        effects.causal_effects(model, table)
        influence.rows(model, table, confirm=3)
    assert seen == {threading.get_ident()}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_in_a_forked_child_and_in_a_thread_that_outlives_the_main_one():
    program = """
import os, threading, torch
from hooked_tabular.system import threads

def show():
    print(threads.side_by_side(abs, [-1, -2], torch.device("cpu")), flush=True)

torch.set_num_threads(2)
show()
if not os.fork():
    show()
    os._exit(0)
os.wait()
threading.Thread(target=lambda: threading.main_thread().join() or show()).start()
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=120)
    assert output.splitlines() == ["[1, 2]"] * 3
