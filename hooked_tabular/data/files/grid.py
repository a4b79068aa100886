"""A text file or a sheet as rows of text cells."""

import csv
import io
import math
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import timedelta
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from charset_normalizer import from_bytes
from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from hooked_tabular.data.files.options import ReadOptions, option
from hooked_tabular.data.limits import check_size
from hooked_tabular.errors import InputError, some

SEPARATORS = ",;\t|"
ENCODINGS = ("utf_8", "utf_16", "cp1252")
ROWS_AT_ONCE = 200

Rows = Iterable[tuple[int, list[str]]]
"""Each row's cells, after its line number."""


class Grid:
    """The rows that are not empty. They may differ in length."""

    def __init__(self, rows: Rows, separator: str | None = None) -> None:
        self.separator, rows = separator, iter(rows)
        lines: list[int] = []
        widths: list[int] = []
        chunks = []
        while chunk := list(islice(rows, ROWS_AT_ONCE)):
            numbers, cells = zip(*chunk, strict=True)
            lines += numbers
            widths += map(len, cells)
            check_size("The file", n_columns=max(map(len, cells)))
            chunks.append(pa.array(list(chain.from_iterable(cells)), pa.large_string()))
        # All cells end to end, in one buffer: as Python strings they would take ten times as much.
        self._cells = pd.Series(
            pa.chunked_array(chunks, pa.large_string()).combine_chunks(), dtype="str"
        )
        self._cells = self._cells.str.strip()
        filled = np.flatnonzero((self._cells != "").to_numpy())
        bounds = np.cumsum([0, *widths])
        before = np.searchsorted(filled, bounds)
        kept = np.diff(before) > 0
        self._starts = bounds[:-1][kept]
        self.lines, self.widths = np.array(lines)[kept], np.diff(bounds)[kept]
        self.n_filled = np.diff(before)[kept]
        self.ends = filled[before[1:][kept] - 1] + 1 - self._starts
        """Each row's length without the empty cells that trail it."""

    def __len__(self) -> int:
        return len(self.lines)

    def row(self, i: int) -> list[str]:
        return self._cells.iloc[self._starts[i] : self._starts[i] + self.ends[i]].tolist()

    def column(self, j: int, rows: np.ndarray) -> pd.Series:
        """The cells of rows that are long enough, by line number."""
        return pd.Series(self._cells.array.take(self._starts[rows] + j), self.lines[rows])


def from_text(content: bytes, options: ReadOptions) -> Grid:
    check_size("The file", n_rows=content.count(b"\n") - 1)
    encodings = [options.encoding] if options.encoding else list(ENCODINGS)
    # Its own ranking takes some short UTF-8 for Windows-1252, which decodes nearly anything.
    readings = from_bytes(content, cp_isolation=encodings, threshold=math.inf)
    decoded = min(readings, key=lambda reading: reading.encoding == "cp1252", default=None)
    if decoded is None or "\0" in str(decoded):
        raise InputError(
            f"This is not xlsx, Parquet, or text in {' or '.join(encodings)} without NUL "
            f"characters. Name any other encoding as in {option('encoding', 'cp1251')}."
        )
    text = str(decoded).encode()

    def split(separator: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
        source = io.TextIOWrapper(io.BytesIO(text), "utf-8", newline="")
        reader = csv.reader(source, delimiter=separator, skipinitialspace=True, strict=strict)
        try:
            yield from ((reader.line_num, row) for row in reader)
        except csv.Error as error:
            raise InputError(
                f"Line {reader.line_num} is not CSV ({error}). Is a quote unmatched?"
            ) from None

    def agreement(separator: str) -> tuple[int, int]:
        # Not strict: under a wrong separator, good quoting looks broken.
        widths = Counter(len(row) for _, row in islice(split(separator, False), ROWS_AT_ONCE))
        return max(((count, width) for width, count in widths.items() if width > 1), default=(0, 0))

    separator = options.separator or max(SEPARATORS, key=agreement)
    return Grid(split(separator, True), separator)


def from_workbook(path: Path, options: ReadOptions) -> Grid:
    """Cells become text, so that a sheet is read by the same rules as its CSV export."""

    def text(cell: object) -> str:
        number = cell.total_seconds() if isinstance(cell, timedelta) else cell
        if isinstance(number, float):
            return repr(number).removesuffix(".0").replace(".", options.decimal or ".")
        return str(cell)

    try:
        with zipfile.ZipFile(path) as archive:
            check_size("The unpacked workbook", n_bytes=sum(f.file_size for f in archive.filelist))
        with (
            path.open("rb") as file,
            CalamineWorkbook.from_filelike(file) as book,
        ):
            visible = [
                s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible
            ]
            names = visible if options.sheet is None else {options.sheet} & {*book.sheet_names}
            opened = (book.get_sheet_by_name(name, load_merged_cells=False) for name in names)
            sheets = [sheet for sheet in opened if sheet.height]
            if len(sheets) != 1:
                raise InputError(
                    f"The workbook has the sheets {some(visible)}. Name one that holds a table, "
                    f"as in {option('sheet', (visible or ['Data'])[0])}."
                )
            check_size("The sheet", sheets[0].height - 1, sheets[0].width)
            rows = sheets[0].to_python(skip_empty_area=False)
    except (CalamineError, zipfile.BadZipFile) as error:
        raise InputError(f"This is not a workbook that can be read ({error}).") from None
    return Grid((line, list(map(text, row))) for line, row in enumerate(rows, start=1))
