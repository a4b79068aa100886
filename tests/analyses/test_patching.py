"""What patching must satisfy, on every family."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import CLEARLY, assert_same, bundled, gap, labels_every_layer, make_table, table_for
from hypothesis import given, settings
from hypothesis import strategies as st

from hooked_tabular import Table, ablations, corruptions, metrics, patching
from hooked_tabular.effects import causal_effects
from hooked_tabular.errors import HookError, InputError
from hooked_tabular.system import progress

SWEEPS = [patching.activation_patch, patching.attribution_patch, patching.path_patch]
SEEDS = st.integers(1, 1000)


@pytest.fixture
def corrupt(table):
    return corruptions.shuffle_labels(corruptions.shuffle_column(table, "c0"))


@settings(max_examples=5)
@given(seed=SEEDS, site=st.sampled_from(["hook_write", "sample_attn.hook_v", "mlp.hook_post"]))
def test_patching_a_run_into_itself_gives_zero(model, seed, site):
    table = make_table(seed=seed)
    for sweep in SWEEPS:
        assert abs(sweep(model, table, table, site, by=("layer", "token"))).max() < 1e-5


@settings(max_examples=3)
@given(seed=SEEDS)
def test_patching_the_whole_stream_restores_the_clean_score(model, table, seed):
    corrupt = corruptions.add_noise(table, seed=seed)
    for direction in ("restore", "corrupt"):
        result = patching.activation_patch(
            model, table, corrupt, "hook_resid_post", direction=direction
        )
        assert_same(result, [result.source_score - result.base_score] * 3, 1e-5)
        assert result.source_score != result.base_score


def test_every_hook_can_be_patched_and_attributed(model, table, corrupt):
    clean = model.encode(table)
    corrupt = model.encode(corrupt, like=clean)
    _, cache = model.run_with_cache(clean)
    score = metrics.scorer(model, clean)
    names = [n for n in model.hook_dict if not n.split(".")[1].isdigit() or n.split(".")[1] == "0"]
    for name in names[::3]:
        patched = model.run_with_hooks(corrupt, [(name, lambda x, hook: cache[hook.name])])
        expected = (score(patched) - score(model(corrupt))).mean()
        assert_same(patching.activation_patch(model, clean, corrupt, name, by=()), expected, 1e-5)
        assert np.isfinite(patching.attribution_patch(model, clean, corrupt, name, by=()))


class FromTheDonor(ablations.Resample):
    def replacement(self, source, source_layout, layout, draw):
        return source


@pytest.mark.parametrize(
    ("unit", "site", "by"),
    [
        ("layer", "hook_write", "layer"),
        ("sublayer", "mlp.hook_out", "layer"),
        ("head", "sample_attn.hook_z", ("layer", "head")),
    ],
)
def test_a_path_to_the_output_is_the_direct_effect(model, table, corrupt, unit, site, by):
    donor = model.encode(corrupt, like=model.encode(table))
    effects = causal_effects(model, table, FromTheDonor(donor), unit, reduce="mean").sel(donor=0)
    effects = effects if unit == "layer" else effects.sel(sublayer=site.split(".")[0])
    options = {"by": by, "direction": "corrupt"}
    assert_same(patching.path_patch(model, table, corrupt, site, **options), -effects["de"], 1e-5)
    assert_same(
        patching.activation_patch(model, table, corrupt, site, **options), -effects["te"], 1e-5
    )
    assert gap(effects["de"], effects["te"]) > 1e-4


@pytest.mark.parametrize("receiver", ["k", "v", "k_test"])
def test_a_path_with_nothing_between_is_a_plain_patch_of_the_receiver(
    model, table, corrupt, receiver
):
    sender, name = "blocks.1.sample_attn.hook_in", f"blocks.1.sample_attn.hook_{receiver}"
    if labels_every_layer(model):  # labels reach its values by a path of their own
        corrupt = corrupt.copy()
        corrupt.y_context[:] = table.y_context.to_numpy()
    path = patching.path_patch(model, table, corrupt, sender, name, by=(), receiver_head=1)
    plain = patching.activation_patch(model, table, corrupt, name, by="head").sel(head=1)
    assert_same(path, plain, 1e-5)


def test_attribution_converges_to_patching(tiny, family, table):
    model, errors = tiny(family, dtype=torch.float64), []
    for std in (1e-2, 1e-3, 1e-4):
        arguments = (
            model,
            table,
            corruptions.add_noise(table, std=std),
            "sample_attn.hook_z",
            ("layer", "head"),
        )
        exact = patching.activation_patch(*arguments, metric=metrics.log_probability)
        estimate = patching.attribution_patch(*arguments, metric=metrics.log_probability)
        errors.append(gap(estimate, exact) / float(abs(exact).max()))
    assert errors[2] < errors[1] / 5 < errors[0] / 25
    assert errors[2] < 0.01
    assert all(weight.grad is None for weight in model.parameters())


def test_attribution_runs_the_model_as_often_for_any_number_of_sites(tiny, table, corrupt):
    model, calls = tiny(), []
    model.add_hook("blocks.1.hook_resid_pre", lambda x, hook: calls.append(1))
    result = patching.attribution_patch(
        model, table, corrupt, "mlp.hook_post", ("layer", "row", "token", "neuron")
    )
    assert (result.size, len(calls)) == (3 * 25 * 3 * 96, 2)
    by_layer = patching.attribution_patch(model, table, corrupt, "mlp.hook_post")
    assert_same(result.sum(["row", "token", "neuron"]), by_layer)


@pytest.mark.parametrize("sweep", [patching.attribution_patch, patching.path_patch])
def test_layers_patched_together_are_refused_where_they_would_be_miscounted(
    tiny, table, corrupt, sweep
):
    with pytest.raises(InputError, match="one layer at a time"):
        sweep(tiny(), table, corrupt, "hook_resid_post", by="token")


def test_regression_is_patched_too(regressor):
    table = table_for("regression")
    corrupt = corruptions.shuffle_labels(corruptions.shuffle_column(table, "c0"))
    for sweep in SWEEPS:
        assert abs(sweep(regressor, table, corrupt, "hook_write")).max() > 1e-4


@pytest.mark.parametrize("column", ["b", "e"])
def test_patching_by_token_finds_the_column_that_matters(column):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(260, 6)), columns=list("abcdef"))
    table = Table.from_frame(frame.assign(y=frame[column] > 0), n_context=200)
    corrupt = table
    for i, name in enumerate(table.columns):  # all of them, so that the corruption gives no hint
        corrupt = corruptions.shuffle_column(corrupt, name, rows="test", seed=i)
    model = bundled("mini-classifier")
    result = patching.activation_patch(
        model, table, corrupt, "embed.hook_features", "token", recovery=True
    )
    best = result.idxmax().item()
    assert column in best.split(" + ")
    assert result.sel(token=best) > 0.8
    assert abs(result.drop_sel(token=best)).max() < 0.1


def test_results_are_labelled_in_the_tables_terms(tiny, table, corrupt):
    sweep = partial(patching.activation_patch, tiny("tabpfn-v2"), table, corrupt, layers=[-1])
    by_token = sweep("hook_resid_pre", ("layer", "token"), tokens="features", reduce=None)
    assert by_token.dims == ("layer", "token", "row")
    assert (list(by_token["layer"]), list(by_token["token"])) == ([2], ["c0 + c1", "c2"])
    assert list(sweep("sample_attn.hook_v", "row")["row"]) == list(table.X_context.index)
    by_row = sweep("hook_resid_pre", "row", rows="test", reduce=None)
    assert list(by_row["row"]) == list(by_row["test_row"]) == list(table.X_test.index)
    assert_same(by_row, np.diag(np.diag(by_row)), 1e-5)  # a test row reaches only its own score
    assert abs(by_row).max() > CLEARLY


def test_long_sweeps_show_progress(tiny, table, corrupt, capsys, monkeypatch):
    monkeypatch.setattr(progress, "PROGRESS_DELAY", 0)
    patching.activation_patch(tiny(), table, corrupt, "hook_write")
    patching.path_patch(tiny(), table, corrupt, "hook_write")
    assert capsys.readouterr().err.count("3/3") >= 2


@pytest.mark.parametrize("sweep", SWEEPS)
def test_mismatched_tables_name_the_cause(tiny, table, corrupt, sweep):
    model = tiny()
    run = partial(sweep, model)
    constant = corruptions.replace_column(table, "c1", 0.0)
    unlabelled = Table(table.X_context, table.y_context, table.X_test)
    fewer_classes = Table(table.X_context, table.y_context.clip(upper=1), table.X_test)
    for clean, other, message in [
        (table, make_table(n_columns=4), "Unexpected: 'c3'"),
        (table, model.encode(constant), "columns 'c1'"),
        (constant, table, "columns 'c1' vary"),
        (table, make_table(n_context=19), "20 context and 5 test rows, and the corrupt one 19"),
        (table, fewer_classes, "classes"),
        (unlabelled, corrupt, "y_test"),
    ]:
        with pytest.raises(InputError, match=message):
            run(clean, other, "hook_write")
    with pytest.raises(InputError, match="too close for a recovery"):
        run(table, table, "hook_write", recovery=True)
    assert run(table, replace(model.encode(corrupt), y_test=None), "hook_write").shape == (3,)
    assert not model.hooked


def test_impossible_requests_name_the_cause(tiny, table, corrupt):
    arguments = tiny("tabicl-v2"), table, corrupt
    with pytest.raises(InputError, match="no path.*does not come after"):
        patching.path_patch(*arguments, "blocks.1.mlp.hook_out", "blocks.1.sample_attn.hook_q")
    with pytest.raises(InputError, match="within blocks"):
        patching.path_patch(*arguments, "row_blocks.hook_write")
    with pytest.raises(HookError, match="Nearest: 'sample_attn.hook_z'"):
        patching.activation_patch(*arguments, "sample_attn.hook_zz")
    with pytest.raises(InputError, match="no head axis"):
        patching.activation_patch(*arguments, "mlp.hook_post", by="head")
    with pytest.raises(InputError, match="selects nothing of"):
        patching.activation_patch(*arguments, "sample_attn.hook_k", rows="test")
    earlier = patching.path_patch(*arguments, "mlp.hook_out", "blocks.2.sample_attn.hook_q")
    assert list(earlier["layer"]) == [0, 1]
