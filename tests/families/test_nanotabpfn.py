"""TFM-Playground's checkpoints."""

import numpy as np
import pytest
import torch
from helpers import assert_same, assert_sensitive, make_table
from standins.nanotabpfn import Nano, write
from tabpfn.architectures.shared.bar_distribution import FullSupportBarDistribution

from hooked_tabular import HookedTabularTransformer, Inputs, Table
from hooked_tabular.errors import CheckpointError, InputError

load = HookedTabularTransformer.from_pretrained
EDGES = torch.linspace(-2, 2, 11).sinh()


@pytest.fixture(scope="module")
def nano():
    return Nano().requires_grad_(False)


@pytest.fixture
def path(nano, tmp_path):
    return write(tmp_path / "latest_checkpoint.pth", nano.state_dict())


def raw(table):
    x = np.concatenate([table.X_context, table.X_test])
    return (torch.tensor(np.array(v), dtype=torch.float32)[None] for v in (x, table.y_context))


def test_a_classifier_matches_the_plain_network(nano, path, table):
    model, (x, y) = load(path, "classification"), raw(table)
    assert_same(model.predict_proba(table), nano(x, y)[0, :, :3].softmax(dim=-1), 1e-5)
    x = torch.cat([x, 3 * x.flip(2) + 5])
    x[0, -1, 0], x[1, :-1, 1] = 1e4, 2  # a cell to clip, and a constant column
    assert_same(model(Inputs(x, y.expand(2, -1))), nano(x, y.expand(2, -1))[..., :3], 1e-5)
    assert_sensitive(model, model.encode(table))


def test_a_regressor_reads_its_buckets_from_a_second_file(nano, path, tmp_path):
    table = make_table(n_classes=0)
    x, y = raw(table)
    expected = FullSupportBarDistribution(EDGES).mean(nano(x, (y - y.mean()) / y.std()))
    torch.save(EDGES, tmp_path / "nanotabpfn_buckets.pth")
    model = load(path, "regression")
    assert_same(model.predict(table), expected[0] * y.std() + y.mean())
    model.save_pretrained(tmp_path / "ours")
    assert (load(tmp_path / "ours").predict(table) == model.predict(table)).all()

    torch.save(2 * EDGES, tmp_path / "other_buckets.pth")
    with pytest.raises(CheckpointError, match="Found: 'nanotabpfn_buckets.pth', 'other_b"):
        load(path, "regression")
    torch.save(3 * EDGES, tmp_path / "latest_checkpoint_buckets.pth")
    assert load(path, "regression").unembed.readout.borders.equal(3 * EDGES)


@pytest.mark.parametrize(
    ("edges", "message"),
    [(None, "Found: none"), (EDGES[1:], r"shape \(10,\)"), (-EDGES, "rising"), ({}, "rising")],
)
def test_bad_buckets_are_refused(path, tmp_path, edges, message):
    if edges is not None:
        torch.save(edges, tmp_path / "buckets.pth")
    with pytest.raises(CheckpointError, match=message):
        load(path, "regression")


def test_older_files_have_other_names(nano, path, tmp_path):
    def older(name):
        name = name.replace("transformer_blocks", "transformer_encoder.transformer_blocks")
        return name.replace("self_attention_", "self_attn_")

    old = write(tmp_path / "old.pth", {older(name): x for name, x in nano.state_dict().items()})
    assert load(old, "classification").weights_hash() == load(path, "classification").weights_hash()


def test_what_a_file_does_not_say_is_not_guessed(nano, path, tmp_path):
    with pytest.raises(CheckpointError, match="pass task="):
        load(path)
    torch.save(nano.state_dict(), tmp_path / "nanotabpfn_weights.pth")
    with pytest.raises(CheckpointError, match="how many heads"):
        load(tmp_path / "nanotabpfn_weights.pth", "classification")


def test_gaps_are_imputed_in_a_table_and_refused_in_raw_inputs(path, table):
    model, rows = load(path, "classification"), table.X_test.copy()
    rows["c0"] = table.X_context["c0"].mean()
    filled = model.predict_proba(Table(table.X_context, table.y_context, rows))
    rows["c0"] = np.nan
    assert_same(model.predict_proba(Table(table.X_context, table.y_context, rows)), filled, 1e-6)
    x, y = raw(table)
    with pytest.raises(InputError, match="missing"):
        model(Inputs(x * torch.nan, y))
