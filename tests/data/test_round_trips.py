"""Random frames, written in random dialects, come back the same or are refused with the cause."""

import csv
import gzip

import numpy as np
import pandas as pd
import pytest

from hooked_tabular import Table
from hooked_tabular.data import files
from hooked_tabular.errors import InputError

NAMES = [
    "a",
    "größe",
    "net weight",
    "x,y",
    "b;c",
    'say "hi"',
    "it's",
    "p|q",
    "two\nlines",
    "rate %",
]
WORDS = [
    *("red", "New York", "a,b", "c;d", "x\ty", '5" pipe', '"q"', "o'clock", "'t Zand", "p|q"),
    *(
        "first\nsecond",
        "None",
        "é",
        "C:\\dir\\",
        "#1",
        "yes",
        "one, two, three",
        "http://a.example/b",
    ),
]
DATE_FORMATS = ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y", "%d %B %Y", "%b %d, %Y", "%Y-%m-%d %H:%M:%S"]
HARD_SEEDS = [608, 646, 795, 947, 973, 1528, 3636]
"""Their files have backslashes, or mislead the search for a separator."""
CAUSES = "separator=|decimal=|date_format=|header_line=|encoding="


def random_frame(rng):
    n = int(rng.choice([3, 12, 60]))

    def column():
        kinds = [
            lambda: pd.Series(rng.normal(size=n) * 10.0 ** rng.integers(-6, 9)).round(
                rng.integers(1, 9)
            ),
            lambda: pd.Series(rng.integers(-5, 10 ** rng.integers(1, 13), n)),
            lambda: pd.Series(rng.choice(rng.choice(WORDS, 3), n)),
            lambda: pd.Series(pd.to_datetime(rng.integers(20_000, size=n), unit="D", utc=True)),
        ]
        return kinds[rng.integers(len(kinds))]()

    frame = pd.DataFrame({name: column() for name in rng.permutation(NAMES)[: rng.integers(2, 7)]})
    gaps = rng.random(frame.shape) < rng.choice([0, 0.1])
    gaps[0] = gaps[:, -1] = gaps[-1] = False
    return frame.mask(gaps)


def written(frame, rng):
    separator = str(rng.choice(list(",,;\t| ")))
    text = frame.to_csv(
        index=False,
        sep=separator,
        decimal=str(rng.choice(list("..,"))),
        quoting=int(rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_MINIMAL, csv.QUOTE_ALL])),
        na_rep="?" if separator == " " else str(rng.choice(["", "?"])),
        date_format=str(rng.choice(DATE_FORMATS)),
        lineterminator=str(rng.choice(["\n", "\r\n"])),
    )
    text = rng.choice(["", "", "Report\n\n"]) + text
    content = text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
    return gzip.compress(content) if rng.random() < 0.2 else content


def round_trip(seed, path):
    """Whether the file was read. If it was not, the error says which option would settle it."""
    rng = np.random.default_rng(seed)
    frame = random_frame(rng)
    path.write_bytes(written(frame, rng))
    try:
        found = files.read(path)
    except InputError as error:
        with pytest.raises(InputError, match=CAUSES):
            raise error
        return False
    pd.testing.assert_frame_equal(
        found,
        frame,
        check_dtype=False,
        check_column_type=False,
        check_exact=True,
        obj=f"seed {seed}",
    )
    return True


def test_a_written_frame_comes_back(tmp_path):
    assert (
        np.mean([round_trip(seed, tmp_path / "table") for seed in [*range(300), *HARD_SEEDS]]) > 0.9
    )


def test_decimal_commas_between_spaces_are_not_taken_for_separators(tmp_path):
    path = tmp_path / "t.txt"
    path.write_text("mass,kg age y\n" + "".join(f"{i},5 {i % 7} {i % 2}\n" for i in range(30)))
    with pytest.raises(InputError, match="two ways"):
        Table.from_file(path)
    assert Table.from_file(path, separator=" ").columns == ("mass,kg", "age")
