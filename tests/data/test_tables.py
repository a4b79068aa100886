"""Tables of every kind give the right result, or an error that names the cause."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from helpers import CLEARLY, assert_same, gap, has_cell_tokens, make_table
from hypothesis import given
from hypothesis import strategies as st

from hooked_tabular import Inputs, Table
from hooked_tabular.errors import DroppedColumnsWarning, InputError


def parts(table):
    return table.X_context.copy(), table.y_context.copy(), table.X_test.copy()


def with_column(table, values, name="extra"):
    frame = pd.concat([table.X_context, table.X_test]).assign(**{name: values})
    return Table(frame[:20], table.y_context, frame[20:], table.y_test)


@pytest.mark.parametrize(
    "convert",
    [
        lambda data: data.to_numpy(),
        lambda data: data.to_numpy().tolist(),
        lambda data: torch.tensor(data.to_numpy()),
        lambda data: (
            pl.DataFrame(data.to_dict("list")) if data.ndim == 2 else pl.Series(list(data))
        ),
    ],
    ids=["numpy", "lists", "torch", "polars"],
)
def test_every_container_gives_the_same_result(tiny, table, convert):
    assert torch.equal(tiny()(Table(*map(convert, parts(table)))), tiny()(table))


@pytest.mark.parametrize("labels", [["no", "perhaps", "yes"], [-7, 3, 1000], [0.5, 1.5, 2.25]])
def test_results_carry_the_original_labels(model, table, labels):
    x, y, x_test = parts(table)
    renamed = Table(x, [labels[int(c)] for c in y], x_test)
    probabilities = model.predict_proba(renamed)
    assert_same(probabilities, (model(table)[0] / model.cfg.temperature).softmax(dim=-1))
    assert model.predict(renamed).tolist() == [labels[c] for c in probabilities.argmax(axis=1)]


def test_raw_inputs_keep_their_labels_and_batch(model, table):
    inputs = model.encode(table)
    raw = Inputs(inputs.x, inputs.y_context * 5 + 2)
    expected = model(raw).argmax(dim=-1) * 5 + 2
    assert model.predict(raw).tolist() == expected.tolist()


def test_regression_is_in_the_original_units(regressor):
    model, table = regressor, make_table(n_classes=0)
    x, y, x_test = parts(table)
    shifted = model.predict(Table(x, y * 3 + 1.7e9, x_test))
    assert_same((shifted - 1.7e9) / 3, model.predict(table), 1e-3)
    assert np.ptp(shifted) > CLEARLY


def test_decode_takes_a_stack_of_outputs(tiny, table):
    model = tiny()
    stack = torch.stack([model(table) * 0, model(table)])
    assert_same(model.decode(stack, table)[1, 0], model.predict_proba(table))


def test_test_columns_are_matched_by_name(tiny, table):
    x, y, x_test = parts(table)
    assert torch.equal(tiny()(Table(x, y, x_test[["c2", "c0", "c1"]])), tiny()(table))


def test_large_offsets_and_tiny_scales_stay_distinct(model, table):
    steps = np.arange(25) % 13
    expected = model(with_column(table, steps))
    assert_same(model(with_column(table, 1.7e9 + steps)), expected)
    assert gap(model(table), expected) > CLEARLY
    assert model.encode(with_column(table, 1e-12 * steps)).x[0, :, -1].unique().numel() == 13


def test_column_types(tiny, table):
    model, codes = tiny(), np.arange(25) % 3
    words = np.array(["None", "a", "b"], dtype=object)[codes]
    gaps = np.arange(25) % 7 == 3
    expected = model(with_column(table, np.where(gaps, np.nan, codes)))
    days = pd.Timestamp("2020-01-01", tz="UTC") + pd.to_timedelta(codes, unit="D")
    columns = [
        pd.Series(words, dtype="string"),
        pd.Series(words, dtype=object),
        pd.Series(pd.Categorical(words, ["b", "unused", "None", "a"])),
        pd.Series(pd.Categorical.from_codes(codes, ["low", "mid", "high"], ordered=True)),
        pd.Series(codes, dtype="Int64"),
        pd.Series(codes, dtype=object),
        pd.Series(days),
        pd.Series(days.date),
        pd.Series(days - days[0]),
    ]
    for column in columns:
        assert_same(model(with_column(table, column.mask(gaps))), expected)
    flags = pd.Series(codes > 0, dtype="boolean").mask(gaps)
    assert_same(model(with_column(table, flags)), model(with_column(table, flags.astype(float))))
    assert model.encode(with_column(table, flags)).categorical == (3,)


def test_a_new_category_counts_as_missing(model, table):
    seen = ["a", "b"] * 12
    assert_same(model(with_column(table, [*seen, "new"])), model(with_column(table, [*seen, None])))


def test_dropped_columns_are_reported_and_labels_stay_right(tiny, table):
    x, y, x_test = parts(table)
    for frame in (x, x_test):
        frame.insert(1, "constant", 7)
        frame.insert(0, "empty", np.nan)
    with pytest.warns(DroppedColumnsWarning, match="'empty', 'constant'"):
        output, cache = tiny("tabpfn-v2").run_with_cache(Table(x, y, x_test))
    assert cache.layout.token_labels == ["c0 + c1", "c2", "<label>"]
    assert cache.layout.dropped_columns == ("empty", "constant")
    assert (cache.layout.tokens_of("constant"), cache.layout.tokens_of("c2")) == ([], [1])
    assert_same(output, tiny("tabpfn-v2")(table))
    with pytest.raises(InputError, match="Nearest: 'c2'"):
        cache.layout.tokens_of("C2")


def test_a_column_reaches_exactly_its_tokens(model):
    table = make_table(n_columns=7)
    _, clean = model.run_with_cache(table)
    for column in table.columns:
        x, y, x_test = parts(table)
        x_test[column] *= -3
        _, edited = model.run_with_cache(Table(x, y, x_test))
        change = edited["embed.hook_features"] - clean["embed.hook_features"]
        moved = change.abs().amax(dim=(0, 1, 3)).nonzero().flatten().tolist()
        layout = clean.layout_of("embed.hook_features")
        assert moved == (layout.tokens_of(column) if has_cell_tokens(model) else [0])


CELLS = st.sampled_from([0.1, 0.1, 0.1, 2.0, np.nan, np.nan, np.inf, -np.inf, 1e300, -1e30])


@given(
    context=st.lists(CELLS, min_size=2, max_size=2),
    test=st.lists(CELLS, min_size=5, max_size=5),
)
def test_a_prediction_is_finite_and_ignores_the_other_test_rows(model, table, context, test):
    awkward = with_column(table, context * 10 + test)
    together = model(awkward)
    assert together.isfinite().all()
    alone = model(Table(awkward.X_context, awkward.y_context, awkward.X_test[:1]))
    assert_same(alone, together[:, :1])


def test_like_reuses_the_fitted_encoding(model, table):
    clean = model.encode(table)
    x, y, x_test = parts(table)
    x.iloc[0, 0] += 2
    edited = model.encode(Table(x[["c1", "c0", "c2"]], y, x_test), like=clean)
    assert (edited.x != clean.x).nonzero().tolist() == [[0, 0, 0]]
    with pytest.raises(InputError, match="Unexpected: 'extra'"):
        model.encode(with_column(table, range(25)), like=clean)


def test_the_callers_data_is_never_modified(model):
    x = np.random.default_rng(0).normal(size=(25, 3))
    x[3, 1], x[22, 0] = np.nan, np.inf
    frame, y = pd.DataFrame(x.copy()), np.arange(20) % 2
    before = x.copy()
    model.predict(Table(x[:20], y, x[20:]))
    model.predict(Table(frame[:20], y, frame[20:]))
    np.testing.assert_array_equal(x, before)
    np.testing.assert_array_equal(frame, before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y, t: (x, y, t, [0, 1, 2, 7, 0]), "labels 7, which are not among"),
        (lambda x, y, t: (x, y.mask(y.index == 4), t), "missing in the rows 4"),
        (lambda x, y, t: (x, y * 0, t), "only one class"),
        (lambda x, y, t: (x, range(20), t), "20 classes.*at most 10"),
        (lambda x, y, t: (x, y, t[:0]), "X_test has no rows"),
        (lambda x, y, t: (x * 0, y, t), "No usable column"),
        (lambda x, y, t: (x, y[::-1], t), "same row ids in different orders"),
        (lambda x, y, t: (x, y[1:], t), "one value for each of 20 rows"),
        (lambda x, y, t: (x, y, t[["c0", "c1"]]), "Missing: 'c2'"),
        (lambda x, y, t: (x.set_axis(list("aab"), axis=1), y, t), "repeats the column names 'a'"),
        (lambda x, y, t: (x["c0"].to_numpy(), y, t), r"\[row, column\]"),
        (lambda x, y, t: (x, y, t.assign(c1="oops")), "'c1' holds a number"),
        (lambda x, y, t: (x.assign(c1=[[1]] * 20), y, t), "'c1' is not usable"),
        (lambda x, y, t: (x.assign(c1=[*range(19), "?"]), y, t), r"'c1' mixes numbers with '\?'"),
    ],
)
def test_unusable_tables_name_the_cause(tiny, table, change, message):
    with pytest.raises(InputError, match=message):
        tiny()(Table(*change(*parts(table))))


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([1.0] * 20, "constant target"),
        (["a", "b"] * 10, "use a classifier"),
        ([1, np.inf] * 10, "inf"),
    ],
)
def test_unusable_regression_targets(tiny, table, y, message):
    with pytest.raises(InputError, match=message):
        tiny(task="regression")(Table(table.X_context, y, table.X_test))


def test_tasks_and_families_are_not_mixed_up(tiny, table):
    with pytest.raises(InputError, match="encoded for classification"):
        tiny(task="regression")(tiny().encode(table))
    for misuse in (tiny("mitra"), lambda inputs: tiny("mitra").encode(table, like=inputs)):
        with pytest.raises(InputError, match="with tabpfn-v2, not for classification with mitra"):
            misuse(tiny().encode(table))
    with pytest.raises(InputError, match="needs a classifier"):
        tiny(task="regression").predict_proba(table)
    with pytest.raises(InputError, match="No test rows"):
        Inputs(torch.zeros(1, 5, 2), torch.zeros(1, 5))


@pytest.mark.parametrize(
    ("n_rows", "limits", "sizes"),
    [
        (3000, {}, (1000, 500)),
        (900, {}, (600, 300)),
        (900, {"n_context": 1000, "n_test": 500}, (600, 300)),
        (900, {"n_context": 800}, (800, 100)),
        (900, {"n_test": 50}, (850, 50)),
        (900, {"n_context": 30, "n_test": 7}, (30, 7)),
    ],
)
def test_from_frame_splits(n_rows, limits, sizes):
    frame = pd.DataFrame({"y": np.arange(n_rows) * 2, "x": np.arange(n_rows)})
    table = Table.from_frame(frame, "y", **limits)
    assert (len(table.X_context), len(table.X_test)) == sizes
    assert len(set(table.row_ids)) == sum(sizes)
    assert (table.y_test == 2 * table.X_test["x"]).all()
    assert (table.row_ids == Table.from_frame(frame, "y", **limits).row_ids).all()
    assert (table.row_ids != Table.from_frame(frame, "y", seed=1, **limits).row_ids).any()
