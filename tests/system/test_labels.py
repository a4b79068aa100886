"""Labels keep their types through JSON."""

import datetime as dt
import enum
import json
from decimal import Decimal
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest

from hooked_tabular.system import labels

PARIS = ZoneInfo("Europe/Paris")
LABELS = [
    *(None, True, 1, 1.0, 2**70, "1", "", "Zoë", b"\x00\xff", float("nan"), -float("inf")),
    *(np.int8(3), np.uint64(2**63 + 1), np.float32(0.1), np.float64("nan"), np.True_),
    *(np.str_("a"), np.datetime64("2020-02"), np.datetime64("NaT", "s"), np.timedelta64(3, "h")),
    *((), ("a", (1, dt.date(2020, 1, 2))), frozenset([1]), pd.NA, pd.NaT),
    *(dt.date(2020, 1, 2), dt.time(1, 2), dt.timedelta(-1, 2, 3), dt.datetime(2020, 1, 2)),
    dt.datetime(2021, 10, 31, 2, 30, tzinfo=PARIS, fold=1),
    pd.Timestamp("2020-01-02 03:04:05.000000006"),
    pd.Timestamp("2020-01-02", tz="Asia/Tokyo"),
    *(pd.Timedelta(5, "ns"), pd.Period("2020Q3"), pd.Interval(0.5, 1.5, "left")),
    *(Decimal("1.10"), UUID(int=5), Path("a/b.csv")),
]


def stored(content):
    return json.loads(json.dumps(content, allow_nan=False))


@pytest.mark.parametrize("label", LABELS, ids=repr)
def test_a_label_comes_back_as_it_was(label):
    again = labels.from_json(stored(labels.to_json(label)))
    assert (type(again), repr(again)) == (type(label), repr(label))


@pytest.mark.parametrize(
    "array",
    [
        np.array([1, 2], np.int16),
        np.array([0.1, np.nan], np.float32),
        np.array(["a", "bc"]),
        np.array(["2020-01-02T03:04:05.000000006", "NaT"], "M8[ns]"),
        pd.MultiIndex.from_tuples([("a", 1), ("b", 2)]).to_numpy(),
        np.array([], float),
    ],
    ids=repr,
)
def test_an_array_keeps_its_dtype(array):
    again = labels.array_from_json(stored(labels.array_to_json(array)))
    np.testing.assert_array_equal(again, array, strict=True)


def test_a_frame_keeps_its_names_and_dtypes():
    days = pd.date_range("2020-03-28", periods=3)
    frame = pd.DataFrame(
        {
            "text": ["a", None, "1"],
            "objects": pd.Series(["a", "b", None], dtype=object),
            0: [1, "1", (1,)],
            "days": days,
            "zoned": days.tz_localize("Europe/Paris"),
            "months": days.to_period("M"),
            "counts": pd.array([1, None, 3]),
        }
    )
    again = labels.frame_from_json(stored(labels.frame_to_json(frame)))
    pd.testing.assert_frame_equal(again, frame)


def test_a_users_own_type_is_said_to_become_text():
    with pytest.warns(UserWarning, match="type Colour are stored as text"):
        assert labels.to_json(enum.Enum("Colour", "RED").RED) == "Colour.RED"
