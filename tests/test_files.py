"""A file gives the clean file's table, or a message that names the cause."""

import numpy as np
import pandas as pd
import pytest

from hooked_tabular import Table
from hooked_tabular.data.files import read_csv
from hooked_tabular.errors import InputError

EXPECTED = pd.DataFrame(
    {
        "größe": [np.nan if i == 4 else 1.25 * i for i in range(15)],
        "count": range(100, 115),
        "cover": ["None", "NA", "full, plus"] * 5,
        "paid": ["yes", "no", "no"] * 5,
    }
)
CLEAN = EXPECTED.to_csv(index=False)


def read(tmp_path, content, **options):
    path = tmp_path / "table.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_csv(path, **options)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n\n") + ",,,\n",
        CLEAN.replace("\n", ",\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        EXPECTED.to_csv(),
        EXPECTED.to_csv(index=False, sep="\t"),
        EXPECTED.to_csv(index=False, sep=";", decimal=","),
        EXPECTED.to_csv(index=False, na_rep="?"),
        EXPECTED.to_csv(index=False, na_rep="NA"),
    ],
    ids=range(12),
)
def test_ways_of_saving_give_the_same_table(tmp_path, content):
    pd.testing.assert_frame_equal(read(tmp_path, content), EXPECTED)


def test_iso_dates_and_infinities(tmp_path):
    frame = read(tmp_path, "day,x\n2025-04-03,inf\n,-1e3\n2025-04-05 12:00,.5\n")
    assert frame["day"][2] - frame["day"][0] == pd.Timedelta(hours=60)
    assert frame["x"].tolist() == [np.inf, -1000, 0.5]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Report 2025\n" + CLEAN, "Line 1 has 1 cells"),
        ("Report 2025,,,\n" + CLEAN, "Line 1 leaves a column without a name"),
        (CLEAN + "Source: us\n", "Line 17 has 1 cells"),
        (CLEAN + CLEAN, "Line 17 repeats line 1"),
        (CLEAN.split("\n", 1)[1], "Line 1 looks like data"),
        (CLEAN.replace("107", "1O7"), "Line 9 has '1O7' in the column 'count'"),
        ('a,b\n"1,250",x\n"2,500",y\n', "Line 2 has '1,250'"),
        ("a,b\n12%,x\n15%,y\n", "Line 2 has '12%'"),
        ("a,b\n03/04/2025,x\n05/04/2025,y\n", "Line 2 has '03/04/2025'"),
        ("a,b\n2025-02-30,x\n2025-02-01,y\n", "Line 2 has '2025-02-30'"),
        ('a,b\n1,x\n2,"y\n3,x\n4,y\n', "quote"),
        ("a;b\n3.959;x\n870;y\n", "Line 2 has '3.959'.*decimals or thousands"),
        (CLEAN + "Total,1605,,\n", "Line 17 looks like a summary"),
        (CLEAN.replace("107", "１０７"), "Line 9 has '１０７'"),
        ("a,b\n", "a header and rows"),
        (b"", "a header and rows"),
        (b"PK\x03\x04\x00\x00\xff\x81\x00", "not text"),
    ],
    ids=range(17),
)
def test_what_is_ambiguous_is_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


def test_categorical_settles_a_column(tmp_path):
    frame = read(tmp_path, "a,b\n12%,x\n15%,y\n", categorical=["a"])
    assert frame["a"].tolist() == ["12%", "15%"]


def test_from_file_names_the_file(tmp_path):
    path = tmp_path / "loans.csv"
    with pytest.raises(InputError, match="loans.csv: Cannot read"):
        Table.from_file(path)
    path.write_text(CLEAN, encoding="utf-8")
    assert Table.from_file(path).y_context.name == "paid"
    with pytest.raises(InputError, match="loans.csv: There is no column 'payed'. Nearest: 'paid'"):
        Table.from_file(path, target="payed")
