"""What the ready-made hooks and corruptions take, and what they must leave alone."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import CLEARLY, assert_same, gap, make_table

from hooked_tabular import Table, ablations, activations, corruptions, effects, interventions
from hooked_tabular.errors import InputError

STREAM, HEADS = "blocks.1.hook_resid_post", "blocks.1.sample_attn.hook_z"
VECTOR = np.linspace(-1, 1, 24)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        (STREAM, lambda to: interventions.steer(to(VECTOR), rows="test")),
        (HEADS, lambda to: interventions.steer(to(VECTOR))),
        (HEADS, lambda to: interventions.project_out(to(VECTOR), to(VECTOR**2))),
        (STREAM, lambda to: interventions.steer(interventions.random_direction(to(VECTOR)))),
        (
            STREAM,
            lambda to: interventions.steer(
                interventions.difference_of_means(to(np.eye(24)), VECTOR > 0.5)
            ),
        ),
        (("pattern", 1, "sample_attn"), lambda to: interventions.force_pattern(to(np.arange(20)))),
        (STREAM, lambda to: interventions.noise(1.0, tokens="label")),
        (STREAM, lambda to: interventions.scale(-1)),
        (STREAM, lambda to: interventions.ablate()),
        (STREAM, lambda to: interventions.ablate("mean")),
        (STREAM, lambda to: interventions.splice(torch.nn.ReLU())),
    ],
)
def test_hooks_take_numpy_and_survive_pickling(tiny, table, name, make):
    model = tiny()
    expected = model.run_with_hooks(table, [(name, make(torch.tensor))])
    assert model.run_with_hooks(table, [(name, pickle.loads(pickle.dumps(make(np.array))))]).equal(
        expected
    )
    assert gap(expected, model(table)) > CLEARLY


def test_an_edit_in_place_is_confined_too(tiny, table):
    model = tiny()
    hooks = (
        interventions.confine(lambda x, hook: x.zero_(), rows="test"),
        interventions.ablate(rows="test"),
    )
    assert torch.equal(*(model.run_with_hooks(table, [(HEADS, hook)]) for hook in hooks))
    with pytest.raises(InputError, match="not 'head'"):
        interventions.ablate(head=1)


@pytest.mark.parametrize("name", [STREAM, HEADS])
def test_a_spliced_module_gets_what_collect_gives(tiny, table, name):
    model, seen, where = tiny(), [], {"rows": "test", "tokens": "label"}

    def centre(x):
        seen.append(x)
        return x - x.mean(dim=0)

    before = model.run_with_cache(table)[1][name]
    after = model.run_with_cache(table, fwd_hooks=[(name, interventions.splice(centre, **where))])[
        1
    ][name]
    assert_same(seen[0], activations.collect(model, table, name, **where)[name], 1e-6)
    before[:, 20:, -1] -= before[:, 20:, -1].mean(dim=1, keepdim=True)
    assert_same(after, before, 1e-6)


def test_a_spliced_module_of_another_precision_or_width(tiny, table):
    model, identity = tiny(), torch.nn.Linear(8, 8, bias=False).double()
    torch.nn.init.eye_(identity.weight)
    assert_same(
        model.run_with_hooks(table, [(HEADS, interventions.splice(identity, heads=1))]),
        model(table),
        1e-6,
    )
    with pytest.raises(InputError, match="hook_z.*vectors of width 24"):
        model.run_with_hooks(table, [(HEADS, interventions.splice(identity))])


def test_a_kept_error_changes_no_gradient_but_reaches_the_module(tiny, table):
    model, module, caches = tiny(), torch.nn.Linear(24, 24), []
    for hooks in ([], [(STREAM, interventions.splice(module, keep_error=True))]):
        output, cache = model.run_with_cache(
            table, "hook_resid_post", incl_bwd=True, fwd_hooks=hooks
        )
        output.square().sum().backward()
        caches.append(cache)
    for name in caches[0]:
        assert_same(caches[1][name], caches[0][name], 1e-5)
    assert_same(module.bias.grad, caches[0][STREAM + "_grad"].sum(dim=(0, 1, 2)), 1e-5)


def test_one_row_is_not_ablated_by_its_own_mean(tiny):
    model, table = tiny(), make_table(n_test=1)
    with pytest.raises(InputError, match="one test row"):
        effects.causal_effects(model, table, ablations.Mean())
    with pytest.raises(InputError, match="one test row"):
        model.run_with_hooks(table, [(STREAM, interventions.ablate("mean"))])
    context = model.run_with_hooks(table, [(STREAM, interventions.ablate("mean", rows="context"))])
    assert gap(context, model(table)) > CLEARLY


LEVELS = np.arange(25) % 3
COLUMNS = {
    "ordered": pd.Categorical.from_codes(LEVELS, ["low", "mid", "high"], ordered=True),
    "numbered categories": pd.Categorical(LEVELS**3),
    "nullable": pd.array([None if i == 0 else i for i in LEVELS], "Int64"),
    "booleans": pd.array([None if i == 0 else i == 1 for i in LEVELS], "boolean"),
    "float32": np.linspace(0, 1, 25, dtype="f"),
    "dates": pd.date_range("2020", periods=25, tz="Europe/Berlin"),
    "months": pd.period_range("2020-01", periods=25, freq="M"),
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_writing_cells_back_keeps_the_columns_type(tiny, table, kind):
    x = pd.concat([table.X_context, table.X_test]).assign(c1=COLUMNS[kind])
    clean, model = Table(x[:20], table.y_context, x[20:]), tiny()
    for same in (
        corruptions.edit_cells(clean, {(row, "c1"): x.loc[row, "c1"] for row in (1, 22)}),
        corruptions.replace_column(clean, "c1", list(x["c1"])),
    ):
        pd.testing.assert_frame_equal(same.X_context, clean.X_context)
        assert model(same).equal(model(clean))


def test_a_cell_that_the_columns_type_cannot_hold_is_kept_as_given(table):
    x = pd.concat([table.X_context, table.X_test]).assign(c1=LEVELS, c2=COLUMNS["ordered"])
    edited = corruptions.edit_cells(
        Table(x[:20], table.y_context, x[20:]), {(1, "c1"): 0.5, (1, "c2"): "new"}
    )
    assert list(edited.X_context.loc[1, ["c1", "c2"]]) == [0.5, "new"]
