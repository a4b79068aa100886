from copy import deepcopy

import pytest
import torch
from helpers import CLEARLY, assert_same, bundled, disturb, gap, make_table, table_for
from standins import FAMILIES_AND_TASKS

from hooked_tabular import interventions, metrics
from hooked_tabular.errors import CheckpointError, InputError
from hooked_tabular.lens import TunedLens, logit_lens
from hooked_tabular.upstream.verify import reference_for


def upstreams_head(module, family, task):
    if family.startswith("limix"):
        decoder = module.cls_y_decoder if task == "classification" else module.reg_y_decoder
        return module.encoder_out_norm, decoder
    if family.startswith("tabdpt"):
        outputs = slice(module.n_out) if task == "classification" else slice(module.n_out, None)
        return module.head, lambda x: x[..., outputs]
    if family == "tabpfn-v1":
        return (module.decoder,)
    if family == "kumo":
        return module.icl_block.norm, module.icl_block.head
    if family == "mitra":
        return module.final_layer_norm, module.final_layer
    if family.startswith("tabpfn-v2"):
        return (module.output_projection,)
    return module.icl_predictor.ln, module.icl_predictor.decoder


def upstreams_lens(reference, family, inputs, stream, depth):
    task = reference.cfg.task
    if not family.startswith("tabpfn-v3"):
        x = stream[:, -inputs.n_test :, -1]
        for step in upstreams_head(reference.module, family, task):
            x = step(x)
        return x
    # This head may read context rows, so it is run as part of a module with fewer blocks.
    shallow = deepcopy(reference)
    shallow.module.icl_blocks = shallow.module.icl_blocks[:depth]
    return shallow.forward(inputs)


@pytest.mark.parametrize(("family", "task"), FAMILIES_AND_TASKS)
def test_the_lens_is_upstreams_head_on_upstreams_blocks(tiny, family, task):
    model = tiny(family, task)
    inputs, reference = model.encode(table_for(task)), reference_for(model)
    lens, (_, blocks) = logit_lens(model, inputs), reference.run(inputs)
    for layer in range(model.cfg.n_layers):
        expected = upstreams_lens(reference, family, inputs, blocks[f"blocks.{layer}"], layer + 1)
        assert_same(lens[layer + 1], expected[..., : lens.shape[-1]])
    assert_same(lens[0], model.unembed(*model.input_to_embed(inputs)))
    assert gap(lens[1], lens[-1]) > CLEARLY
    predict = model.predict_proba if task == "classification" else model.predict
    assert_same(model.decode(lens, inputs)[-1, 0], predict(inputs))


def test_lenses_follow_hooks(model, table):
    clean = logit_lens(model, table)
    with model.hooks([("blocks.1.hook_write", interventions.ablate())]):
        skipped = logit_lens(model, table)
        assert_same(TunedLens(model)(model, table), skipped)
    assert_same(skipped[:3], clean[[0, 1, 1]])
    with model.hooks([("blocks.1.mlp.hook_post", disturb), ("unembed.hook_in", disturb)]):
        assert_same(logit_lens(model, table)[-1], model(table))


@pytest.mark.parametrize("name", ["mini-classifier", "mini-regressor"])
def test_tuning_helps_early_depths_and_leaves_the_model_alone(name):
    model = bundled(name)
    before = model.weights_hash()
    lens = TunedLens.fit(model, n_tables=40, steps=120)
    inputs = model.encode(table_for(model.cfg.task, n_context=100, n_test=100))
    score = metrics.scorer(model, inputs, metrics.log_probability if "classifier" in name else None)
    tuned, native = (
        [score(output).mean() for output in f(model, inputs)] for f in (lens, logit_lens)
    )
    assert sum(tuned[1:4]) > sum(native[1:4])
    assert_same(lens(model, inputs)[-1], model(inputs))
    assert model.weights_hash() == before


def test_a_lens_is_saved_and_belongs_to_its_model(model, tiny, table, tmp_path):
    path = tmp_path / "lens.safetensors"
    lens = TunedLens.fit(model, n_tables=2, steps=3)
    lens.save(path)
    assert torch.equal(TunedLens.load(path, model)(model, table), lens(model, table))
    assert gap(lens(model, table), logit_lens(model, table)) > CLEARLY
    model.blocks[0].mlp.W_in.data[0, 0] += 0.1
    for use in (lambda: TunedLens.load(path, model), lambda: lens(model, table)):
        with pytest.raises(CheckpointError, match="fitted to another model"):
            use()


def test_errors(tiny, tmp_path):
    model = tiny()
    model.save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="not a tuned lens"):
        TunedLens.load(tmp_path / "model.safetensors", model)
    with pytest.raises(CheckpointError, match="Cannot read"):
        TunedLens.load(tmp_path / "config.json", model)
    with model.hooks([("blocks.0.hook_write", disturb)]), pytest.raises(InputError, match="hooks"):
        TunedLens.fit(model)
    assert logit_lens(model, make_table(n_classes=2)).shape == (4, 1, 5, 2)
