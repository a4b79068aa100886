"""Each shortcut against the same run without it."""

from collections import Counter

import pytest
from helpers import CLEARLY, assert_same, disturb, make_table
from torch.overrides import TorchFunctionMode

from hooked_tabular import ablations, corruptions, patching
from hooked_tabular.components import avx512, kernels
from hooked_tabular.effects import ablating, causal_effects
from hooked_tabular.sweeps import batches, paths, shared_context
from hooked_tabular.system import memory

WATCHING = [("unembed.hook_out", lambda x, hook: None)]
"""A hook after the blocks turns off a sweep's batches and its other shortcuts."""


@pytest.fixture
def pair(table):
    return table, corruptions.shuffle_labels(corruptions.shuffle_column(table, "c0"))


@pytest.mark.parametrize("rows", [None, "test", [-1, -3]])
@pytest.mark.parametrize(
    ("site", "by"),
    [
        ("sample_attn.hook_z", ("layer", "head")),
        ("sample_attn.hook_pattern", ("layer", "head")),
        ("mlp.hook_out", ("layer", "token")),
        ("hook_write", "layer"),
        ("hook_resid_pre", ("layer", "token")),
    ],
)
def test_patching(model, pair, site, by, rows):
    options = {"rows": rows, "reduce": None, "layers": [0, 2]}
    fast = patching.activation_patch(model, *pair, site, by, **options)
    with model.hooks(WATCHING):
        assert_same(fast, patching.activation_patch(model, *pair, site, by, **options), 1e-5)
    assert abs(fast).max() > CLEARLY / 10


def test_variants_that_are_finished_early(model, pair, monkeypatch):
    arguments = model, *pair, "sample_attn.hook_q", ("layer", "row")
    together = patching.activation_patch(*arguments, rows="test")
    monkeypatch.setattr(shared_context, "MOST_CARRIED", 1)
    monkeypatch.setattr(batches, "MOST_EDITED", 1)
    monkeypatch.setattr(kernels, "CPU_TILE", 1000)
    assert_same(patching.activation_patch(*arguments, rows="test"), together, 1e-5)


def test_patching_test_rows_computes_the_context_far_less_often(tiny, pair, monkeypatch):
    model, counts, attend = tiny(), Counter(), kernels.F.scaled_dot_product_attention

    def count(q, k, v, **options):
        counts[rows] += q.numel() * (q.shape[-2] == k.shape[-2] == 20)
        return attend(q, k, v, **options)

    monkeypatch.setattr(avx512, "is_faster", lambda: False)
    monkeypatch.setattr(kernels.F, "scaled_dot_product_attention", count)
    for rows in ("test", None):
        patching.activation_patch(model, *pair, "mlp.hook_post", ("layer", "neuron"), rows=rows)
    assert counts["test"] < counts[None] / 5


def test_a_sweep_runs_its_base_once_if_the_streams_are_small(tiny, table, monkeypatch):
    model, ablation, calls = tiny(), ablations.Resample([make_table(seed=1)]), []
    model.blocks[0].register_forward_hook(lambda *_: calls.append(1))
    kept = causal_effects(model, table, ablation, layers=[1, 2], reduce=None)
    assert len(calls) == 2  # the table, and its donor
    monkeypatch.setattr(paths, "MOST_KEPT", 0)
    again = causal_effects(model, table, ablation, layers=[1, 2], reduce=None)
    assert len(calls) == 2 + 3
    for kind in ("te", "de"):
        assert_same(kept[kind], again[kind], 1e-5)


def test_attribution_one_block_at_a_time(model, pair, monkeypatch):
    arguments = model, *pair, "sample_attn.hook_z", ("layer", "head")
    whole = patching.attribution_patch(*arguments)
    monkeypatch.setattr(memory.Budget, "fits", lambda budget, size: False)
    monkeypatch.setattr(memory.Budget, "require", lambda *args: None)
    monkeypatch.setattr(kernels, "CPU_TILE", 500)
    assert_same(patching.attribution_patch(*arguments), whole, 1e-6)
    assert all(weight.requires_grad for weight in model.parameters())


@pytest.mark.parametrize("unit", ["layer", "head"])
def test_donors_in_groups_and_tiles_written_in_place(model, table, unit, monkeypatch):
    ablation = ablations.Resample([make_table(seed=seed) for seed in (1, 2, 3)])
    together = causal_effects(model, table, ablation, unit, reduce=None)
    monkeypatch.setattr(ablating, "DONOR_BYTES", 1)
    monkeypatch.setattr(kernels, "CPU_TILE", 700)
    apart = causal_effects(model, table, ablation, unit, reduce=None)
    for kind in ("te", "de"):
        assert_same(apart[kind], together[kind], 1e-5)


def test_tiles_never_overwrite_what_a_cache_holds(model, table, monkeypatch):
    name = "blocks.1.sample_attn.hook_resid"
    with model.hooks([(name, disturb)]):
        _, expected = model.run_with_cache(table, lambda name: True)
        monkeypatch.setattr(kernels, "CPU_TILE", 300)
        _, cache = model.run_with_cache(table)
    for stored in (name, *(n for n in cache if n.endswith(("hook_resid_pre", "hook_features")))):
        assert_same(cache[stored], expected[stored], 1e-5)


@pytest.fixture
def grids(monkeypatch):
    """The batch and the number of heads of each call to torch's attention."""
    seen, attend = [], kernels.F.scaled_dot_product_attention

    def watched(q, k, v, **options):
        seen.append(max(q.shape[:2]))
        return attend(q, k, v, **options)

    monkeypatch.setattr(avx512, "is_faster", lambda: False)
    monkeypatch.setattr(kernels.F, "scaled_dot_product_attention", watched)
    return seen


def test_attention_in_parts_of_its_batch_and_heads(model, table, grids, monkeypatch):
    expected = model(table)
    assert max(grids) > 2
    grids.clear()
    monkeypatch.setattr(kernels, "MOST_IN_GRID", 2)
    assert_same(model(table), expected, 1e-5)
    assert max(grids) == 2


def test_a_sweep_in_an_accelerators_tiles_stays_within_cudas_grid(tiny, grids, monkeypatch):
    table = make_table(n_context=10, n_test=320, n_columns=2)
    monkeypatch.setattr(kernels, "CPU_TILE", kernels.ACCELERATOR_TILE)
    pair = table, corruptions.shuffle_labels(table)
    patching.activation_patch(tiny(), *pair, "hook_resid_pre", ("layer", "row"), layers=[2])
    assert max(grids) == 65_535


def test_a_run_never_overwrites_the_stream_that_it_is_given(model, table, monkeypatch):
    resid, layout = model.input_to_embed(table)
    expected, before = model.resume(resid, layout, 0), resid.clone()
    monkeypatch.setattr(kernels, "CPU_TILE", 300)
    assert_same(model.resume(resid, layout, 0), expected, 1e-5)
    assert resid.equal(before)


@pytest.mark.parametrize("point", ["hook_resid_pre", "hook_write", "hook_resid_post"])
def test_tiles_never_overwrite_what_a_sweep_has_recorded(model, table, point, monkeypatch):
    inputs, run = model.start(table)
    points = [name for name in run.points if name.endswith(point)]
    first, expected = run.recording(points)
    model.complete(inputs, first)
    monkeypatch.setattr(kernels, "CPU_TILE", 300)
    second, values = run.recording(points)
    model.complete(inputs, second)
    for one in points:
        assert_same(values[one], expected[one], 1e-5)


class Waits(TorchFunctionMode):
    """Counts the calls that would make the host wait for a GPU."""

    NAMES = {"cpu", "item", "numpy", "tolist", "nonzero", "unique", "__bool__", "__float__"}
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__ in self.NAMES
        return func(*args, **(kwargs or {}))


def test_a_longer_sweep_waits_for_the_device_no_more_often(model, pair):
    table = model.encode(pair[0])
    heads = {"by": ("layer", "head"), "reduce": "balanced"}
    for sweep in (
        lambda **o: causal_effects(model, table, ablations.Resample(table), "head", **o),
        lambda **o: patching.activation_patch(model, *pair, "sample_attn.hook_z", **heads, **o),
        lambda **o: patching.activation_patch(model, *pair, "mlp.hook_in", rows="test", **o),
        lambda **o: patching.path_patch(model, *pair, "sample_attn.hook_z", **heads, **o),
    ):
        counts = []
        for layers in ([1], None):
            with Waits() as waits:
                sweep(layers=layers)
            counts.append(waits.count)
        assert 0 < counts[0] == counts[1]
