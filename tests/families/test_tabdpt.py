"""TabDPT's three versions. From 1.2 on, every layer reads the labels anew."""

from functools import cache, partial

import numpy as np
import pytest
import torch
from helpers import CLEARLY, assert_parity, assert_same, assert_sensitive, gap, table_for
from hypothesis import given
from slow import fixed, slow_for
from standins import tabdpt
from strategies import raw_inputs

from hooked_tabular import HookedTabularTransformer, Inputs, Table, corruptions, lens, patching
from hooked_tabular.core.config import TASKS
from hooked_tabular.errors import CheckpointError
from hooked_tabular.upstream.tabdpt import import_tabdpt
from hooked_tabular.upstream.verify import reference_for, verify

VERSIONS = ("1.1", "1.2", "1.3")
each_task = pytest.mark.parametrize("task", TASKS)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @cache
    def load(version, task):
        config = tabdpt.TINY_1_1 if version == "1.1" else tabdpt.TINY
        path = tabdpt.write(tmp_path_factory.mktemp("tabdpt"), task, version, config)
        return HookedTabularTransformer.from_pretrained(path, task, "cpu")

    return load


def relabelled(model):
    """A table, and the same one with its context's labels shuffled."""
    table = table_for(model.cfg.task, n_context=9, n_test=3)
    clean = model.encode(table)
    return clean, model.encode(corruptions.shuffle_labels(table), like=clean)


@each_task
@pytest.mark.parametrize("version", VERSIONS[:2])
def test_parity_of_the_earlier_versions(load, version, task):
    model = load(version, task)
    result, reference = verify(model), reference_for(model)
    assert result.passed
    assert result.against.startswith(f"tabdpt {version}.")
    assert_sensitive(model, model.encode(table_for(task)))

    @given(raw_inputs(task, ["inf"], spacings=[1]))
    def check(inputs):
        assert_parity(model, reference, inputs)

    check()


@each_task
@pytest.mark.filterwarnings("ignore:Using TabDPT on CPU")
@pytest.mark.parametrize("version", VERSIONS)
def test_predictions_are_those_of_the_estimators_plain_member(load, version, task):
    model, table = load(version, task), table_for(task, n_context=150, n_test=30, n_columns=7)
    x, y = np.concatenate([table.X_context, table.X_test]), table.y_context.to_numpy().copy()
    x[:, 1] = np.exp(3 * x[:, 1])
    x[:, 2] = np.arange(180) % 149 == 3  # so rare that clipping leaves a constant
    x[:, 3] *= 1e-4
    x[::9, 4] = np.nan
    x[-1, 0] = -1e4
    options = {"model_weight_path": str(model.checkpoint), "device": "cpu", "compile": False}
    if task == "classification":
        estimator = import_tabdpt(version, "tabdpt.classifier").TabDPTClassifier(**options)
        estimator.fit(x[:150], y.astype(int))
        theirs, ours = estimator.predict_proba(x[150:]), model.predict_proba
    else:
        y = y / 50
        y[7] = 3  # beyond where 1.1 clips its targets
        estimator = import_tabdpt(version, "tabdpt.regressor").TabDPTRegressor(**options)
        estimator.fit(x[:150], y)
        theirs, ours = estimator.predict(x[150:], n_ensembles=1), model.predict
    assert_same(ours(Table(x[:150], y, x[150:])), theirs)
    assert np.ptp(theirs, axis=0).max() > 0.01


def test_the_file_needs_a_task(load):
    with pytest.raises(CheckpointError, match="both heads"):
        HookedTabularTransformer.from_pretrained(load("1.3", TASKS[0]).checkpoint)


@each_task
def test_labels_reach_the_first_values_but_not_the_first_pattern(load, task):
    model = load("1.3", task)
    clean, corrupt = (model.run_with_cache(inputs)[1] for inputs in relabelled(model))
    for name in ("resid_pre", "pattern", "gate"):
        assert torch.equal(clean[name, 0], corrupt[name, 0])
    assert gap(clean["v", 0], corrupt["v", 0]) > CLEARLY


@each_task
@pytest.mark.parametrize("version", VERSIONS)
def test_each_table_of_a_batch_and_each_kept_context_has_its_own_labels(load, version, task):
    model = load(version, task)
    clean, corrupt = relabelled(model)
    y = corrupt.y_context * 3 + 1 if task == "regression" else corrupt.y_context
    batch = Inputs(torch.cat([clean.x, corrupt.x]), torch.cat([clean.y_context, y]))
    assert_parity(model, reference_for(model), batch)
    table = corruptions.shuffle_labels(table_for(task))
    assert_same(model.with_context(table).output(table.X_test), model(table))


@each_task
def test_a_stream_runs_on_with_the_labels_of_its_layout(load, task):
    model = load("1.3", task)
    slow, (clean, corrupt) = slow_for(model), relabelled(model)
    values = slow.run(clean)[1]
    expected = slow.run(corrupt, fixed({"blocks.0.hook_write": values["blocks.0.hook_write"]}))[0]
    stream, layout = (
        model.run_with_cache(clean)[1]["resid_pre", 1],
        model.layouts(corrupt)["blocks"],
    )
    resumed = model.resume(stream, layout, 1)
    assert_same(resumed[0], expected[:, : resumed.shape[-1]], 1e-5)
    assert min(gap(resumed, model(clean)), gap(resumed, model(corrupt))) > CLEARLY

    # Swapped layers take their label encoders along.
    module = slow.reference.module
    for layers in (module.transformer_encoder, module.cls_y_encoders, module.reg_y_encoders):
        layers[1], layers[2] = layers[2], layers[1]
    stream = model.run_blocks(model.input_to_embed(corrupt)[0], layout, [0, 2, 1])
    swapped = model.unembed(stream, layout)
    assert_same(swapped, slow.reference.run(corrupt)[0][..., : swapped.shape[-1]], 1e-5)


@each_task
def test_the_lens_and_a_replayed_cache_follow_corrupted_labels(load, task):
    model = load("1.3", task)
    slow, (clean, corrupt) = slow_for(model), relabelled(model)
    outputs, cache = lens.logit_lens(model, corrupt), model.run_with_cache(corrupt)[1]
    assert gap(outputs[1], lens.logit_lens(model, clean)[1]) > CLEARLY
    for depth, output in enumerate(outputs):
        silenced = {f"blocks.{i}.hook_write": torch.zeros_like for i in range(depth, 3)}
        assert_same(output[0], slow.run(corrupt, silenced)[0][:, : output.shape[-1]], 1e-5)
    expected = slow.run(corrupt)[1]["blocks.2.sample_attn.hook_z"]
    corrupt.y_context.copy_(clean.y_context)  # which the cache must not notice
    assert_same(cache["z", 2][0].flatten(-2), expected, 1e-5)


@each_task
@pytest.mark.parametrize(
    ("site", "by", "rows"),
    [
        ("hook_write", ("layer", "row"), None),
        ("sample_attn.hook_z", ("layer",), "test"),
        ("sample_attn.hook_label", ("layer", "row"), None),
    ],
)
def test_patching_after_the_labels_are_corrupted(load, task, site, by, rows):
    model = load("1.3", task)
    slow, (clean, corrupt) = slow_for(model), relabelled(model)
    result = patching.activation_patch(model, clean, corrupt, site, by, rows=rows)
    score = partial(slow.scores, corrupt, clean.y_test[0])
    values, before, expected = slow.run(clean)[1], score().mean(), np.empty(result.shape)
    for layer, *row in np.ndindex(result.shape):
        name = f"blocks.{layer}.{site}"
        mask = torch.zeros_like(values[name], dtype=torch.bool)
        first = model.cfg.n_thinking if site.endswith("label") else 0
        mask[first + row[0] if row else slice(-clean.n_test, None)] = True
        patched = score({name: partial(torch.where, mask, values[name])})
        expected[layer, *row] = patched.mean() - before
    if task == "regression":  # our score is in units of the context's variance
        expected /= corrupt.y_context.var(correction=0).item()
    assert_same(result, expected, 1e-5)
    assert abs(expected).max() > CLEARLY


@each_task
def test_only_patching_every_layers_labels_undoes_their_corruption(load, task):
    model = load("1.3", task)
    patch = partial(patching.activation_patch, model, *relabelled(model), recovery=True)
    assert_same(patch("sample_attn.hook_label", by="role").sel(role="context"), 1.0)
    recovered = patch("hook_resid_pre")
    assert_same(recovered[0], 0.0)
    assert abs(recovered[-1] - 1) > 0.01
