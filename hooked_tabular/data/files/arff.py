"""Weka's and OpenML's ARFF, with the types that it declares."""

import re

import arff
import pandas as pd

from hooked_tabular.data.limits import check_size, require_memory
from hooked_tabular.errors import InputError

START = r"(?i)(?:\s*+%[^\n]*+)*+\s*+@relation\s"
DECLARATION = r"""(?im)^[ \t]*+@attribute[ \t]++('[^'\n]*+'|"[^"\n]*+"|[^\s{]++)[ \t]*+([^\r\n]*)"""
JAVA_DATE_PARTS = {
    **{"yyyy": "%Y", "yy": "%y", "MMMM": "%B", "MMM": "%b", "MM": "%m", "M": "%m", "dd": "%d"},
    **{
        "d": "%d",
        "HH": "%H",
        "H": "%H",
        "mm": "%M",
        "ss": "%S",
        "SSS": "%f",
        "Z": "%z",
        "'T'": "T",
    },
}
MEMORY_PER_CELL = 80


def recognises(text: str) -> bool:
    return bool(re.match(START, text))


def read(text: str) -> pd.DataFrame:
    kinds: list[str] = []

    def readable(declaration: re.Match[str]) -> str:
        """liac-arff has no dates, and cuts the fraction off a value that is declared an integer."""
        kinds.append(kind := declaration[2].strip())
        known = {"date": "string", "integer": "numeric"}.get(
            "".join(kind.lower().split()[:1]), kind
        )
        return f"@attribute {declaration[1]} {known}"

    text = re.sub(r"(?im)^[ \t]*+@relation\s[^\n]*", "@relation table", text, count=1)
    text = re.sub(DECLARATION, readable, text)
    check_size("The file", n_rows := text.count("\n") - len(kinds) - 2, len(kinds))
    require_memory(MEMORY_PER_CELL * n_rows * len(kinds), "Reading the file")
    try:
        stored = arff.loads(text)
        frame = pd.DataFrame(stored["data"], columns=[name for name, _ in stored["attributes"]])
    except arff.ArffException as error:
        # Its own str() fails on a message that quotes a per cent sign.
        reason = error.message.replace("%d", str(error.line), 1)
        raise InputError(f"This ARFF file cannot be read: {reason}") from None
    except (ValueError, IndexError, TypeError) as error:
        raise InputError(f"This ARFF file cannot be read: {error}.") from None
    return pd.DataFrame(
        {name: _typed(frame[name], kind) for name, kind in zip(frame, kinds, strict=False)}
    )


def _typed(column: pd.Series, kind: str) -> pd.Series:
    if kind.lower() in ("numeric", "real", "integer"):
        return column.astype(float)
    if not kind.lower().startswith("date"):
        return column.astype("category")
    declared = kind[len("date") :].strip()
    declared = declared[1:-1] if declared.startswith(("'", '"')) else declared
    pattern = re.sub(r"'T'|([A-Za-z])\1*", lambda m: JAVA_DATE_PARTS.get(m[0], m[0]), declared)
    try:
        return pd.to_datetime(column, format=pattern or "ISO8601", utc=True)
    except (ValueError, re.error):
        raise InputError(
            f"The column {column.name!r} does not hold dates as it declares: {kind}."
        ) from None
