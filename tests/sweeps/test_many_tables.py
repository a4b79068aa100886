"""Every analysis on many tables equals it on each, here and on Dask, and has intervals."""

import numpy as np
import pytest
import xarray as xr
from helpers import CLEARLY, assert_same, disturb, make_table
from scipy import stats

from hooked_tabular import (
    Table,
    ablations,
    activations,
    attention,
    attribution,
    corruptions,
    effects,
    lens,
    metrics,
    patching,
    plots,
    probes,
    representations,
)
from hooked_tabular.errors import DroppedColumnsWarning, InputError
from hooked_tabular.intervals import interval

TABLES = {"a": make_table(), "b": make_table(14, 7, 5, 2, seed=1), "c": make_table(seed=2)}
SHUFFLE = corruptions.shuffle_labels
HEADS = "sample_attn.hook_z"
ANALYSES = {
    "effects": lambda m, t, **o: effects.causal_effects(
        m, t, ablations.Resample(TABLES["a"].copy()), **o
    ),
    "effects by row": lambda m, t, **o: effects.causal_effects(m, t, unit="head", reduce=None, **o),
    "patching": lambda m, t, **o: patching.activation_patch(
        m, t, SHUFFLE, HEADS, ("layer", "token"), **o
    ),
    "patching by row": lambda m, t, **o: patching.activation_patch(
        m, t, SHUFFLE, HEADS, reduce=None, **o
    ),
    "estimates": lambda m, t, **o: patching.attribution_patch(
        m, t, SHUFFLE, [HEADS, "mlp.hook_out"], ("layer", "head", "role"), **o
    ),
    "paths": lambda m, t, **o: patching.path_patch(m, t, SHUFFLE, HEADS, **o),
    "attribution": attribution.direct_attribution,
    "attended rows": attention.attended_rows,
    "votes": attention.label_vote,
    "columns": attention.column_attention,
    "entropy": attention.entropy,
    "representations": representations.measure,
}


def as_dataset(result):
    return result if isinstance(result, xr.Dataset) else result.to_dataset(name="values")


@pytest.mark.parametrize("name", ANALYSES)
def test_many_tables_equal_each_alone(tiny, name, tmp_path):
    model = tiny("tabpfn-v2.5")
    many = as_dataset(ANALYSES[name](model, TABLES))
    assert list(many["table"]) == list(TABLES)
    for key, table in TABLES.items():
        alone = as_dataset(ANALYSES[name](model, table))
        own = many.sel(table=key).drop_vars("table")
        xr.testing.assert_allclose(own.sel(alone.indexes), alone, atol=1e-7)
        assert own.count().equals(alone.count().assign_coords(own.count().coords))
    many.to_netcdf(tmp_path / "many.nc")


def test_tables_whose_labels_are_of_different_kinds(tiny, tmp_path):
    a, b = TABLES["a"], TABLES["b"]
    words = Table(
        b.X_context.rename(index=str),
        b.y_context.map(str).to_numpy(),
        b.X_test.rename(index=str),
        b.y_test.map(str).to_numpy(),
    )
    model = tiny()
    by_row = effects.causal_effects(model, [a, words], reduce=None)
    by_row.to_netcdf(tmp_path / "mixed.nc")
    balanced = effects.causal_effects(model, [a, words], reduce="balanced")
    xr.testing.assert_allclose(effects.reduce_rows(by_row, "balanced"), balanced)
    twice = Table(a.X_context, a.y_context, a.X_test.set_axis([0] * 5), a.y_test.to_numpy())
    with pytest.raises(InputError, match="lined up by row.*0 twice"):
        attention.label_vote(model, [a, twice])


def test_a_table_is_not_its_own_donor(tiny):
    result = effects.causal_effects(tiny(), TABLES, ablations.Resample(TABLES))
    assert_same(result["te"].isnull().all("layer"), np.eye(3, dtype=bool), 0)
    assert result["clean"].notnull().all()


def test_clean_and_corrupt_tables_are_paired_by_name(tiny):
    model, a = tiny(), TABLES["a"]
    corrupt = {name: SHUFFLE(table) for name, table in reversed(TABLES.items())}
    expected = patching.activation_patch(model, TABLES, SHUFFLE, HEADS)
    assert patching.activation_patch(model, TABLES, corrupt, HEADS).equals(expected)
    assert len(set(expected["source_score"].values)) == 3
    seeds = patching.activation_patch(model, a, [SHUFFLE(a, seed) for seed in (0, 1)], HEADS)
    assert_same(seeds[0], expected[0], 0)
    for clean, other, message in [
        (TABLES, corrupt["a"], "3 clean tables and one corrupt"),
        (TABLES, list(corrupt.values()), "Each clean table needs its corrupt one"),
        (TABLES, corrupt | {"c": corrupt["b"]}, "Table 'c': "),
        ([], [], "one or more"),
    ]:
        with pytest.raises(InputError, match=message):
            patching.activation_patch(model, clean, other, HEADS)


def test_lenses_and_probes_by_table(tiny):
    model = tiny("tabpfn-v3")
    many = lens.logit_lens(model, TABLES)
    xr.testing.assert_allclose(lens.TunedLens(model)(model, TABLES), many, atol=1e-6)
    for name, table in TABLES.items():
        own = many.sel(table=name, row=list(table.X_test.index))
        assert_same(own["probability"][-1].dropna("label"), model.predict_proba(table), 1e-6)
        score = metrics.scorer(model, model.encode(table))(model(table)).mean()
        assert_same(own["score"][-1], score, 1e-5)
    tables, site = [make_table(n_test=n, seed=n) for n in (30, 40)], "blocks.1.hook_resid_pre"
    targets = [table.X_test["c1"] for table in tables]
    each = probes.probe(model, tables, np.concatenate(targets), sites=site, per_table=True)
    alone = probes.probe(model, tables[1], targets[1], sites=site)
    xr.testing.assert_allclose(each.sel(table=1, drop=True), alone)
    assert "2 tables" in plots.probes(each).get_supylabel()


def test_workers_give_the_same_results_with_the_models_hooks(tiny):
    from distributed import Client

    model, plain = tiny(), ANALYSES["patching"](tiny(), TABLES)
    options = {"processes": False, "dashboard_address": None, "threads_per_worker": 2}
    with Client(n_workers=1, **options) as client, model.hooks([("blocks.0.hook_write", disturb)]):
        for name in ("effects", "patching", "estimates", "attribution", "votes"):
            xr.testing.assert_equal(
                ANALYSES[name](model, TABLES, client=client), ANALYSES[name](model, TABLES)
            )
        assert abs(ANALYSES["patching"](model, TABLES, client=client) - plain).max() > CLEARLY
        here, there = (activations.collect(model, TABLES, client=c) for c in (None, client))
        assert_same(there["blocks.1.hook_resid_pre"], here["blocks.1.hook_resid_pre"], 0)
        assert lens.logit_lens(model, TABLES["a"], client=client).equal(
            lens.logit_lens(model, TABLES["a"])
        )
        with pytest.raises(InputError, match="Table 'b': .*cannot index"):
            attention.entropy(model, TABLES, rows=[24], client=client)
    with pytest.raises(InputError, match="dask.distributed.Client"):
        attention.entropy(model, TABLES, client="localhost")


def test_the_interval_is_students_over_the_tables_that_have_a_value():
    values = np.random.default_rng(0).normal(size=(6, 3))
    values[:2, 1], values[1:, 2] = np.nan, np.nan
    result = xr.DataArray(
        values, dims=("table", "layer"), coords={"base_score": ("table", values[:, 0])}
    )
    summary = interval(result, level=0.9)
    for layer, known in enumerate((values[:, 0], values[2:, 1])):
        ends = stats.ttest_1samp(known, 0).confidence_interval(0.9)
        assert_same(summary[:, layer], [known.mean(), *ends, len(known)], 1e-12)
    assert list(summary[:, 2].isnull()) == [False, True, True, False]
    assert interval(result.to_dataset(name="x"), level=0.9)["x"].equals(summary)
    with pytest.raises(InputError, match="'table' dimension"):
        interval(result[0])


def test_figures_draw_the_intervals(tiny):
    model = tiny()
    by_layer = ANALYSES["paths"](model, TABLES)
    [whiskers] = plots.patching(by_layer).axes[0].collections
    ends = interval(by_layer).sel(statistic=["low", "high"]).T
    assert_same([segment[:, 0] for segment in whiskers.get_segments()], ends, 1e-9)

    cells = xr.DataArray(
        [[[1, 0], [5, -2]], [[1.01, 1], [-5, -2.01]]], dims=("table", "head", "layer")
    )
    [dots] = plots.patching(cells).axes[0].collections
    assert dots.get_offsets().tolist() == [[0, 0], [1, 1]]

    result = ANALYSES["effects"](model, TABLES)
    band = plots.effects(result).axes[0].collections[0].get_paths()[0].vertices[:, 1]
    assert_same(band.max(), interval(result["te"].mean("donor")).sel(statistic="high").max(), 1e-9)

    figures = [
        plots.patching(ANALYSES["estimates"](model, TABLES)),
        plots.effects(effects.causal_effects(model, TABLES, unit="head")),
        plots.attention(attention.entropy(model, TABLES)),
        plots.attention(attention.label_vote(model, TABLES)),
        plots.attribution(attribution.direct_attribution(model, TABLES)),
        plots.representations(representations.measure(model, TABLES)),
        plots.lens(lens.logit_lens(model, TABLES)),
    ]
    for figure in figures:
        assert any("mean of 3 tables" in getattr(x, "get_text", str)() for x in figure.findobj())
    assert figures[0].axes[0].get_yticklabels()[0].get_text() == "none"
    tokens = plots.patching(ANALYSES["patching"](model, TABLES).sel(table="a")).axes[0]
    assert [text.get_text() for text in tokens.get_yticklabels()] == ["c0 + c1", "c2", "<label>"]
    with pytest.raises(InputError, match="one table"):
        plots.attention(attention.attended_rows(model, TABLES))


def with_column(table, name, value):
    context, test = (x.assign(**{name: value}) for x in (table.X_context, table.X_test))
    return Table(context, table.y_context, test, table.y_test)


@pytest.mark.parametrize("name", ["effects by row", "patching"])
def test_a_warning_about_columns_names_its_table(tiny, name):
    model, untidy = tiny("tabpfn-v2"), with_column(TABLES["b"], "flat", 1)
    with pytest.warns(DroppedColumnsWarning) as caught:
        ANALYSES[name](model, TABLES | {"b": untidy})
    with pytest.warns(DroppedColumnsWarning, match="^Dropped, as empty .*'flat'") as alone:
        model.encode(untidy)
    assert [str(one.message) for one in caught] == [f"Table 'b': {alone[0].message}"]


def test_a_warning_about_a_donor_says_which(tiny):
    ablation = ablations.Resample([TABLES["c"], with_column(TABLES["b"], "flat", 1)])
    with pytest.warns(DroppedColumnsWarning, match="^Donor 1: Dropped"):
        effects.causal_effects(tiny("tabpfn-v2"), TABLES["a"], ablation)
