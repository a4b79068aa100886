"""A file gives the clean file's table, or a message that names the cause and its option."""

import io
import re

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hooked_tabular import Table
from hooked_tabular.data import files, limits
from hooked_tabular.errors import HookedTabularError, InputError, TooLargeError
from hooked_tabular.system import memory

EXPECTED = pd.DataFrame(
    {
        "größe": [np.nan if i == 4 else 1.25 * i for i in range(15)],
        "count": range(1100, 1115),
        "cover": [None, "NA", "None", "full, plus", "NA"] * 3,
        "paid": ["yes", "no", "no"] * 5,
    }
)
CLEAN = EXPECTED.to_csv(index=False)
BODY = CLEAN.split("\n", 1)[1]


def workbook(**sheets):
    buffer = io.BytesIO()
    with pd.ExcelWriter(buffer, engine="openpyxl") as writer:
        for name, options in sheets.items():
            EXPECTED.to_excel(writer, sheet_name=name, index=False, **options)
            if options.get("startrow"):
                writer.sheets[name]["B1"] = "Claims, by customer"
        writer.book.create_sheet("Empty")
    return buffer.getvalue()


def with_counts(form, **options):
    return EXPECTED.assign(count=EXPECTED["count"].map(form)).to_csv(index=False, **options)


def read(tmp_path, content, categorical=(), **options):
    path = tmp_path / "table"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return files.read(path, categorical, files.ReadOptions(**options))


SAVED = {
    "clean": CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n") + ",,,\n",
    "many empty rows": "\n" * 20_000 + CLEAN,
    "a long title": "a." * 50_000 + "\n" + CLEAN,
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators in the body": CLEAN.replace(BODY, BODY.replace("\n", ",,\n")),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "Windows": CLEAN.encode("cp1252"),
    "row names": EXPECTED.to_csv(),
    "tabs": EXPECTED.to_csv(index=False, sep="\t"),
    "decimal commas": EXPECTED.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": EXPECTED.to_csv(index=False, decimal=","),
    "question marks": EXPECTED.to_csv(index=False, na_rep="?"),
    "NA among numbers": CLEAN.replace("\n,1104", "\nNA,1104"),
    "title": "Report 2025\n" + CLEAN,
    "spreadsheet's title": "Report 2025,,,\n,,,\nBy Ann,,,\n" + CLEAN,
    "Excel's hint": "sep=;\n" + EXPECTED.to_csv(index=False, sep=";"),
    "rule": CLEAN.replace(BODY, "-,-,-,-\n" + BODY),
    "note": CLEAN + "\nSource: us\n",
    "spreadsheet's note": CLEAN + "Source: us,,,\n",
    "joined files": EXPECTED[:7].to_csv(index=False) + EXPECTED[7:].to_csv(index=False),
    "spaced thousands": with_counts(lambda n: f"{n:_}".replace("_", "\u00a0")),
    "currency": with_counts("$ {}".format),
    "per cent": with_counts("{}%".format),
    "Parquet": EXPECTED.to_parquet(),
    "xlsx": workbook(Data={}),
    "xlsx with a title": workbook(Data={"startrow": 2, "startcol": 1}),
}


@pytest.mark.parametrize("way", SAVED)
def test_ways_of_saving_give_the_same_table(tmp_path, way):
    pd.testing.assert_frame_equal(read(tmp_path, SAVED[way]), EXPECTED)


AMBIGUOUS = {
    "wide title": ("Report,2025,final\n" + CLEAN, "Line 2 has 4 cells", {"header_line": 2}),
    "padded title": ("Report,,,final\n" + CLEAN, "without a name", {"header_line": 2}),
    "total": (CLEAN + "Total,1605,,\n", "Line 17 looks like a summary", {"skip_footer": 1}),
    "footer": (CLEAN + "Source,us\nEnd,\n", "Line 17 has 2 cells", {"skip_footer": 2}),
    "thousands": (with_counts("{:,}".format), "Line 2 has '1,100'", {"decimal": "."}),
    "thousands points": (
        with_counts(lambda n: f"{n:_}".replace("_", "."), sep=";", decimal=","),
        "Line 2 has '1.100'",
        {"decimal": ","},
    ),
    "a word": (CLEAN.replace("\n,1104", "\nlost,1104"), "Line 6 has 'lost'", {"missing": "lost"}),
    "colons": (EXPECTED.to_csv(index=False, sep=":"), "separates them", {"separator": ":"}),
    "sheets": (workbook(Data={}, Old={}), "sheets 'Data', 'Old'", {"sheet": "Data"}),
}


@pytest.mark.parametrize("way", AMBIGUOUS)
def test_what_is_ambiguous_names_the_option_that_settles_it(tmp_path, way):
    content, cause, options = AMBIGUOUS[way]
    with pytest.raises(InputError, match=cause) as error:
        read(tmp_path, content)
    [(name, value)] = options.items()
    assert f"{name}={value!r} (--{name.replace('_', '-')} " in str(error.value)
    pd.testing.assert_frame_equal(read(tmp_path, content, **options), EXPECTED)


def test_a_first_line_of_numbers_may_be_data_or_names(tmp_path):
    with pytest.raises(InputError, match="Line 1 looks like data.*no_header=True.*header_line=1"):
        read(tmp_path, BODY)
    numbered = EXPECTED.set_axis([f"column {i}" for i in (1, 2, 3, 4)], axis=1)
    pd.testing.assert_frame_equal(read(tmp_path, BODY, no_header=True), numbered)
    assert list(read(tmp_path, "2023,2024\n1,2\n3,4\n", header_line=1)) == ["2023", "2024"]


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%m/%d/%Y", "%d %b %Y"])
def test_dates_whose_order_shows_are_read(tmp_path, form):
    days = pd.Series(pd.to_datetime(["2025-04-03", None, "2025-01-25"], utc=True), name="day")
    content = pd.DataFrame({"day": days.dt.strftime(form), "x": 1}).to_csv(index=False)
    pd.testing.assert_series_equal(read(tmp_path, content)["day"], days, check_dtype=False)


def test_other_dates_need_their_format(tmp_path):
    content = "a,b\n03/04/2025,x\n05/04/2025,y\n"
    with pytest.raises(InputError, match="Line 2 has '03/04/2025'.*date_format='%d/%m/%Y'"):
        read(tmp_path, content)
    assert read(tmp_path, content, date_format="%d/%m/%Y")["a"].dt.day.tolist() == [3, 5]


def test_numbers_keep_every_digit(tmp_path):
    x = np.random.default_rng(0).normal(size=50) * 10.0 ** np.arange(-25, 25)
    frame = pd.DataFrame({"x": [*x, np.inf, -np.inf], "id": 2**58 + np.arange(52)})
    pd.testing.assert_frame_equal(
        read(tmp_path, frame.to_csv(index=False)), frame, check_exact=True
    )
    assert read(tmp_path, 'a,b\n"1,234.5",+.5\n−2,1E3\n').values.tolist() == [
        [1234.5, 0.5],
        [-2, 1e3],
    ]


def test_other_options(tmp_path):
    russian = "город,цена\n" + "Москва,1\nКазань,-999\nСамара,-999.0\n" * 3
    frame = read(tmp_path, russian.encode("cp1251"), encoding="cp1251", missing=[-999, "Казань"])
    assert frame.count().to_dict() == {"город": 6, "цена": 3}
    assert read(tmp_path, "a,b\n1-,x\n2-,y\n", categorical=["A"])["a"].tolist() == ["1-", "2-"]


def test_a_workbooks_own_types_survive(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["day", "flag", "rate", "class"])
    for day in (1, 2):
        book.active.append([pd.Timestamp(2025, 3, day).to_pydatetime(), day > 1, 1.125 * day, day])
    book.save(tmp_path / "typed.xlsx")
    for options in ({}, {"decimal": ","}):
        frame = read(tmp_path, (tmp_path / "typed.xlsx").read_bytes(), **options)
        assert frame.assign(day=frame["day"].dt.day).values.tolist()[0] == [1, "False", 1.125, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("1107", "11O7"), "Line 9 has '11O7' in the column 'count'"),
        (CLEAN.replace("1107", "１１０７"), "Line 9 has '１１０７'"),
        (CLEAN.replace("1101,", "1101,,"), "Line 3 has 5 cells, and there are 4 columns"),
        (CLEAN.replace("\n3.75", '\n"3,75"'), "Line 5 has '3,75'"),
        ("a,b\n2025-02-30,x\n2025-02-01,y\n", "Line 2 has '2025-02-30'"),
        ("a;b\n3.959;x\n870;y\n", "Line 2 has '3.959'.*decimals or thousands"),
        ('a,b\n1,x\n2,"y\n3,x\n4,y\n', "quote"),
        ('a,b\n1,"x\n2,y\n3,"z\n4,y\n', "Line 2 opens a quote"),
        ('a,b\n1,"x\ny"\n\n2,x\n3,y,z\n4,x\n5,x\n', "Line 6 has 3 cells"),
        ('"b;c";x,y\n' + "None;Nov 23, 1988\n" * 3, "split in two ways"),
        (SAVED["Parquet"].replace(b'"index_columns": ', b'"index_columns":,'), "damaged"),
        ("".join("1," * n + "1\n" for n in range(400)), "400 different numbers of cells"),
        ("a,b\n", "only one line"),
        (b"", "is empty"),
        (b"\xd0\xcf\x11\xe0\x00\x00\xff\x81\x00", "not a workbook"),
        (SAVED["xlsx"][:2000], "not a workbook"),
        (SAVED["Parquet"][:-20], "damaged or cut short"),
    ],
    ids=range(17),
)
def test_what_is_broken_is_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


@given(st.lists(st.lists(st.text('12.,-/ %e?"a;\n', max_size=6), max_size=4), max_size=6))
def test_any_text_gives_a_frame_or_our_own_error(tmp_path, rows):
    try:
        frame = read(tmp_path, "x,y,z\n" + "\n".join(",".join(row) for row in rows))
    except HookedTabularError:
        return
    assert len(frame)


@pytest.mark.parametrize("way", ["clean", "Parquet", "xlsx"])
@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [("ROWS", 10, "15 rows"), ("COLUMNS", 3, "4 columns"), ("BYTES", 100, "bytes")],
)
def test_limits(tmp_path, monkeypatch, way, limit, value, message):
    monkeypatch.setattr(limits, f"MOST_{limit}", value)
    with pytest.raises(TooLargeError, match=f"{message}, and the limit is {value}"):
        read(tmp_path, SAVED[way])


def test_what_is_too_large_is_refused_before_it_is_read(tmp_path, monkeypatch):
    with pytest.raises(TooLargeError, match="10,001 columns"):
        Table.from_frame(np.broadcast_to(0.0, (10**6, 10_001)))
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(10**8)
    monkeypatch.setattr(memory, "available_bytes", lambda device: 10**8)
    with pytest.raises(TooLargeError, match="huge.csv: Reading the file needs"):
        Table.from_file(tmp_path / "huge.csv")


def test_from_file_names_the_file_and_says_what_it_found(tmp_path):
    path = tmp_path / "loans.csv"
    with pytest.raises(InputError, match="loans.csv: Cannot read"):
        Table.from_file(path)
    path.write_text("Loans\n" + SAVED["decimal commas"], encoding="utf-8")
    assert Table.from_file(path).y_context.name == "paid"
    table = Table.from_file(path, target=" COUNT", categorical="Größe")
    assert (table.y_context.name, table.categorical) == ("count", ("größe",))
    assert "separator ';', decimal commas, header on line 2" in repr(table)
    with pytest.raises(InputError, match="loans.csv: There is no column 'payed'. Nearest: 'paid'"):
        Table.from_file(path, target="payed")
    with pytest.raises(InputError, match=re.escape("An option must be one of ['separator'")):
        Table.from_file(path, sep=";")


def test_what_differs_only_in_case_is_not_guessed():
    with pytest.raises(InputError, match="any of the columns 'paid', 'Paid'"):
        Table.from_frame(EXPECTED.assign(Paid=1), "PAID")
    typed = EXPECTED.assign(paid=["Yes", *EXPECTED["paid"][1:]])
    with pytest.raises(InputError, match="'Yes', 'yes'.*categorical='paid'"):
        Table.from_frame(typed)
    assert Table.from_frame(typed, n_context=14, categorical="paid").y_context.nunique() == 3


@pytest.mark.parametrize("padded", [" u", "u ", "u\t", "\u00a0u", "u\u2003"])
def test_one_padded_cell_in_a_long_file_is_trimmed(tmp_path, padded):
    lines = [f"{i},{padded if i == 700 else 'uv'[i % 2]},{i % 3}" for i in range(1200)]
    (path := tmp_path / "t.csv").write_text("\n".join(["my size,kind,y", *lines]), encoding="utf-8")
    table = Table.from_file(path)
    assert {*table.X_context["kind"], *table.X_test["kind"]} == {"u", "v"}
