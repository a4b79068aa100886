"""The module tree is read afresh for each run, and shortcuts follow what its parts declare."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from helpers import CLEARLY, assert_same, disturb, gap, table_for
from plain import Plain

from hooked_tabular import (
    HookedTabularTransformer,
    HookPoint,
    corruptions,
    effects,
    patching,
    probes,
)
from hooked_tabular.components import kernels
from hooked_tabular.components.head_maps import HeadMap, LengthScale, Rotary
from hooked_tabular.components.mlp import MLP
from hooked_tabular.components.sublayer import Style
from hooked_tabular.errors import HookError, InputError, StaleCacheError


def test_a_replaced_sublayer_runs_under_its_new_name(model, table):
    before, cache = model.run_with_cache(table)
    donor = model.blocks[0].mlp
    model.blocks[1].mlp = deepcopy(donor)
    _, now = model.run_with_cache(table, "mlp.hook_out")
    assert list(now) == [f"blocks.{i}.mlp.hook_out" for i in range(3)]
    assert gap(model(table), before) > CLEARLY
    assert gap(model.run_with_hooks(table, [("blocks.1.mlp.hook_post", disturb)]), model(table)) > 0
    with pytest.raises(StaleCacheError):
        cache["blocks.1.mlp.hook_post"]


def test_a_removed_block_is_gone_from_every_analysis(tiny, table):
    model = tiny()
    expected = model.run_with_hooks(table, [("blocks.1.hook_write", lambda x, hook: 0 * x)])
    del model.blocks[1]
    assert_same(model(table), expected, 1e-5)
    assert effects.causal_effects(model, table).sizes["layer"] == 2
    assert len(probes.untrained(model).blocks) == 2


def test_parts_that_could_not_run_are_refused(tiny, table):
    model = tiny()
    model.blocks[1].mlp = torch.nn.Identity()
    with pytest.raises(InputError, match="blocks.1.mlp is a Identity"):
        model(table)
    model.blocks[1] = model.blocks[0]
    with pytest.raises(HookError, match="both 'blocks.0.hook_resid_pre' and 'blocks.1"):
        model(table)


class Centring(MLP):
    """Mixes rows, tokens and the batch, and inherits from a sublayer that mixes none."""

    def branch(self, x, run, keep):
        return super().branch(self.hook_centred(x - x.mean(dim=(0, 1, 2)), run), run, keep)


class Reversing(HeadMap):
    def forward(self, q, k):
        return q.flip(1, 2), k


def centring(block):
    block.mlp = Centring(Style(24), 16)
    block.mlp.hook_centred = HookPoint("batch row token d_model", d_model=24)


def with_map(sublayer, make):
    return lambda block: block.sublayers[sublayer].head_maps.update({"added": make()})


CHANGES = {
    "undeclared sublayer": centring,
    "rope within rows": with_map("feature_attn", lambda: Rotary(8, interleaved=True)),
    "rope across rows": with_map("sample_attn", lambda: Rotary(8, interleaved=False)),
    "length within rows": with_map("feature_attn", lambda: LengthScale(3, 8)),
    "undeclared map": with_map("sample_attn", Reversing),
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_shortcut_goes_past_what_is_declared(tiny, table, monkeypatch, change):
    model = tiny()
    torch.manual_seed(0)
    for block in model.blocks[1:]:
        CHANGES[change](block)
    clean = model.encode(table)
    corrupt = model.encode(corruptions.shuffle_labels(table), like=clean)
    source, plain = Plain(model, clean), Plain(model, corrupt)
    result = patching.activation_patch(
        model,
        clean,
        corrupt,
        "blocks.0.sample_attn.hook_z",
        "head",
        lambda x, y: x[..., 0],
        rows="test",
    )
    for head in range(3):
        mask = (torch.arange(25) >= 20)[:, None, None, None] & (torch.arange(3) == head)[:, None]
        name = "blocks.0.sample_attn.hook_z"
        patched = plain.along({name: (source.base[name], mask)})
        assert_same(result[head], (patched - plain.output)[..., 0].mean(), 1e-5)
    monkeypatch.setattr(kernels, "CPU_TILE", 300)
    assert_same(model(clean), source.output, 1e-5)


def test_a_point_added_later_has_a_name_and_must_be_called(tiny, table):
    model, name = tiny(), "blocks.2.mlp.hook_centred"
    model(table)
    centring(model.blocks[2])
    assert_same(model.run_with_cache(table)[1][name].mean(dim=(0, 1, 2)), torch.zeros(24), 1e-5)
    model.blocks[0].mlp.hook_idle = HookPoint("batch row")
    for job in (
        lambda: model.run_with_hooks(table, [("blocks.0.mlp.hook_idle", disturb)]),
        lambda: model.run_with_cache(table)[1]["blocks.0.mlp.hook_idle"],
        lambda: model.run_with_cache(table, "mlp.hook_idle")[1]["blocks.0.mlp.hook_idle"],
        lambda: patching.activation_patch(model, table, table, "mlp.hook_idle"),
    ):
        with pytest.raises(HookError, match="never reached 'blocks.0.mlp.hook_idle'"):
            job()


@pytest.fixture(params=["classification", "regression"])
def cfg(tiny, family, request):
    return replace(tiny(family).cfg, task=request.param)


def test_a_config_gives_seeded_weights_and_leaves_torchs_generator_alone(cfg):
    state, table = torch.get_rng_state(), table_for(cfg.task)
    if cfg.family in ("limix", "mitra", "tabfm") and cfg.task == "regression":
        cfg = replace(cfg, d_out=1)
    first, again, other = (HookedTabularTransformer(replace(cfg, seed=s)) for s in (1, 1, 2))
    assert torch.get_rng_state().equal(state)
    assert first.weights_hash() == again.weights_hash() != other.weights_hash()
    weights = (x for name, x in first.state_dict().items() if not name.endswith(("fewest", "most")))
    assert all(x.abs().max() < 10 for x in weights)  # those two are numbers of rows
    assert first.predict(table).shape == (5,)


def test_the_configs_head_width_is_used(model, table):
    narrow = HookedTabularTransformer(replace(model.cfg, d_head=2))
    assert narrow.run_with_cache(table)[1]["z", 1, "sample_attn"].shape[-1] == 2


def test_nan_is_never_a_prediction(tiny, table):
    for task in ("classification", "regression"):
        model = tiny(task=task)
        model.add_hook("blocks.1.hook_write", lambda x, hook: x * torch.nan)
        with pytest.raises(InputError, match="NaN or infinity"):
            model.predict(table_for(task))
