"""Parts sum to the stream, and attributions to the score."""

import pytest
from helpers import CLEARLY, assert_same, disturb, make_table, table_for
from hypothesis import given, settings
from hypothesis import strategies as st

from hooked_tabular import metrics
from hooked_tabular.attribution import direct_attribution
from hooked_tabular.errors import InputError


@settings(max_examples=6)
@given(data=st.data(), by_head=st.booleans())
def test_parts_sum_to_the_stream_whatever_was_edited(model, data, by_head):
    names = [name for name in model.hook_dict if name.startswith(("blocks.", "unembed."))]
    edited = data.draw(st.lists(st.sampled_from(names), max_size=12))
    with model.hooks([(name, disturb) for name in edited]):
        _, cache = model.run_with_cache(make_table(seed=len(edited)))
    for layer in (0, 2):
        assert_same(cache.decompose_resid(layer, by_head=by_head).sum(0), cache["resid_pre", layer])
    assert_same(
        cache.decompose_resid(apply_ln=True, by_head=by_head).sum(0), cache["unembed.hook_in"]
    )
    assert_same(cache.stack_head_results(incl_remainder=True).sum(0), cache["resid_post", -1])


def test_every_stage_decomposes(model, table):
    _, cache = model.run_with_cache(table, rows="test", remove_batch_dim=True)
    for stage in model.stages:
        parts = cache.decompose_resid(stage=stage, by_head=True)
        assert_same(parts.sum(0), cache["resid_post", -1, stage])


def test_a_part_is_what_its_sublayer_adds_with_all_else_fixed(model, table):
    """Zero one head while every other output and every norm's divisor keeps its value."""
    _, cache = model.run_with_cache(table)
    parts, labels = cache.stack_head_results(apply_ln=True, return_labels=True)
    assert (
        len(labels)
        == sum(name.startswith("blocks") and name.endswith("hook_z") for name in cache)
        * model.cfg.n_heads
    )

    def held(name):
        live = name == "blocks.1.sample_attn.hook_out"
        return name.endswith(("hook_out", "hook_scale")) and not live

    def zero_head(z, hook):
        z[..., 1, :] = 0

    with model.hooks(
        [(held, lambda x, hook: cache[hook.name]), ("blocks.1.sample_attn.hook_z", zero_head)]
    ):
        _, without = model.run_with_cache(table, "unembed.hook_in")
    part = parts[labels.index("blocks.1.sample_attn.head1")]
    assert_same(part, cache["unembed.hook_in"] - without["unembed.hook_in"])
    assert abs(part).max() > CLEARLY


def test_accumulated_resid(tiny, table):
    _, cache = tiny("tabpfn-v2").run_with_cache(table)
    streams, labels = cache.accumulated_resid(incl_mid=True, return_labels=True)
    assert labels[:2] + labels[-1:] == [
        "blocks.0.hook_resid_pre",
        "blocks.0.feature_attn.hook_resid",
        "blocks.2.hook_resid_post",
    ]
    for stream, name in zip(streams, labels, strict=True):
        assert_same(stream, cache[name])
    assert [len(cache.accumulated_resid(layer)) for layer in (0, 1, None)] == [1, 2, 4]


@pytest.mark.parametrize("unit", ["sublayer", "head"])
def test_attributions_sum_to_the_score(model, table, unit):
    inputs = model.encode(table)
    result = direct_attribution(model, inputs, unit)
    assert_same(result.sum("component"), metrics.scorer(model, inputs)(model(inputs))[0])
    assert abs(result.drop_sel(component="<head>")).max() > CLEARLY


def test_a_linear_head_leaves_over_only_its_bias(tiny, table):
    model = tiny("mitra")
    result = direct_attribution(model, table, metric=metrics.true_logit)
    assert_same(
        result.sel(component="<head>"),
        model.unembed.decoder.bias.detach()[model.encode(table).y_test[0]],
    )


def test_regression_is_attributed_too(regressor):
    inputs = regressor.encode(table_for("regression"))
    scores = metrics.scorer(regressor, inputs)(regressor(inputs))[0]
    assert_same(direct_attribution(regressor, inputs).sum("component"), scores, 1e-3)


def test_errors(tiny, table):
    with pytest.raises(InputError, match="without names_filter"):
        tiny().run_with_cache(table, "blocks.0.hook_write")[1].decompose_resid()
    with pytest.raises(InputError, match="last stream only"):
        tiny().run_with_cache(table)[1].decompose_resid(1, apply_ln=True)
