"""A column reaches the model as what it means, or is dropped aloud, or is refused by name."""

import datetime
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from helpers import assert_same, bundled, make_table
from scipy import sparse

from hooked_tabular import Table, corruptions, patching
from hooked_tabular.errors import ColumnsWarning, DroppedColumnsWarning, InputError

BASE = make_table(n_context=40, n_test=20)
FRAME = pd.concat([BASE.X_context, BASE.X_test])
DAYS = pd.date_range("2019-05-10", periods=60, freq="5D")
MONTHS = pd.period_range("2019-05", periods=60, freq="M")
CLOCK = pd.date_range("2020-01-01 00:10", periods=60, freq="23min")


@pytest.fixture(scope="module")
def classifier():
    return bundled("mini-classifier")


def table_with(context, test=None, **options):
    if test is None:
        context, test = pd.Series(context)[:40].array, pd.Series(context)[40:].array
    parts = BASE.X_context.assign(extra=context), BASE.X_test.assign(extra=test)
    return Table(parts[0], BASE.y_context, parts[1], BASE.y_test, **options)


@pytest.fixture
def seen(classifier):
    """What the network sees of a column."""

    def encode(*cells, **options):
        inputs = classifier.encode(table_with(*cells, **options))
        return inputs.x[0, :, inputs.columns.index("extra")]

    return encode


DATE_FORMS = ["%Y-%m-%d", "%Y-%m-%dT%H:%M:%SZ", "%d/%m/%Y", "%m/%d/%Y %I:%M %p", "%d %B %Y"]
DATE_FORMS += ["%b %d, %Y", "%B %d, %Y", "%d-%b-%Y", "%Y/%m/%d", "%A, %d %B %Y", "%m/%d/%y"]
TIMES = {
    **{form: (DAYS.strftime(form), DAYS) for form in DATE_FORMS},
    **{
        form: (MONTHS.strftime(form), MONTHS.start_time)
        for form in ("%Y-%m", "%m/%Y", "%b %Y", "%B %Y", "%YM%m")
    },
    **{form: (CLOCK.strftime(form), CLOCK) for form in ("%H:%M", "%H:%M:%S", "%I:%M %p")},
    "dates": (DAYS.date, DAYS),
    "categories of dates": (pd.Categorical(DAYS), DAYS),
    "zones": ([t.tz_localize("UTC").tz_convert(f"Etc/GMT+{t.day % 9}") for t in DAYS], DAYS),
    "periods": (MONTHS, MONTHS.start_time),
    "quarters": (
        (quarters := pd.period_range("2000", periods=60, freq="Q")).astype(str),
        quarters.start_time,
    ),
    "weeks": ((weeks := pd.date_range("2020-06", periods=60, freq="W")).strftime("%G-W%V"), weeks),
    "times of day": (CLOCK.time, CLOCK),
    "durations": ((DAYS - DAYS[0]).astype(str), DAYS),
    "month names": (MONTHS.strftime("%b"), MONTHS.month),
    "weekdays": (DAYS.day_name(), DAYS.weekday),
}


@pytest.mark.parametrize("kind", TIMES)
def test_times_of_every_kind_are_ordered_numbers(seen, kind, classifier, tmp_path):
    cells, expected = (pd.Series(x).mask(np.arange(60) % 25 == 20) for x in TIMES[kind])
    assert_same(seen(cells).nan_to_num(9), seen(expected).nan_to_num(9))
    frames = [FRAME.assign(extra=x, y=FRAME["c0"] > 0) for x in (cells, expected)]
    frames[0].to_csv(tmp_path / "t.csv", index=False)
    tables = Table.from_file(tmp_path / "t.csv"), Table.from_frame(frames[1])
    assert_same(*(classifier.encode(table).x.nan_to_num(9) for table in tables))


@pytest.mark.parametrize(
    "codes", [["4.0.3", "4.1.2"], ["0.0.10", "0.0.11"], ["16:10", "4:3"], ["Jan", "Ola"]]
)
def test_codes_that_resemble_times_stay_categories(seen, codes):
    assert_same(seen(codes * 30), seen(["a", "b"] * 30))


def test_times_may_change_type_between_the_context_and_the_test_rows(seen):
    assert_same(seen(DAYS[:40], DAYS[40:].strftime("%Y-%m-%d")), seen(DAYS))
    assert_same(seen(DAYS[:40].strftime("%d.%m.%Y"), DAYS[40:].date), seen(DAYS))


@pytest.mark.parametrize(
    ("context", "test", "message"),
    [
        (["03/04/2025", "05/04/2025"] * 20, "03/04/2025", "two ways.*%d/%m/%Y or %m/%d/%Y"),
        (["Mar-12", "Apr-12"] * 20, "Mar-12", "two ways.*%b-%y or %b-%d"),
        (["1/25/55", "1/25/85"] * 20, "1/25/55", "'1/25/55'.*century"),
        (DAYS[:40], "soon", "row 40 has 'soon'"),
        (DAYS[:40], 20190510, "not a date"),
        (["soon", *DAYS[1:40].strftime("%Y-%m-%d")], None, "row 0 has 'soon'"),
        (CLOCK[:40].time, datetime.date(2020, 1, 1), "not a time of day"),
        (np.arange(40) % 7, DAYS[:20], "holds a number in each context row"),
        (["a", "b"] * 20, ["x", "y", "x", "a"] * 5, "15 of 20 cells hold what no context row"),
        (["yes", "no"] * 20, [1, 0] * 10, "20 of 20 cells"),
        (["AA", "Aa", "aa", "AA"] * 10, "AA", "differ only in letter case.*categorical="),
    ],
)
def test_what_would_become_gaps_or_could_be_misread_is_refused(seen, context, test, message):
    with pytest.raises(InputError, match=message) as error:
        seen(context, pd.Series(test, range(20)).array)
    assert "'extra'" in str(error.value)


@pytest.mark.parametrize(
    ("context", "test"),
    [
        (["1", "2"], [1, 2]),
        (["1", "2"], [1.0, 2.0]),
        (["01", "02"], [1, 2]),
        ([1, 2], ["1", "2"]),
        ([False, True], ["false", "TRUE"]),
        ([False, True], [0, 1]),
        ([b"a", b"b"], ["a", "b"]),
        (["café", "tea"], ["cafe\u0301 ", "Tea"]),
    ],
)
def test_codes_match_across_types_and_spellings(seen, context, test):
    expected = seen(["a", "b"] * 30)
    assert_same(seen(pd.Categorical(context * 20), test * 10), expected)


def test_spellings_of_a_category_are_one_unless_the_column_is_named(seen):
    clean = ["green", "green", "green", "green", "é", "é", "é", "Red", "Red", "Red"] * 6
    typed = ["green", "green", "GREEN", " green", "é", "é", "e\u0301", "Red", "Red", "Red"] * 6
    with pytest.warns(ColumnsWarning, match="'extra'.*count as one.*'GREEN'"):
        assert_same(seen(typed), seen(clean))
    assert len(seen(typed, categorical="extra").unique()) == 4


@pytest.mark.parametrize("form", ["P{:04}", "Seen on visit {} by the doctor"])
@pytest.mark.parametrize("categorical", [(), "extra"])
def test_ids_and_free_text_are_dropped_aloud(classifier, form, categorical):
    table = table_with([form.format(i) for i in range(60)], categorical=categorical)
    with pytest.warns(DroppedColumnsWarning, match="ids or free text.*'extra'"):
        assert torch.equal(classifier(table), classifier(BASE))


def test_a_table_with_an_id_can_be_patched(classifier):
    def patch(table):
        corrupt = corruptions.shuffle_labels(table)
        return patching.activation_patch(classifier, table, corrupt, "mlp.hook_out", progress=False)

    assert_same(patch(table_with([f"P{i}" for i in range(60)])), patch(BASE))


LABELS = pd.concat([BASE.y_context, BASE.y_test])


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (np.arange(60) * 7 + 1000, "row ids"),
        (np.r_[np.random.default_rng(0).permutation(40), 40:60], "row ids"),
        (LABELS, "copies of the target"),
        (LABELS.map({0: "mid", 1: "low", 2: "high"}), "copies of the target"),
    ],
)
def test_what_may_give_the_target_away_is_kept_with_a_warning(seen, cells, message):
    with pytest.warns(ColumnsWarning, match=f"{message}.*'extra'.*drop="):
        assert len(seen(cells).unique()) > 2


def test_a_quantity_has_copies_too_and_ordinary_columns_raise_no_doubt(classifier):
    regressor, y = bundled("mini-regressor"), FRAME["c0"] + FRAME["c1"]
    with pytest.warns(ColumnsWarning, match="copies of the target: 'logged'\\."):
        regressor.encode(Table.from_frame(FRAME.assign(logged=np.exp(y), y=y)))
    with warnings.catch_warnings(action="error"):
        classifier.encode(table_with((FRAME["c1"] * 1e6).round()))
        classifier.encode(table_with(DAYS))


@pytest.mark.parametrize("kind", [list, np.array, pd.Series])
def test_a_mask_chooses_columns(kind):
    x, y, mask = FRAME.to_numpy(), np.arange(60) % 2, kind([False, False, True])
    assert Table(x[:40], y[:40], x[40:], categorical=mask).categorical == (2,)
    assert Table(x[:40], y[:40], x[40:], drop=mask).columns == (0, 1)
    assert Table.from_frame(FRAME.assign(y=y), categorical=mask).categorical == ("c2",)
    with pytest.raises(InputError, match="mask of 2 entries, for 3 columns"):
        Table(x[:40], y[:40], x[40:], categorical=mask[:2])


def test_columns_and_unlabelled_rows_can_be_left_out(tmp_path):
    y = pd.Series(np.arange(60) % 2).mask(FRAME.index % 10 == 3)
    frame = FRAME.assign(y=y, Due=["03/04/2025", "05/04/2025"] * 30)
    frame.to_csv(tmp_path / "t.csv", index=False)
    for make, data in ((Table.from_frame, frame), (Table.from_file, tmp_path / "t.csv")):
        with pytest.raises(InputError, match="rows 3, 13.*drop_missing_target=True"):
            make(data, drop="due")
        table = make(data, drop=["due", "c1"], drop_missing_target=True)
        assert table.columns == ("c0", "c2")
        assert sorted(table.row_ids) == y.dropna().index.tolist()
        assert table.X_test.equals(FRAME.loc[table.y_test.index, ["c0", "c2"]])
        assert "missing target: 6" in table.source
    with pytest.raises(InputError, match="no column 'dew'. Nearest: "):
        Table.from_frame(frame, "y", drop="dew")
    with pytest.raises(InputError, match="'y' cannot be dropped"):
        Table.from_frame(frame, "y", drop="y")


@pytest.mark.parametrize("labels", [list("abcd"), range(12), [0.5, 7.5]])
def test_the_context_has_every_class_and_changes_only_for_that(labels):
    labels = list(labels)
    y = pd.Series([*labels, *labels[:1] * 150, *labels[1:2] * 5])
    frame, n_changed = pd.DataFrame({"x": y.index, "y": y}), 0
    for seed in range(20):
        table = Table.from_frame(frame, "y", 60, 30, seed)
        drawn = np.random.RandomState(seed).permutation(len(y))[:90]
        n_absent = len(set(labels) - set(y[drawn[:60]]))
        assert set(table.y_context) == set(labels)
        assert len(set(table.row_ids)) == 90
        assert (table.row_ids[:60] != drawn[:60]).sum() == n_absent
        assert n_absent or (table.row_ids == drawn).all()
        n_changed += bool(n_absent)
    assert n_changed


CONTAINERS = {
    "frame": pd.DataFrame,
    "array": np.asarray,
    "tensor": lambda x: torch.tensor(x).float(),
    "polars": lambda x: pl.DataFrame(x),
    "csr": sparse.csr_matrix,
    "coo": sparse.coo_array,
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_a_sample_is_drawn_without_copying_the_whole(kind):
    x = (np.random.default_rng(0).random((40_000, 100)) < 0.02).astype(float)
    data = CONTAINERS[kind](x)
    tracemalloc.start()
    table = Table.from_frame(data, None, 100, 50)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 4
    assert_same(table.X_test, x[table.row_ids[100:], :-1], 0)
    assert_same(table.y_context, x[table.row_ids[:100], -1], 0)
