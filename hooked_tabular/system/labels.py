"""Users' labels (row ids, classes, column names) as JSON, and back with their types."""

import datetime as dt
import math
import warnings
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd


def to_json(label: Any) -> Any:
    """A label as strict JSON. What JSON has no type for becomes `{kind: content}`."""
    if label is None or type(label) in (bool, int, str):
        return label
    if type(label) is float and math.isfinite(label):
        return label
    for kind, (python_type, describe, _) in _KINDS.items():
        if isinstance(label, python_type):
            return {kind: describe(label)}
    warnings.warn(f"Labels of type {type(label).__name__} are stored as text.", stacklevel=2)
    return str(label)


def from_json(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    ((kind, content),) = stored.items()
    return _KINDS[kind][2](content)


def array_to_json(labels: np.ndarray) -> dict[str, Any]:
    """A one-dimensional array, with its dtype."""
    plain = labels.astype(np.int64) if labels.dtype.kind in "mM" else labels
    return {"dtype": labels.dtype.str, "values": [to_json(label) for label in plain.tolist()]}


def array_from_json(stored: dict[str, Any]) -> np.ndarray:
    # Unlike `np.array`, this does not spread tuples over a second axis.
    values = np.fromiter(map(from_json, stored["values"]), object)
    dtype = np.dtype(stored["dtype"])
    return values.astype(np.int64).astype(dtype) if dtype.kind in "mM" else values.astype(dtype)


def frame_to_json(frame: pd.DataFrame) -> list[dict[str, Any]]:
    """A frame's columns with their names and dtypes, and without its index."""
    return [{"name": to_json(name)} | _column_to_json(column) for name, column in frame.items()]


def frame_from_json(stored: list[dict[str, Any]]) -> pd.DataFrame:
    return pd.DataFrame({from_json(column["name"]): _column_from_json(column) for column in stored})


def _column_to_json(column: pd.Series) -> dict[str, Any]:
    if isinstance(column.dtype, np.dtype):
        return array_to_json(column.to_numpy())
    # Not every time zone has a name that pandas reads back, but each date carries its own.
    zoned = isinstance(column.dtype, pd.DatetimeTZDtype)
    return array_to_json(column.to_numpy(object)) | {"pandas": None if zoned else str(column.dtype)}


def _column_from_json(stored: dict[str, Any]) -> pd.Series:
    values = array_from_json(stored)
    column = pd.Series(values, dtype=values.dtype)
    if "pandas" not in stored:
        return column
    return column.astype(stored["pandas"]) if stored["pandas"] else column.infer_objects()


def _zone(moment: dt.datetime) -> str | None:
    """Any other kind of zone is kept as its offset."""
    if isinstance(moment.tzinfo, ZoneInfo):
        return moment.tzinfo.key
    return getattr(moment.tzinfo, "zone", None)  # pytz's, which pandas 2 makes of a name


def _timestamp(text: str, zone: str | None, unit: Any) -> pd.Timestamp:
    moment = pd.Timestamp(text).as_unit(unit)
    return moment.tz_convert(zone) if zone else moment


def _datetime(text: str, zone: str | None) -> dt.datetime:
    moment = dt.datetime.fromisoformat(text)
    return moment.astimezone(ZoneInfo(zone)) if zone else moment


def _each(labels: Any) -> list[Any]:
    return [to_json(label) for label in labels]


_KINDS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    # Each kind's type, and its way to JSON and back. A subclass comes before its base.
    "numpy": (np.generic, lambda x: array_to_json(np.array([x])), lambda x: array_from_json(x)[0]),
    "float": (float, float.__repr__, float),
    "tuple": (tuple, _each, lambda x: tuple(map(from_json, x))),
    "frozenset": (frozenset, _each, lambda x: frozenset(map(from_json, x))),
    "NA": (type(pd.NA), lambda _: None, lambda _: pd.NA),
    "NaT": (type(pd.NaT), lambda _: None, lambda _: pd.NaT),
    "Timestamp": (
        pd.Timestamp,
        lambda x: [x.isoformat(), _zone(x), x.unit],
        lambda x: _timestamp(*x),
    ),
    "Timedelta": (pd.Timedelta, lambda x: to_json(x.asm8), lambda x: pd.Timedelta(from_json(x))),
    "Period": (
        pd.Period,
        lambda x: [x.ordinal, x.freqstr],
        lambda x: pd.Period(ordinal=x[0], freq=x[1]),
    ),
    "Interval": (
        pd.Interval,
        lambda x: _each([x.left, x.right, x.closed]),
        lambda x: pd.Interval(*map(from_json, x)),
    ),
    "datetime": (dt.datetime, lambda x: [x.isoformat(), _zone(x)], lambda x: _datetime(*x)),
    "date": (dt.date, dt.date.isoformat, dt.date.fromisoformat),
    "time": (dt.time, dt.time.isoformat, dt.time.fromisoformat),
    "timedelta": (
        dt.timedelta,
        lambda x: [x.days, x.seconds, x.microseconds],
        lambda x: dt.timedelta(*x),
    ),
    "Decimal": (Decimal, str, Decimal),
    "UUID": (UUID, str, UUID),
    "Path": (Path, str, Path),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
}
