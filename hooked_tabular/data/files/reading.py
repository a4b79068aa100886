"""From a path to a typed frame. The format is recognised by content."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from hooked_tabular.data.files import arff, packing, text, values, workbook
from hooked_tabular.data.files.decoding import WESTERN_NAME, decoded
from hooked_tabular.data.files.structure import Body, find_body
from hooked_tabular.data.limits import check_size, require_memory
from hooked_tabular.data.names import matching_columns
from hooked_tabular.data.options import ReadOptions, option
from hooked_tabular.errors import InputError, some

LONG = 20_000
"""Lines, from which columns are worth reading side by side."""

SUFFIXES = (*packing.TABLE_SUFFIXES, *packing.PACKED_SUFFIXES)
"""The files that count as tables in a folder."""
ASSUMED_ENCODING = "assumed_encoding"
READ_AS = "read_as"
"""The key, in a frame's `attrs`, of a line that says what was detected."""
PARQUET, OLD_WORKBOOK = b"PAR1", b"\xd0\xcf\x11\xe0"
MEMORY_PER_CELL = 32
"""Peak bytes while reading, for each cell of a Parquet file."""


def read(
    path: Path, as_written: Sequence[Hashable] = (), options: ReadOptions | None = None
) -> pd.DataFrame:
    """The file's rows, numbered from 0 unless it has row names.

    The columns `as_written` stay text unless they are plainly numbers, and are never refused.
    """
    options = options or ReadOptions()
    try:
        check_size("The file", n_bytes=(size := path.stat().st_size))
        with path.open("rb") as file:
            is_binary = file.read(4) in (PARQUET, OLD_WORKBOOK, packing.ZIP)
        require_memory(size if is_binary else packing.MEMORY_PER_BYTE * size, "Reading the file")
        content, packed = packing.unpacked(path.read_bytes(), options.member)
    except OSError as error:
        raise InputError(f"Cannot read the file: {error.strerror or error}.") from None
    frame, notes = _from_bytes(content, as_written, options)
    frame = values.blank_missing(frame, options.missing)
    detected = [note for note in notes if note != WESTERN_NAME]
    frame.attrs = {READ_AS: ", ".join([*packed, *detected])}
    if WESTERN_NAME in notes:
        frame.attrs[ASSUMED_ENCODING] = WESTERN_NAME
    return frame


def stem(path: Path) -> str:
    """The file's name without its suffixes: "loans" for loans.csv and for loans.csv.gz."""
    inner = Path(path.stem)
    is_packed = path.suffix.lower() in packing.PACKED_SUFFIXES
    return inner.stem if is_packed and inner.suffix.lower() in SUFFIXES else path.stem


def _from_bytes(
    content: bytes, as_written: Sequence[Hashable], options: ReadOptions
) -> tuple[pd.DataFrame, list[str]]:
    if content.startswith(PARQUET):
        return _from_parquet(content), ["Parquet"]
    if content.startswith((packing.ZIP, OLD_WORKBOOK)):
        body = find_body(workbook.read(content, options), options)
        return _typed(body, as_written, options, None), ["a workbook", *body.notes]
    characters, notes = decoded(content, options.encoding)
    if arff.recognises(characters):
        return arff.read(characters), ["ARFF", *notes]
    lines, dialect = text.split(characters, options.separator)
    try:
        body = find_body(lines, options, dialect.quotes_text)
    except InputError as error:
        if options.separator or len(set(lines.widths)) < 2:
            raise
        found = dialect.separator
        raise InputError(
            f"{error} If {found!r} is not the separator, name it with separator= (--separator)."
        ) from None
    frame = _typed(body, as_written, options, dialect)
    return frame, [f"separator {options.separator or dialect.separator!r}", *body.notes, *notes]


def _from_parquet(content: bytes) -> pd.DataFrame:
    try:
        stored = parquet.ParquetFile(pa.BufferReader(content))
        n_rows, n_columns = stored.metadata.num_rows, stored.metadata.num_columns
        check_size("The file", n_rows, n_columns)
        require_memory(MEMORY_PER_CELL * n_rows * n_columns, "Reading the file")
        return stored.read().to_pandas()
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:  # also pandas's metadata
        raise InputError(f"This Parquet file is damaged or cut short ({error}).") from None


def _typed(
    body: Body, as_written: Sequence[Hashable], options: ReadOptions, dialect: text.Dialect | None
) -> pd.DataFrame:
    """Notes in `body` if the file has decimal commas."""
    names, first = tuple(body.names), body.columns[0]
    has_ids = not names[0] and (options.row_names or len(first.unique()) == len(first))
    if "" in names[has_ids:]:
        raise InputError(
            f"The {body.notes[0]} leaves a column without a name. Name it, or if that line is a "
            f"title, pass {option('header_line', int(body.line_numbers[0]))}."
        )
    if len(set(names)) < len(names):
        repeated = pd.Index(names)[pd.Index(names).duplicated()]
        raise InputError(f"The {body.notes[0]} repeats the column names {some(repeated)}.")
    if len(names) == has_ids:
        raise InputError("The file has row names, and no other column.")
    chosen = {""}.union(*(matching_columns(name, names) for name in as_written))
    read = partial(values.TextColumn, line_numbers=body.line_numbers, options=options)
    with ThreadPoolExecutor(pa.cpu_count()) as pool:  # Arrow's casts release the interpreter
        mapping: Callable = pool.map if len(body.line_numbers) > LONG else map
        columns = list(mapping(read, names, body.columns))
    arrays, marks = values.typed(
        columns,
        [name in chosen for name in names],
        dialect.separator if dialect else None,
        na_is_marked=bool(dialect and dialect.quotes_text),
    )
    if "," in marks:
        body.notes.insert(0, "decimal commas")
    by_name = dict(zip(names, arrays, strict=True))
    ids = pd.Index(by_name.pop("")) if has_ids else None
    return pd.DataFrame(by_name, ids)
