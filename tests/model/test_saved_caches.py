"""Caches in a file, and the products of the weights."""

import pandas as pd
import pytest
import torch
from einops import einsum
from helpers import assert_same, disturb, labels_every_layer, make_table

from hooked_tabular import ActivationCache, Ids, Table, interventions
from hooked_tabular.errors import HookError, InputError


def test_a_saved_cache_has_every_entry_and_gradient(tiny, table, tmp_path):
    model = tiny("tabpfn-v3")
    output, cache = model.run_with_cache(table, incl_bwd=True, fwd_hooks=[("mlp.hook_in", disturb)])
    output.square().sum().backward()
    cache.save(tmp_path / "run")
    loaded = ActivationCache.load(tmp_path / "run")
    assert list(loaded) == list(cache)
    for name in list(cache)[::5]:
        assert_same(loaded[name], cache[name], 1e-5)
    assert_same(
        loaded.accumulated_resid(incl_mid=True), cache.accumulated_resid(incl_mid=True), 1e-5
    )
    assert loaded.layout.context_classes.equal(cache.layout.context_classes)
    donors = [[("blocks.0.hook_resid_pre", interventions.ablate(c))] for c in (loaded, cache)]
    assert torch.equal(*(model.run_with_hooks(table, hooks) for hooks in donors))


DAYS = pd.date_range("2020", periods=25)


@pytest.mark.parametrize(
    "rows", ["test", slice(-3, None), Ids(DAYS[[22, 3]]), torch.arange(25) > 17]
)
def test_a_saved_selection_keeps_its_layout_and_no_weights(tiny, tmp_path, rows):
    plain, model, path = make_table(), tiny(), tmp_path / "part.safetensors"
    x = pd.concat([plain.X_context, plain.X_test]).set_axis(DAYS).rename(columns={"c1": 7})
    table = Table(x[:20], plain.y_context.map(str).to_numpy(), x[20:])
    _, cache = model.run_with_cache(table, rows=rows, tokens=[0, -1], remove_batch_dim=True)
    cache.save(path, "hook_resid_post")
    loaded = ActivationCache.load(path)
    assert path.stat().st_size < sum(weight.nbytes for weight in model.parameters()) / 3
    assert loaded["resid_post", -1].equal(cache["resid_post", 2])
    assert repr(loaded.layout) == repr(cache.layout)
    assert loaded.layout.row_ids.tolist() == cache.layout.row_ids.tolist()
    assert loaded.layout.tokens_of(7) == [0]
    with pytest.raises(HookError, match="left out"):
        loaded["resid_pre", 0]
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    with pytest.raises(InputError, match="part.safetensors is damaged"):
        ActivationCache.load(path)


@pytest.mark.parametrize("role", ["context", "test"])
def test_qk_and_ov_give_each_roles_scores_and_results(model, table, role):
    attention = model.blocks[1].sample_attn
    for bias in (attention.b_Q, attention.b_K, attention.b_V):
        if bias is not None:
            bias.data.zero_()
    _, cache = model.run_with_cache(table, tokens="label", remove_batch_dim=True)
    x, scores, pattern, result = (
        cache[n, 1, "sample_attn"] for n in ("in", "attn_scores", "pattern", "result")
    )
    rows = cache.layout.row_roles[role]
    queries, keys = x[rows, 0], x[: cache.layout.n_keys, 0]
    moved = einsum(
        pattern[0, :, rows], keys, model.OV["sample_attn"][role][1], "h q k, k a, h a b -> q h b"
    )
    if labels_every_layer(model):
        labels, through = cache["label", 1], (attention.W_L @ attention.W_O).detach()
        on_context = pattern[0, :, rows, cache.layout.context_rows]
        moved += einsum(on_context, labels, through, "h q k, k a, h a b -> q h b")
        moved *= cache["gate", 1][rows, 0, :, None]
    assert_same(moved, result[rows, 0])
    if attention.head_maps:
        with pytest.raises(InputError, match="no one matrix gives its scores"):
            model.QK["sample_attn"][role]
    else:
        product = einsum(
            queries, model.QK["sample_attn"][role][1], keys, "q a, h a b, k b -> h q k"
        )
        assert_same(product * model.cfg.d_head**-0.5, scores[0, :, rows])
