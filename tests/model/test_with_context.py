"""`with_context`: one run of the context, and new rows past its keys and values."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import CLEARLY, assert_same, disturb, gap, make_table, table_for
from sklearn.inspection import partial_dependence, permutation_importance
from standins import FAMILIES_AND_TASKS

from hooked_tabular import Inputs, Table, interventions
from hooked_tabular.components import kernels
from hooked_tabular.components.attention import SampleAttention
from hooked_tabular.components.head_maps import HeadMap
from hooked_tabular.errors import HookError, InputError, StaleCacheError
from hooked_tabular.model import predictor
from hooked_tabular.model.kept_context import KeptContext


def untidy(task):
    """Gaps, categories, an unseen one, and a column that only test rows vary."""
    table = table_for(task, n_test=7)
    x = pd.concat([table.X_context, table.X_test])
    x["town"] = ["north", "south", "west"] * 8 + ["north", "new", None]
    x["flat"] = [1.0, np.nan] * 10 + [1, 2, 3, 4, 5, 6, 7]
    x.loc[[3, 22], "c1"] = np.nan
    return Table(x[:20], table.y_context, x[20:], table.y_test)


@pytest.mark.parametrize(("family", "task"), FAMILIES_AND_TASKS)
def test_it_equals_the_whole_pass_and_never_runs_the_context_again(tiny, family, task, monkeypatch):
    model, table = tiny(family, task), untidy(task)
    expected, labels, fitted = model(table), model.predict(table), model.with_context(table)
    monkeypatch.setattr(SampleAttention, "pairings", None)
    assert_same(fitted.output(table.X_test), expected)
    monkeypatch.setattr(predictor, "ROWS_AT_ONCE", 4)
    monkeypatch.setattr(kernels, "CPU_TILE", 1000)
    assert_same(fitted.predict(table.X_test.iloc[::-1, ::-1]), labels[::-1], 1e-3)
    assert_same(fitted.output(table.X_test.to_numpy()[2:3]), expected[:, 2:3])


@pytest.mark.parametrize("family", ["tabpfn-v2", "tabpfn-v2.5", "limix-2m"])
def test_test_rows_that_change_the_context_s_embedding_get_the_whole_pass(model, table):
    x = model.encode(table).x.clone()
    x[..., 0] = 1
    flat = Inputs(x, model.encode(table).y_context)
    varied = replace(flat, x=x.clone())
    varied.x[0, -1, 0] = 2
    assert gap(model(flat)[:, 0], model(varied)[:, 0]) > CLEARLY
    kept = KeptContext(model, flat)
    for inputs in (flat, varied):
        assert_same(kept.output(inputs), model(inputs))


@pytest.mark.parametrize("family", ["tabpfn-v2.5", "tabpfn-v3.5", "limix-2m"])
def test_its_hooks_see_test_rows_at_every_point_that_has_them(model, table):
    fitted, seen = model.with_context(table), {}
    points = {n: p for n, p in model.points.items() if {"row", "test_row"} & set(p.axes)}

    def look(x, hook):
        seen[hook.name] = x
        assert list(hook.layout.row_ids) == list(table.X_test.index)

    fitted.with_hooks([(name, look) for name in points]).predict(table.X_test)
    _, cache = model.run_with_cache(table, list(points))
    for name, point in points.items():
        axis = point.axes.index("row" if "row" in point.axes else "test_row")
        assert_same(seen[name], cache[name].narrow(axis, -5, 5), 1e-3)


@pytest.mark.parametrize("name", ["embed.hook_features", "blocks.1.sample_attn.hook_z"])
def test_edits_of_test_rows_work_on_it_and_on_the_model(tiny, table, name):
    model, ablation = tiny("tabpfn-v2.5"), [(name, interventions.ablate(rows="test"))]
    fitted = model.with_context(table)
    expected = model.run_with_hooks(table, ablation)
    assert gap(expected, model(table)) > CLEARLY
    hooked = fitted.with_hooks([(name, lambda x, hook: x * 0)])
    assert_same(hooked.output(table.X_test), expected)
    assert_same(fitted.with_hooks(ablation).output(table.X_test), expected)
    with model.hooks(ablation):
        assert_same(fitted.output(table.X_test), expected)
    with model.hooks([("blocks.0.hook_write", lambda x, hook: None)]):
        assert_same(hooked.output(table.X_test), expected)
    assert_same(fitted.output(table.X_test), model(table))


def test_edits_of_the_context_and_changed_weights_are_errors(tiny, table):
    model = tiny()
    fitted = model.with_context(table)
    for name in ("blocks.0.hook_write", "blocks.1.sample_attn.hook_k", "embed.hook_position"):
        with model.hooks([(name, disturb)]), pytest.raises(HookError, match="outside the test"):
            fitted.predict(table.X_test)
    with pytest.raises(HookError, match="holds no test row"):
        fitted.with_hooks([("blocks.1.sample_attn.hook_v", disturb)]).predict(table.X_test)
    model.blocks[0].mlp.W_in.data[0, 0] += 1
    with pytest.raises(StaleCacheError, match="weights have changed"):
        fitted.predict(table.X_test)


@pytest.mark.parametrize(
    ("mixes", "message"), [("anything", 'may mix "anything"'), ("context", "in another way")]
)
def test_sublayers_that_read_rows_in_their_own_way_are_refused(tiny, table, mixes, message):
    model = tiny()
    model.blocks[1].mlp.mixes = (mixes,)
    with pytest.raises(InputError, match=f"blocks.1.mlp.*{message}"):
        model.with_context(table)


def test_a_head_map_that_reads_the_keys_is_refused(tiny, table):
    class Centred(HeadMap):
        mixes = ("context",)

        def forward(self, q, k):
            mean = k.mean(dim=1, keepdim=True)
            return q - 5 * mean, k - mean

    model = tiny("mitra")
    model.blocks[1].sample_attn.head_maps["centred"] = Centred()
    with pytest.raises(InputError, match="cannot follow this model"):
        model.with_context(table)


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_scikit_learn_s_tools_take_it(tiny, task):
    model, table = tiny(task=task), untidy(task)
    fitted, X = model.with_context(table), table.X_context
    curve = partial_dependence(fitted, X, ["town"], categorical_features=["town"])
    west = Table(X, table.y_context, X.assign(town="west"))
    whole = model.predict_proba(west) if task == "classification" else model.predict(west)
    assert list(curve["grid_values"][0]) == ["north", "south", "west"]
    assert_same(curve["average"][:, 2], np.atleast_1d(whole.mean(axis=0)))
    assert hasattr(fitted, "predict_proba") == (task == "classification")
    shuffled = permutation_importance(fitted, X, table.y_context, n_repeats=1, random_state=0)
    assert shuffled.importances.shape == (5, 1)


def test_bad_arguments(tiny):
    model, table = tiny(), make_table()
    with pytest.raises(InputError, match="needs one, not Inputs"):
        model.with_context(model.encode(table))
    fitted = model.with_context(table)
    with pytest.raises(InputError, match="X has 2 columns, and the table has 3"):
        fitted.predict(torch.zeros(4, 2))
    with pytest.raises(InputError, match="c2"):
        fitted.predict(table.X_test.drop(columns="c2"))
    with pytest.raises(InputError, match="keeps its context"):
        fitted.fit(table.X_test, table.y_test)
