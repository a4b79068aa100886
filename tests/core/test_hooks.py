"""The promises that hook points make, for every family and every hook name."""

from collections import Counter
from functools import partial

import pytest
import torch
from einops import einsum
from helpers import CLEARLY, assert_same, disturb, gap, labels_every_layer, make_table, noise_like

from hooked_tabular.components import kernels
from hooked_tabular.errors import HookError, InputError


def everything(name):
    return True


def unreachable(model):
    """The hooks that cannot reach the output."""
    if getattr(model.cfg, "test_reads", None) == "own weights":
        # Only context rows read these, and nothing reads the last block's context rows.
        return {"blocks.2.sample_attn.hook_k", "blocks.2.sample_attn.hook_v"}
    return set()


def normalised_away(model):
    """Divisors that scale only queries, which are then normalised again."""
    if not getattr(model.cfg, "is_v3_5", False):
        return set()
    return {n for n in model.hook_dict if n.startswith("column") and "attn.pre_norm" in n}


def test_read_only_hooks_leave_the_output_alone(model, table):
    assert_same(model.run_with_hooks(table, [(everything, lambda x, hook: None)]), model(table))


def test_shortcuts_leave_the_output_alone(model, table, monkeypatch):
    resid, layout = model.input_to_embed(table)
    plain = model.unembed(model.run_blocks(resid, layout, range(model.cfg.n_layers)), layout)
    monkeypatch.setattr(kernels, "CPU_TILE", 300)
    assert_same(model(table), plain, 1e-5)


def test_a_hook_sees_the_whole_activation_once(model, table, monkeypatch):
    inputs = model.encode(table)
    _, stored = model.run_with_cache(inputs, names_filter=everything)
    monkeypatch.setattr(kernels, "CPU_TILE", 500)
    for name, point in model.hook_dict.items():
        seen = []
        model.run_with_hooks(inputs, [(name, lambda x, hook, seen=seen: seen.append(x))])
        assert [x.shape for x in seen] == [point.shape(stored.layout_of(name))], name
        assert_same(seen[0], stored[name])


def test_every_hook_is_writable(model, table):
    inputs = model.encode(table)
    clean, dead = model(inputs), set()
    for name in model.hook_dict:
        in_place = model.run_with_hooks(inputs, [(name, disturb)])
        returned = model.run_with_hooks(
            inputs, [(name, lambda x, hook: x + 0.5 * noise_like(x).abs())]
        )
        assert_same(in_place, returned, 1e-6)
        if gap(in_place, clean) < 1e-5:
            dead.add(name)
    assert dead == unreachable(model) | normalised_away(model)


def test_an_edit_changes_nothing_earlier(model, table):
    inputs = model.encode(table)
    x, order = inputs.x.clone(), []
    model.run_with_hooks(inputs, [(everything, lambda x, hook: order.append(hook.name))])
    _, clean = model.run_with_cache(inputs, names_filter=everything)
    weights = model.weights_hash()
    for i, name in enumerate(order):
        with model.hooks([(name, disturb)]):
            _, edited = model.run_with_cache(inputs, names_filter=everything)
        assert all(torch.equal(edited[earlier], clean[earlier]) for earlier in order[:i]), name
        assert gap(edited[name], clean[name]) > CLEARLY
    assert torch.equal(inputs.x, x)
    assert model.weights_hash() == weights


def test_hook_in_is_read_by_its_sublayer_alone(model, table):
    out = model.run_with_cache(table)[1]["blocks.0.mlp.hook_out"]
    hooks = [("blocks.0.mlp.hook_in", disturb), ("blocks.0.mlp.hook_out", lambda x, hook: out)]
    assert_same(model.run_with_hooks(table, hooks), model(table))


def test_zeroing_a_write_skips_the_block(model, table):
    resid, layout = model.input_to_embed(table)
    skipped = model.unembed(model.run_blocks(resid, layout, [0, 2]), layout)
    zeroed = model.run_with_hooks(table, [("blocks.1.hook_write", lambda x, hook: x.zero_())])
    assert_same(zeroed, skipped)
    assert gap(zeroed, model(table)) > CLEARLY


def test_a_repeated_block_fires_its_hooks_each_time(model, table):
    calls = Counter()
    with model.hooks(
        [
            (
                lambda name: name.endswith("hook_write"),
                lambda x, hook: calls.update([(hook.stage, hook.layer())]),
            )
        ]
    ):
        resid, layout = model.input_to_embed(table)
        calls.clear()
        model.run_blocks(resid, layout, [1, 0, 1])
    assert calls == {("blocks", 1): 2, ("blocks", 0): 1}


def test_attention_activations_compose(model, table):
    _, cache = model.run_with_cache(table)
    layout = cache.layout
    q, k, v, k_test, v_test, scores, pattern, z = (
        cache[name, 1, "sample_attn"]
        for name in ("q", "k", "v", "k_test", "v_test", "attn_scores", "pattern", "z")
    )
    assert pattern.shape[-2:] == (layout.n_rows, layout.n_keys)  # no weight on test rows
    assert_same(pattern, scores.softmax(dim=-1))
    for rows, keys, values in ((slice(layout.n_keys), k, v), (layout.test_rows, k_test, v_test)):
        product = einsum(q[:, rows], keys, "b r t h d, b k t h d -> b t h r k")
        assert_same(scores[..., rows, :], product)
        mixed = einsum(pattern[..., rows, :], values, "b t h r k, b k t h d -> b r t h d")
        if labels_every_layer(model):
            mixed = mixed * cache["gate", 1][:, rows, ..., None]
        assert_same(z[:, rows], mixed)


def test_test_rows_read_the_edited_first_head(tiny, table):
    model = tiny("tabpfn-v2")
    with model.hooks([("blocks.0.sample_attn.hook_k", disturb)]):
        _, cache = model.run_with_cache(table)
    k = cache["k", 0, "sample_attn"]
    assert torch.equal(cache["k_test", 0], k[..., :1, :].expand_as(k))
    assert_same(cache["result", 0, "sample_attn"].sum(dim=-2), cache["out", 0, "sample_attn"])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("blocks.0.hook_resid_pots", "hook_resid_pots.*Nearest: 'blocks.0.hook_resid_post'"),
        ("blocks.99.hook_write", "blocks.99.*Nearest"),
        (("write", 99), "99"),
        (("out", 0), "ambiguous"),
        (lambda name: False, "matches no hook"),
        ([], "matches no hook"),
    ],
)
def test_bad_names_are_errors(model, table, name, message):
    with pytest.raises(HookError, match=message):
        model.run_with_hooks(table, [("blocks.0.hook_write", disturb), (name, disturb)])
    with pytest.raises(HookError, match=message):
        model.run_with_cache(table, names_filter=name)
    assert not model.hooked


def test_bad_results_are_errors(model, table):
    inputs = model.encode(table)
    for name in model.hook_dict:
        with pytest.raises(HookError, match=name):
            model.run_with_hooks(inputs, [(name, lambda x, hook: x[None])])
    with pytest.raises(HookError, match="ndarray"):
        model.run_with_hooks(inputs, [("blocks.0.hook_write", lambda x, hook: x.numpy())])
    with pytest.raises(HookError, match="pairs"):
        model.run_with_hooks(inputs, ("blocks.0.hook_write", disturb))


def test_streams_must_be_whole(model, table):
    resid, layout = model.input_to_embed(table)
    with pytest.raises(HookError, match="was given"):
        model.unembed(resid[:, layout.context_rows], layout)
    with pytest.raises(HookError, match="was given"):
        model.run_blocks(resid[:, layout.test_rows], layout, [0])
    with pytest.raises(InputError, match="no layer 9"):
        model.run_blocks(resid, layout, [9])


def test_hooks_do_not_outlive_an_exception(model, table):
    clean = model(table)
    with pytest.raises(ZeroDivisionError):
        model.run_with_hooks(
            table,
            [("blocks.0.hook_write", disturb), ("blocks.1.hook_write", lambda x, hook: 1 / 0)],
            bwd_hooks=[("blocks.0.hook_write", disturb)],
        )
    assert not model.hooked
    assert torch.equal(model(table), clean)


def test_a_scope_removes_only_its_own_hooks(model, table):
    name, clean = "blocks.0.hook_write", model(table)
    model.add_hook(name, disturb, is_permanent=True)
    once = model(table)
    with model.hooks([(name, disturb)]):
        twice = model(table)
        model.run_with_cache(table)
        model.run_with_hooks(table, [(name, disturb)])
        assert torch.equal(model(table), twice)
    model.add_hook(name, disturb)
    model.reset_hooks()
    assert torch.equal(model(table), once)
    assert gap(once, twice) > CLEARLY
    model.reset_hooks(including_permanent=True)
    assert torch.equal(model(table), clean)


def test_a_hook_takes_its_point_under_any_signature(tiny, table):
    def scale(x, factor, hook):
        hook.ctx["factor"] = factor
        return x * factor

    model, name = tiny(), "blocks.0.hook_write"
    bound = model.run_with_hooks(table, [(name, partial(scale, factor=0.0))])
    assert torch.equal(bound, model.run_with_hooks(table, [(name, lambda a, h: a * 0)]))
    assert model.hook_dict[name].ctx == {"factor": 0.0}


def test_autograd_is_off_unless_asked_for(model, table):
    resid, layout = model.input_to_embed(table)
    results = [model(table), resid, model.run_blocks(resid, layout, [0])]
    results += [model.unembed(resid, layout), model.run_with_cache(table)[0]]
    assert not any(result.requires_grad for result in results)
    assert torch.is_grad_enabled()
    with torch.no_grad():
        assert model(table, grad=True).requires_grad
    with torch.inference_mode(), pytest.raises(InputError, match="inference_mode"):
        model.run_with_cache(table, incl_bwd=True)


def test_gradients_reach_every_live_hook(model, table):
    model.requires_grad_(False)
    sizes = {}
    measure = [(everything, lambda g, hook: sizes.update({hook.name: float(g.abs().max())}))]
    output = model.run_with_hooks(table, bwd_hooks=measure)
    (output * noise_like(output)).sum().backward()
    reached = {name for name, size in sizes.items() if size > 0}
    assert reached == model.hook_dict.keys() - unreachable(model)


def test_gradients_match_finite_differences(tiny, family, table):
    model, name = tiny(family, dtype=torch.float64), "blocks.0.hook_resid_post"

    def margin(output):
        return (output[..., 0] - output[..., 1]).sum()

    output, cache = model.run_with_cache(table, incl_bwd=True)
    margin(output).backward()
    direction = noise_like(cache[name])
    up, down = (
        margin(model.run_with_hooks(table, [(name, lambda x, hook, e=e: x + e * direction)]))
        for e in (1e-5, -1e-5)
    )
    slope = (cache[name + "_grad"] * direction).sum()
    assert abs(slope) > CLEARLY
    assert_same(slope, (up - down) / 2e-5, 1e-6)


def test_a_backward_hook_edits_the_gradient(model, table):
    with model.hooks(bwd_hooks=[("blocks.1.hook_resid_pre", lambda g, hook: g.zero_())]):
        output, cache = model.run_with_cache(table, incl_bwd=True)
    output.sum().backward()
    assert not cache["resid_pre_grad", 0].any()
    assert cache["resid_post_grad", 1].any()


def test_weights_stack_over_layers(tiny):
    model = tiny("tabpfn-v2")
    assert model.W_Q["sample_attn"].shape == (3, 3, 24, 8)
    assert torch.equal(model.W_O["feature_attn"][2], model.blocks[2].feature_attn.W_O)
    assert list(model.W_out) == ["mlp"]


def test_no_tensor_is_made_on_another_device(regressor):
    """On the meta device, a stray CPU tensor fails as it would on a GPU."""
    inputs = regressor.encode(make_table(n_classes=0))
    model = regressor.to("meta")
    output = model.run_with_hooks(inputs, [(everything, lambda x, hook: None)])
    assert output.is_meta
    assert model(inputs).is_meta
