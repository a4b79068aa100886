"""TabPFN v2 against the `tabpfn` package."""

from dataclasses import replace

import pytest
import torch
from helpers import assert_parity, assert_same, assert_sensitive, bundled, make_table, table_for
from hypothesis import given
from hypothesis import strategies as st
from standins import tabpfn
from strategies import raw_inputs

from hooked_tabular import HookedTabularTransformer, Inputs
from hooked_tabular.core.config import TASKS
from hooked_tabular.errors import InputError
from hooked_tabular.upstream.tabpfn import TabPFNReference


def load_both(path):
    model = HookedTabularTransformer.from_pretrained(path, device="cpu")
    return model, TabPFNReference(path, model.cfg)


@pytest.fixture(scope="module", params=TASKS)
def full_size(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("full") / "model.ckpt"
    return load_both(tabpfn.write(path, request.param, tabpfn.FULL))


@given(st.data())
def test_full_size_matches_on_awkward_inputs(full_size, data):
    model, reference = full_size
    inputs = data.draw(raw_inputs(model.cfg.task))
    assert_parity(model, reference, inputs)
    assert_sensitive(model, inputs)


def test_full_size_matches_when_tiled(full_size):
    model, reference = full_size
    inputs = model.encode(table_for(model.cfg.task, n_context=200, n_test=60, n_columns=11))
    assert_parity(model, reference, inputs)
    assert_sensitive(model, inputs)


def test_full_size_has_the_published_parameter_count(full_size):
    model, _ = full_size
    published = {"classification": 7_244_554, "regression": 11_081_864}
    assert sum(p.numel() for p in model.parameters()) == published[model.cfg.task]


@pytest.mark.parametrize("name", ["mini-classifier", "mini-regressor"])
def test_trained_weights_match_in_upstreams_module(name, tmp_path):
    model = bundled(name)
    reference = TabPFNReference(tabpfn.write_from(model, tmp_path / "mini.ckpt"), model.cfg)
    inputs = model.encode(table_for(model.cfg.task, n_context=150, n_test=40, n_columns=7))
    inputs.x[0, ::7, 2] = torch.nan
    assert_parity(model, reference, inputs)
    assert_sensitive(model, inputs)


def test_other_published_switches(tmp_path):
    sizes = tabpfn.TINY | {"features_per_group": 1, "seed": 7}
    path = tabpfn.write(tmp_path / "variant.ckpt", "classification", sizes)
    content = torch.load(path)
    state = content["state_dict"]
    state["encoder.6.layer.weight"] = state.pop("encoder.5.layer.weight")
    torch.save(content, path)
    model, reference = load_both(path)
    inputs = model.encode(make_table())
    assert_parity(model, reference, inputs)
    assert_sensitive(model, inputs)


def test_bar_distribution_mean(tiny_path):
    model, reference = load_both(tiny_path(task="regression"))
    logits = 8 * torch.eye(model.cfg.d_out)  # each bucket in turn, the half-normal tails too
    assert_same(model.unembed.readout(logits), reference.criterion.mean(logits), 1e-5)


def test_each_table_of_a_batch_gives_its_solo_output(model):
    solo = [model.encode(make_table(n_classes=n, seed=n)) for n in (2, 4)]
    solo[0].x[..., 0] = 1.0
    if model.cfg.family == "tabpfn-v2.5":  # the two would have different tokens
        with pytest.raises(InputError, match="differ in which are constant"):
            model(Inputs(torch.cat([i.x for i in solo]), torch.cat([i.y_context for i in solo])))
        solo[1].x[..., 0] = 2.0
    batch = Inputs(torch.cat([i.x for i in solo]), torch.cat([i.y_context for i in solo]))
    output = model(batch)
    assert_same(output[:1, :, :2], model(solo[0]))
    assert_same(output[1:], model(solo[1]))
    assert (model.predict_proba(batch)[0, :, 2:] == 0).all()


def test_column_codes_follow_the_seed_and_not_the_dtype(tiny, table):
    model, state = tiny(), torch.get_rng_state()
    output = model(table)
    assert torch.equal(torch.get_rng_state(), state)
    assert_same(tiny(dtype=torch.float64)(table), output)
    model.cfg.seed = 1
    assert not torch.allclose(model(table), output, atol=0.01)
    with pytest.raises(AttributeError, match="n_heads"):
        model.cfg.n_heads = 2
    assert replace(model.cfg, n_heads=2).n_heads == 2
