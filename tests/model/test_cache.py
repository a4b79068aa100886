"""The cache: whole, small, and true to the run that made it."""

from dataclasses import replace

import pytest
import torch
from helpers import CLEARLY, assert_same, disturb, gap, labels_every_layer, make_table, noise_like

from hooked_tabular import Inputs, Positions
from hooked_tabular.errors import HookError, InputError, StaleCacheError, TooLargeError
from hooked_tabular.system import memory

EDITED = ["blocks.0.sample_attn.hook_pattern", "blocks.1.mlp.hook_in", "blocks.1.hook_write"]


def everything(name):
    return True


def test_replayed_entries_equal_stored_ones(model, table):
    with model.hooks([(EDITED, disturb), ("unembed.hook_in", disturb)]):
        output, small = model.run_with_cache(table)
        _, stored = model.run_with_cache(table, names_filter=everything)
        assert_same(output, model(table))
    assert list(small) == list(stored) == list(model.hook_dict)
    for name in stored:
        assert_same(small[name], stored[name])
    assert small.nbytes < stored.nbytes / 5


def test_replayed_gradients_equal_stored_ones(model, table):
    def squash(x, hook):
        return x.tanh()

    caches = []
    for names_filter in (None, everything):
        hooks = [(EDITED, squash), ("blocks.2.mlp.hook_post", lambda x, hook: noise_like(x))]
        with model.hooks(hooks, bwd_hooks=[("blocks.1.mlp.hook_pre", lambda g, hook: 3 * g)]):
            output, cache = model.run_with_cache(table, names_filter, incl_bwd=True)
        with pytest.raises(HookError, match="backward"):
            cache["blocks.0.hook_write_grad"]
        (output * noise_like(output)).sum().backward()
        caches.append(cache)
    small, stored = caches
    for name in model.hook_dict:
        assert_same(small[name + "_grad"], stored[name + "_grad"])
    assert stored["blocks.0.sample_attn.hook_q_grad"].any()
    assert not stored["blocks.2.mlp.hook_pre_grad"].any()


def test_only_edits_are_stored(model, table):
    plain = model.run_with_cache(table)[1].nbytes
    # Where the embedding is `hook_features` alone, that and the first stream are one entry.
    shared = model.input_to_embed(table)[0].nbytes if labels_every_layer(model) else 0
    with model.hooks([(everything, lambda x, hook: None)]):  # which unshare equal entries
        assert model.run_with_cache(table)[1].nbytes - shared <= plain * 1.3
    with model.hooks([("blocks.0.mlp.hook_post", disturb)]):
        _, cache = model.run_with_cache(table)
    assert cache.nbytes == plain + cache["blocks.0.mlp.hook_post"].nbytes


def test_a_replay_runs_no_user_hook(model, table):
    calls = []
    model.add_hook(
        "blocks.0.mlp.hook_pre", lambda x, hook: calls.append(1) or x + torch.randn_like(x)
    )
    _, cache = model.run_with_cache(table)
    model.add_hook("blocks.0.mlp.hook_in", disturb)
    assert_same(cache["blocks.0.hook_resid_post"], cache["blocks.1.hook_resid_pre"])
    assert len(calls) == 1


def test_a_cache_can_be_indexed_inside_a_hook(model):
    first = model.encode(make_table(seed=1))
    clean, cache = model.run_with_cache(first)
    other = replace(first, x=model.encode(make_table(seed=2)).x)

    def patch(x, hook):
        layout = hook.layout
        value = cache[hook.name]
        assert hook.layout is layout
        return value

    assert_same(model.run_with_hooks(other, [("blocks.1.mlp.hook_resid", patch)]), clean)
    assert gap(model(other), clean) > CLEARLY


@pytest.mark.parametrize("names_filter", [None, everything])
def test_entries_are_independent(model, table, names_filter):
    kept = []
    with model.hooks([("blocks.0.hook_resid_post", lambda x, hook: kept.append(x))]):
        output, cache = model.run_with_cache(table, names_filter)
    before = {name: cache[name].clone() for name in cache if name != "blocks.1.hook_resid_pre"}
    for tensor in (cache["blocks.1.hook_resid_pre"], kept[0], output):
        tensor.zero_()
    assert all(torch.equal(cache[name], value) for name, value in before.items())


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w.data.mul_(-1),
        lambda w: w.data.copy_(w.data.flip(0)),
        lambda w: w.data[0, 0, 0].add_(1e-3),
    ],
    ids=["signs", "swapped heads", "one number"],
)
def test_changed_weights_are_an_error(model, table, change):
    _, cache = model.run_with_cache(table)
    change(model.blocks[1].sample_attn.W_V)
    with pytest.raises(StaleCacheError, match="weights have changed"):
        cache["z", 1, "sample_attn"]


def test_a_filter_stores_exactly_its_entries(model, table):
    _, cache = model.run_with_cache(table, names_filter=[("z", -1, "sample_attn")])
    assert list(cache) == ["blocks.2.sample_attn.hook_z"]
    assert cache.nbytes == cache["z", 2, "sample_attn"].nbytes
    assert ("z", 2, "sample_attn") in cache
    assert "blocks.0.hook_write" not in cache
    with pytest.raises(KeyError, match="left out by names_filter"):
        cache["blocks.0.hook_write"]


@pytest.mark.parametrize("names_filter", [None, lambda name: name.startswith("blocks.")])
def test_selecting_keeps_the_axis(model, table, names_filter):
    _, whole = model.run_with_cache(table)
    rows = whole.layout.test_rows
    _, part = model.run_with_cache(table, names_filter, rows="test", tokens="label")
    assert_same(part["resid_post", 1], whole["resid_post", 1][:, rows, -1:])
    pattern = "pattern", 1, "sample_attn"
    assert_same(part[pattern], whole[pattern][:, -1:, :, rows])
    assert_same(part["k", 1, "sample_attn"], whole["k", 1, "sample_attn"][:, :, -1:])
    _, part = model.run_with_cache(
        table, names_filter, rows=Positions([3, -1]), tokens=0, remove_batch_dim=True
    )
    assert_same(part["resid_post", 1], whole["resid_post", 1][0, [3, -1], :1])


@pytest.mark.parametrize("choice", [{"rows": "train"}, {"rows": [99]}, {"tokens": []}])
def test_bad_selections_are_refused(model, table, choice):
    with pytest.raises(InputError, match=next(iter(choice))):
        model.run_with_cache(table, **choice)


def test_storage_options_touch_only_the_cache(model, table):
    output, cache = model.run_with_cache(table, device="cpu", dtype=torch.float16)
    value = cache["resid_post", 0]
    assert (value.dtype, model.dtype) == (torch.float16, torch.float32)
    patched = model.run_with_hooks(table, [("blocks.0.hook_resid_post", lambda x, hook: value)])
    assert_same(patched, output, 0.02)


def test_what_cannot_fit_is_refused_up_front(tiny, monkeypatch):
    model, ran = tiny(), []
    inputs = Inputs(torch.randn(1, 3000, 4), torch.arange(2000)[None] % 2)
    _, cache = model.run_with_cache(inputs)
    monkeypatch.setattr(memory, "available_bytes", lambda device: 10**8)
    model.add_hook("embed.hook_features", lambda x, hook: ran.append(1))
    pattern = "blocks.0.sample_attn.hook_pattern"
    with pytest.raises(TooLargeError, match=r'0\.22 GB.*rows="test"'):
        model.run_with_cache(inputs, names_filter=pattern)
    with pytest.raises(TooLargeError, match="hook_pattern.*GB.*fewer rows"):
        cache[pattern]
    with pytest.raises(TooLargeError, match="hook_pattern"):
        model.run_with_hooks(inputs, [(pattern, disturb)])
    assert not ran


@pytest.mark.parametrize(
    ("line", "job", "limit", "used"),
    [
        ("0::", "job", "memory.max", "anon"),
        ("4:memory:", "memory/job", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_the_limit_of_a_container_or_job_counts(monkeypatch, tmp_path, line, job, limit, used):
    (tmp_path / "own").write_text(f"1:cpu:/\n{line}/job/step\n")
    for group, size in ((tmp_path / job, 1000), (tmp_path / job / "step", "max")):
        group.mkdir(parents=True)
        (group / limit).write_text(f"{size}\n")
        (group / "memory.stat").write_text(f"file 500\n{used} 300\n")
    monkeypatch.setattr(memory, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "ALL_GROUPS", tmp_path)
    assert memory.available_bytes(torch.device("cpu")) == 700
