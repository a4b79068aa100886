"""The influence of rows and columns, against the publishers' modules and plain definitions."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import CLEARLY, assert_same, bundled, gap, make_table, table_for
from sklearn.datasets import load_breast_cancer, load_diabetes
from standins import FAMILIES_AND_TASKS

from hooked_tabular import Ids, Inputs, Positions, Table, influence, interventions, metrics, plots
from hooked_tabular.errors import InputError
from hooked_tabular.influence import of_columns, of_rows, shapley
from hooked_tabular.upstream.verify import reference_for


def scores(model, inputs, output=None):
    return metrics.scorer(model, inputs)(model(inputs) if output is None else output)[0]


def without(inputs, place):
    x, y = (torch.cat([t[:, :place], t[:, place + 1 :]], 1) for t in (inputs.x, inputs.y_context))
    return replace(inputs, x=x, y_context=y, row_ids=None)


@pytest.mark.parametrize(("family", "task"), FAMILIES_AND_TASKS)
def test_drop_is_the_publisher_s_module_without_that_row(tiny, family, task):
    model = tiny(family, task)
    inputs = model.encode(table_for(task, n_context=12, n_test=2))
    found, reference = influence.rows(model, inputs, "drop", reduce=None), reference_for(model)

    def theirs(one):
        output = reference.run(one)[0]
        return scores(model, inputs, output[..., :3] if task == "classification" else output)

    for place in (0, 7):
        assert_same(found[:, place], theirs(inputs) - theirs(without(inputs, place)), 5e-4)
    assert abs(found[:, [0, 7]]).max() > CLEARLY
    assert found["exact"].all()


@pytest.mark.parametrize(("family", "task"), FAMILIES_AND_TASKS)
def test_the_gradient_is_the_slope_of_a_bias_on_every_score(tiny, family, task):
    model = tiny(family, task, dtype=torch.float64)
    inputs = model.encode(table_for(task, n_context=12, n_test=2))
    found = influence.rows(model, inputs, reduce=None)
    direction, step = torch.linspace(-1, 2, 12, dtype=torch.float64).cos(), 1e-4
    names = [n for n, p in model.points.items() if p.kind == "scores" and "key_row" in p.axes]

    def biased(size):
        def add(x, hook):
            x[..., -12:] += size * direction

        return scores(model, inputs, model.run_with_hooks(inputs, [(n, add) for n in names]))

    slope = (biased(step) - biased(-step)) / (2 * step)
    assert_same(found.to_numpy() @ direction.numpy(), slope, 1e-5)
    assert slope.abs().max() > CLEARLY


@pytest.mark.parametrize("family", ["tabpfn-v2.5", "tabpfn-v3.5", "tabfm"])
def test_recomputed_blocks_and_whole_patterns_give_the_same_gradient(model, table, monkeypatch):
    expected = influence.rows(model, table, reduce=None)
    with model.hooks([(lambda name: name.endswith("hook_pattern"), lambda x, hook: None)]):
        assert_same(influence.rows(model, table, reduce=None), expected)
    monkeypatch.setattr(of_rows, "LARGEST_GRAPH", 0)
    assert_same(influence.rows(model, table, reduce=None), expected)
    assert all(weight.grad is None for weight in model.parameters())


def test_the_backward_pass_holds_no_pattern_and_few_streams(tiny, monkeypatch):
    model, table, kept = tiny(), make_table(n_context=301, n_test=1), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        influence.rows(model, table)
        whole = sum(x.numel() for x in kept)
        assert not [x.shape for x in kept if sum(size > 300 for size in x.shape) > 1]
        kept.clear()
        monkeypatch.setattr(of_rows, "LARGEST_GRAPH", 0)
        influence.rows(model, table)
    assert sum(x.numel() for x in kept) < whole / 10


@pytest.mark.parametrize(
    ("name", "load", "least"),
    [("mini-classifier", load_breast_cancer, 0.95), ("mini-regressor", load_diabetes, 0.9)],
)
def test_on_trained_models_the_gradient_tracks_removal(name, load, least):
    model, frame = bundled(name), load(as_frame=True).frame.iloc[:, -5:]
    table = Table.from_frame(frame, n_context=60, n_test=4)
    found = influence.rows(model, table, reduce=None, of="prediction", confirm=60)
    assert found["correlation"].mean() > least


def test_confirm_replaces_the_largest_and_says_how_they_agreed(tiny, table):
    model = tiny()
    estimate, exact = (influence.rows(model, table, m, reduce=None) for m in ("gradient", "drop"))
    found = influence.rows(model, table, reduce=None, confirm=4)
    assert_same(found, exact.where(found["exact"], estimate))
    assert_same(found["estimate"], estimate)
    for row, guess, truth in zip(found, estimate.to_numpy(), exact.to_numpy(), strict=True):
        top = np.argsort(-abs(guess))[:4]
        assert set(np.flatnonzero(row["exact"])) == set(top)
        assert_same(row["correlation"], np.corrcoef(guess[top], truth[top])[0, 1], 1e-3)
        error = np.linalg.norm(guess[top] - truth[top]) / np.linalg.norm(truth[top])
        assert_same(row["error"], error, 1e-3)


def test_rows_reductions_and_many_tables(tiny, table):
    model = tiny()
    each = influence.rows(model, table, "drop", reduce=None)
    assert list(each["label"]) == list(table.y_context)
    assert list(each["prediction"]) == list(model.predict(table))
    assert_same(each["score"], scores(model, model.encode(table)))
    median = influence.rows(model, table, "drop", reduce="median")
    assert_same(median, each["score"].median() - (each["score"] - each).median("row"))
    slopes = influence.rows(model, table, reduce=None)
    for rows in ([23, 21], Ids([23, 21]), Positions([-2, 21])):
        assert_same(influence.rows(model, table, rows=rows, reduce=None), slopes.sel(row=[23, 21]))
    both = influence.rows(model, {"a": table, "b": make_table(n_context=22)}, confirm=0)
    assert_same(both.sel(table="a").dropna("context_row"), slopes.mean("row"))
    assert both["score"].dims == ("table",)


def test_without_labels_the_prediction_is_scored(tiny):
    for task in ("classification", "regression"):
        model, full = tiny(task=task), table_for(task)
        bare = Table(full.X_context, full.y_context, full.X_test)
        found = influence.rows(model, bare, "drop", reduce=None)
        assert_same(influence.rows(model, full, "drop", reduce=None, of="prediction"), found)
        if task == "classification":
            agreed = Table(full.X_context, full.y_context, full.X_test, model.predict(full))
            assert_same(found, influence.rows(model, agreed, "drop", reduce=None))
        else:
            inputs = model.encode(bare)
            assert_same(found[:, 3], model.predict(inputs) - model.predict(without(inputs, 3)))


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_flip_changes_one_label(tiny, task):
    model = tiny(task=task)
    inputs = model.encode(table_for(task, n_context=12))
    y, changed = inputs.y_context, []
    place = int(y.argmin())
    for label in [1, 2] if task == "classification" else [y.max()]:
        flipped = y.clone()
        flipped[0, place] = label
        changed.append(scores(model, inputs, model(replace(inputs, y_context=flipped))).mean())
    expected = scores(model, inputs).mean() - np.mean(changed)
    assert_same(influence.rows(model, inputs, "flip")[place], expected)


@pytest.mark.parametrize("family", ["tabpfn-v2", "tabpfn-v3", "tabicl-v2"])
def test_a_class_goes_with_its_only_row(model):
    x = make_table(n_context=9, n_test=2)
    table = Table(x.X_context, ["a", *"bc" * 4], x.X_test, ["a", "c"])
    found = influence.rows(model, table, "drop", reduce=None)
    rest = model(replace(without(model.encode(table), 0), y_test=None))[0, 1]
    assert found[0, 0] == np.inf
    assert_same(found[1, 0], found["score"][1].item() - (rest[1] - rest[0]))
    assert np.isfinite(found[:, 1:]).all()
    assert "inf" in [text.get_text() for text in plots.influence(found[0]).axes[0].texts]


def test_hooks_on_the_model_apply(tiny, table):
    model = tiny()
    with model.hooks([("sample_attn.hook_z", interventions.ablate())]):
        assert_same(influence.rows(model, table), np.zeros(20))
        values = influence.columns(model, table)
        assert_same(
            values.sum(),
            scores(model, model.encode(table)).mean() - values["background_score"].item(),
        )
    assert gap(values, influence.columns(model, table)) > CLEARLY


def mixed_table(task, n_columns=6):
    table = table_for(task, n_test=2, n_columns=n_columns - 1)
    x = pd.concat([table.X_context, table.X_test]).assign(town=[*"nnsw" * 5, "s", "n"], flat=1)
    x.loc[20, "c1"] = np.nan
    return Table(x[:20], table.y_context, x[20:], table.y_test)


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_shapley_values_equal_an_enumeration_of_all_orders(tiny, task):
    model, table = tiny(task=task), mixed_table(task)
    typical = table.X_context.iloc[:, :5].quantile(0.5, interpolation="lower").to_dict()
    typical |= {"town": "n", "flat": 1}
    found = influence.columns(model, table, reduce=None)
    assert list(found["column"]) == list(table.columns)
    assert list(found["dropped"]) == [False] * 6 + [True]
    for place, (_, row) in enumerate(table.X_test.iterrows()):
        masks = range(64)
        rows = [
            typical | {c: row[c] for j, c in enumerate(table.columns) if m >> j & 1} for m in masks
        ]
        labels = [table.y_test.iloc[place]] * 64
        mixed = Table(table.X_context, table.y_context, pd.DataFrame(rows), labels)
        worth, expected = scores(model, model.encode(mixed)).numpy(), np.zeros(7)
        for order in permutations(range(6)):
            expected[list(order)] += np.diff(worth[np.cumsum([0, *(1 << j for j in order)])]) / 720
        assert_same(found[place], expected)
        assert_same(found["background_score"][place], worth[0])
    assert found["exact"].all()
    assert abs(found).max() > CLEARLY


def test_shapley_values_add_up_in_every_family(model, table, monkeypatch):
    monkeypatch.setattr(of_columns, "ROWS_AT_ONCE", 20)
    found = influence.columns(model, table, reduce=None)
    assert_same(found.sum("column"), found["score"] - found["background_score"])


def test_backgrounds_reductions_and_raw_inputs(tiny, table):
    model, two = tiny(), table.X_context[:2]
    first, second, both = (
        influence.columns(model, table, background=rows) for rows in (two[:1], two[1:].values, two)
    )
    assert_same(both, (first + second) / 2)
    assert_same(influence.columns(model, table, reduce=None, background=two).mean("row"), both)
    median = influence.columns(model, table, reduce="median")
    assert_same(median.sum(), median["score"] - median["background_score"])
    inputs = model.encode(table)
    raw = influence.columns(model, Inputs(inputs.x, inputs.y_context, inputs.y_test))
    assert_same(raw, influence.columns(model, table))


@pytest.mark.parametrize("n", [0, 1, 2, 5, 8, 14, 90])
def test_drawn_coalitions_keep_the_budget_and_recover_pairwise_games(n):
    rng = np.random.default_rng(n)
    alone, pairs = rng.normal(size=n), np.triu(rng.normal(size=(n, n)), 1)
    for budget in (max(2, shapley.least_budget(n)), 256):
        coalitions = shapley.choose(n, budget, seed=0)
        z = coalitions.members.astype(float)
        assert len(z) <= budget
        assert coalitions.exact == (2**n <= budget)
        found = coalitions.shapley_values(3 + z @ alone + ((z @ pairs) * z).sum(axis=1))
        assert_same(found, alone + (pairs + pairs.T).sum(axis=1) / 2, 1e-8)


def test_drawn_coalitions_approach_the_exact_values():
    weights = np.random.default_rng(0).normal(size=12)
    found = []
    for budget in (64, 1024, 4096):
        coalitions = shapley.choose(12, budget, seed=0)
        found.append(coalitions.shapley_values(np.tanh(coalitions.members @ weights)))
    assert gap(found[1], found[2]) < min(0.03, gap(found[0], found[2]) / 2)


@pytest.mark.parametrize("family", ["tabpfn-v2", "limix-2m", "tabfm"])
def test_dropping_a_column_is_the_table_without_it(model):
    table = mixed_table("classification", 3)
    found = influence.columns(model, table, "drop", reduce=None)
    for name in table.columns:
        parts = table.X_context, table.y_context, table.X_test, table.y_test
        narrow = scores(model, model.encode(Table(*parts, drop=[name])))
        assert_same(found.sel(column=name), found["score"] - narrow.numpy())


def test_a_sublayer_that_mixes_anything_leaves_only_the_exact_methods(tiny, table):
    model = tiny()
    expected = influence.columns(model, table)
    model.blocks[0].mlp.mixes = ("context",)
    assert_same(influence.columns(model, table), expected)
    model.blocks[0].mlp.mixes = ("anything",)
    for analysis in (influence.rows, influence.columns):
        with pytest.raises(InputError, match="blocks.0.mlp"):
            analysis(model, table)
        assert np.isfinite(analysis(model, table, "drop")).all()


@pytest.mark.parametrize(
    ("analysis", "options", "message"),
    [
        (influence.rows, {"method": "attention"}, "method must be one of"),
        (influence.rows, {"method": "drop", "confirm": 3}, "exact already"),
        (influence.rows, {"confirm": -1}, "number of rows"),
        (influence.rows, {"rows": [0]}, "must name one test row"),
        (influence.rows, {"rows": Positions([0])}, "start at 20"),
        (influence.rows, {"rows": []}, "rows is empty"),
        (influence.rows, {"metric": lambda x, y: (x.argmax(-1) == y).float()}, "no gradient"),
        (influence.columns, {"budget": 4}, "at least 8"),
        (influence.columns, {"method": "drop", "budget": 9}, "belong to"),
        (influence.columns, {"background": np.zeros((1, 2))}, "background has 2 columns"),
    ],
)
def test_bad_arguments(tiny, table, analysis, options, message):
    with pytest.raises(InputError, match=message):
        analysis(tiny(), table, **options)


def test_figures_show_the_largest_values_by_name(tiny, table):
    model = tiny()
    rows = influence.rows(model, table, reduce=None, confirm=2)
    [ax] = plots.influence(rows.sel(row=21), top=5).axes
    values = rows.sel(row=21).to_series()
    top = values[values.abs().nlargest(5).index].sort_values(ascending=False)
    assert_same([bar.get_width() for bar in ax.patches], top)
    assert [int(tick.get_text().split()[0]) for tick in ax.get_yticklabels()] == list(top.index)
    assert sum(bar.get_alpha() == 1 for bar in ax.patches) == 2
    ticks = plots.influence(influence.columns(model, table, reduce=None)).axes[0].get_yticklabels()
    assert {tick.get_text() for tick in ticks} == set(table.columns)
    many = influence.columns(model, [make_table(seed=seed) for seed in range(3)], "drop")
    [ax] = plots.influence(many).axes
    assert_same([bar.get_width() for bar in ax.patches], np.sort(many.mean("table"))[::-1])
    assert len(ax.collections[0].get_segments()) == 3
    with pytest.raises(InputError, match="Expected the result of influence"):
        plots.influence(rows["score"])
