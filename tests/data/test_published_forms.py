"""The forms that data sets are published in: compressed, ARFF, old workbooks, spaces, R's."""

import bz2
import gzip
import io
import lzma
import zipfile

import numpy as np
import pandas as pd
import pytest
import xlwt
from pandas.testing import assert_frame_equal

from hooked_tabular import Table
from hooked_tabular.data import files, limits
from hooked_tabular.errors import InputError, TooLargeError

EXPECTED = pd.DataFrame(
    {
        "mass": [np.nan if i == 3 else 2.5 * i for i in range(14)],
        "count": range(8, 22),
        "home town": ["New York", "Bonn"] * 7,
    }
)
CLEAN = EXPECTED.to_csv(index=False)
HEADER, BODY = CLEAN.split("\n", 1)
ROWS = EXPECTED.astype(object).fillna("NA").to_numpy().tolist()


@pytest.fixture
def saved(tmp_path):
    def save(content, name="table"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.fixture
def read(saved):
    return lambda content, **options: files.read(saved(content), (), files.ReadOptions(**options))


def zipped(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return content.getvalue()


def old_workbook():
    sheet = (book := xlwt.Workbook()).add_sheet("Data")
    for i, row in enumerate([list(EXPECTED), *ROWS]):
        for j, cell in enumerate(row):
            sheet.write(i, j, cell)
    book.save(content := io.BytesIO())
    return content.getvalue()


def aligned(last_gap):
    lines = [["mass", "count", "home town"], *ROWS]
    return "".join(f'{mass:>7}{count:>9}{last_gap}"{town}"  \n' for mass, count, town in lines)


FORMS = {
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zip": zipped({"d/t.csv": CLEAN, "README.txt": "About", "__MACOSX/d/._t.csv": "\0"}),
    "zipped workbook": zipped({"t.xls": old_workbook()}),
    "gzipped Parquet": gzip.compress(EXPECTED.to_parquet()),
    "xls": old_workbook(),
    "one space": EXPECTED.to_csv(index=False, sep=" ", na_rep="?"),
    "runs of spaces": aligned("   "),
    "spaces and a tab": aligned("\t"),
    "spaces before quotes": "".join(f'{a}, {b},  "{c}"\n' for a, b, c in [EXPECTED, *ROWS]),
    "single quotes": EXPECTED.to_csv(index=False, quotechar="'", quoting=2),
    "units": f"{HEADER}\nkg,1/s,\n{BODY}",
    "units in brackets": f"{HEADER}\n(kg),[-],(name)\n{BODY}",
    "rule": f"{HEADER}\n----,-----,---\n{BODY}",
    "DOS's end mark": CLEAN + "\x1a",
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_table(read, form):
    assert_frame_equal(read(FORMS[form]), EXPECTED)


def test_an_archive_of_several_tables_needs_one_named(read):
    content = zipped({"train.csv": CLEAN, "test.csv": "a,b\n1,2\n"})
    with pytest.raises(InputError, match="'train.csv', 'test.csv'.*member='train.csv'"):
        read(content)
    assert_frame_equal(read(content, member="train.csv"), EXPECTED)


@pytest.mark.parametrize("form", ["gzip", "bzip2", "xz", "zip", "xls"])
def test_what_is_cut_short_is_refused(read, form):
    with pytest.raises(InputError, match="that can be read"):
        read(FORMS[form][: len(FORMS[form]) // 4])


def test_the_limits_apply_to_what_a_file_unpacks_to(read, monkeypatch):
    monkeypatch.setattr(limits, "MOST_BYTES", 10_000)
    for content in (gzip.compress(b"1,2\n" * 10**4), zipped({"t.csv": "1,2\n" * 10**4})):
        with pytest.raises(TooLargeError, match="unpacked file has 40,000 bytes"):
            read(content)


def test_a_second_line_of_words_may_be_units_or_names(read):
    content = f"{HEADER}\nkg,each,name\n{BODY}"
    with pytest.raises(InputError, match="units, pass header_line=1.*pass header_line=2"):
        read(content)
    assert_frame_equal(read(content, header_line=1), EXPECTED)
    assert list(read(content, header_line=2)) == ["kg", "each", "name"]
    with pytest.raises(InputError, match="Line 2 has 'lost' in the column 'mass'"):
        read(f"{HEADER}\nlost,lost,Bonn\n{BODY}")


@pytest.mark.parametrize("separator", [",", " ", "\t"])
def test_rs_row_names_and_gaps(read, separator):
    lines = [['"mass"', '"land"'], ['"a"', "1.5", "NA"], ['"b"', "NA", '"NA"'], ['"c"', "2", '"D"']]
    frame = read("".join(separator.join(line) + "\n" for line in lines))
    expected = pd.DataFrame({"mass": [1.5, None, 2], "land": [None, "NA", "D"]}, list("abc"))
    assert_frame_equal(frame, expected)


def test_row_names_without_quotes_need_their_option(read):
    content = EXPECTED.rename(index="r{}".format).to_csv(index_label=False)
    with pytest.raises(InputError, match="row_names=True"):
        read(content)
    for text in (content, "id," + content):
        assert_frame_equal(read(text, row_names=True), EXPECTED.rename(index="r{}".format))


def test_na_among_words_is_a_gap_only_where_the_file_shows_it(read, saved):
    assert read("a,b\n1,NA\nNA,EU\n")["b"].count() == 1
    assert read("a,b\n1,NA\n2,EU\n")["b"].count() == 2
    path = saved("a,b\n" + "1,NA\n2,EU\n3,AS\n" * 4)
    with pytest.raises(InputError, match="target 'b' has the label 'NA'.*missing='NA'"):
        Table.from_file(path)
    assert set(Table.from_file(path, categorical="b").y_context) == {"NA", "EU", "AS"}
    without = Table.from_file(path, missing="NA", drop_missing_target=True)
    assert set(without.y_context) == {"EU", "AS"}


ARFF = """% Comments, with commas
@RELATION 'a table'
@attribute 'the size' INTEGER
@attribute day date "yyyy-MM-dd'T'HH:mm"
@attribute code {1, 2, 10}
@attribute note string
@attribute y {'no, never', yes}

@data
1.5,2020-03-04T10:00,10,'it\\'s',yes
% A comment
?,?,2,"5%",'no, never'
"""


def test_arff_keeps_its_declared_types(read):
    frame = read(ARFF)
    assert frame.iloc[0].tolist() == [1.5, pd.Timestamp("2020-03-04 10:00Z"), "10", "it's", "yes"]
    assert frame.iloc[1].fillna(0).tolist() == [0, 0, "2", "5%", "no, never"]
    assert frame["code"].dtype == "category"
    sparse = "@relation r\n@attribute a real\n@attribute y {u,v}\n@data\n{1 v}\n{0 3}\n"
    assert read(sparse).to_numpy().tolist() == [[0, "v"], [3, "u"]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (",10,", ",3%,", "3%.*line 10"),
        (",yes\n", "\n", "line 10"),
        ("2020-03-04", "4March", "'day' does not hold dates"),
        ("note string", "note relational", "line 6"),
    ],
)
def test_broken_arff_is_refused(read, old, new, message):
    with pytest.raises(InputError, match=message):
        read(ARFF.replace(old, new))


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1251", "город"),
        ("cp1250", "Plzeň Přerov"),
        ("cp1250", "Łódź Gdańsk"),
        ("cp1253", "Αθήνα"),
        ("cp1254", "Diyarbakır Eskişehir Ağrı"),
        ("cp1255", "עיר מחיר"),
        ("cp932", "都市の価格"),
    ],
)
def test_other_letters_are_not_read_as_western_ones(read, encoding, words):
    content = CLEAN.replace("home town", words).encode(encoding)
    with pytest.raises(InputError, match=f"in doubt.*encoding='{encoding}'"):
        read(content)
    assert list(read(content, encoding=encoding))[-1] == words


def test_western_letters_need_no_option(read):
    words = "Größe|prix €|°C|año|µg|São Paulo|£|m²|Århus|Tromsø|crème|città|µg/m³|it’s|“x” – y|±5"
    for word in [*words.split("|"), words.replace("|", " ")]:
        assert list(read(CLEAN.replace("home town", word).encode("cp1252")))[-1] == word
