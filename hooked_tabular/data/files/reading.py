"""From a path to a typed frame. The format is recognised by content."""

from collections.abc import Collection, Hashable
from pathlib import Path

import pandas as pd
import pyarrow as pa
import torch
from pyarrow import parquet

from hooked_tabular.data.files import grid, values
from hooked_tabular.data.files.options import ReadOptions, option
from hooked_tabular.data.files.structure import find_body
from hooked_tabular.data.limits import check_size
from hooked_tabular.errors import InputError
from hooked_tabular.system import memory

SUFFIXES = (".csv", ".tsv", ".parquet", ".pq", ".xlsx")
"""The files that count as tables in a folder."""
READ_AS = "read_as"
"""The key, in a frame's `attrs`, of a line that says what was detected."""
MEMORY_PER_BYTE, MEMORY_PER_CELL = 20, 32
"""Peak bytes while reading: for each byte of text, and for each cell of a Parquet file."""


def read(
    path: Path, categorical: Collection[Hashable] = (), options: ReadOptions | None = None
) -> pd.DataFrame:
    """The file's rows, numbered from 0 unless it has row names."""
    options = options or ReadOptions()
    try:
        check_size("The file", n_bytes=(size := path.stat().st_size))
        with path.open("rb") as file:
            start = file.read(4)
        if start == b"PAR1":
            frame, notes = _from_parquet(path), ["Parquet"]
        elif start == b"PK\x03\x04":
            frame, notes = _typed(grid.from_workbook(path, options), categorical, options)
        else:
            _require_memory(MEMORY_PER_BYTE * size)
            frame, notes = _typed(grid.from_text(path.read_bytes(), options), categorical, options)
    except OSError as error:
        raise InputError(f"Cannot read the file: {error.strerror or error}.") from None
    frame = values.blank_missing(frame, options.missing)
    frame.attrs = {READ_AS: ", ".join(notes)}
    return frame


def _from_parquet(path: Path) -> pd.DataFrame:
    try:
        with path.open("rb") as file:
            stored = parquet.ParquetFile(file)
            n_rows, n_columns = stored.metadata.num_rows, stored.metadata.num_columns
            check_size("The file", n_rows, n_columns)
            _require_memory(MEMORY_PER_CELL * n_rows * n_columns)
            return stored.read().to_pandas()
    except pa.ArrowException as error:
        raise InputError(f"This Parquet file is damaged or cut short ({error}).") from None


def _typed(
    cells: grid.Grid, categorical: Collection[Hashable], options: ReadOptions
) -> tuple[pd.DataFrame, list[str]]:
    body = find_body(cells, options)
    notes = ["a workbook" if cells.separator is None else f"separator {cells.separator!r}"]
    has_ids = not body.names[0] and body.columns[0].is_unique  # row names, as pandas and R write
    if "" in body.names[has_ids:]:
        raise InputError(
            f"The {body.notes[0]} leaves a column without a name. Name it, or if that line is a "
            f"title, pass {option('header_line', int(body.columns[0].index[0]))}."
        )
    chosen = {"", *(str(name).strip().casefold() for name in categorical)}
    parsed, marks = values.parse(
        [column.rename(name) for name, column in zip(body.names, body.columns, strict=True)],
        [name.casefold() in chosen for name in body.names],
        options,
        cells.separator,
    )
    ids = pd.Index(parsed.pop(0)).rename(None) if has_ids else pd.RangeIndex(len(parsed[0]))
    frame = pd.concat(parsed, axis=1).set_axis(ids)
    return frame, [*notes, *["decimal commas"] * ("," in marks), *body.notes]


def _require_memory(n_bytes: int) -> None:
    memory.require(n_bytes, torch.device("cpu"), "Reading the file", "Save a sample of its rows.")
