"""A workbook's sheet as lines of text cells, so that it is read by the same rules as its export."""

import io
from datetime import timedelta

import numpy as np
import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from hooked_tabular.data.files.lines import TEXT, EqualLines, Lines
from hooked_tabular.data.limits import check_size
from hooked_tabular.data.options import ReadOptions, option
from hooked_tabular.errors import InputError, some


def read(content: bytes, options: ReadOptions) -> Lines:
    def text(cell: object) -> str:
        number = cell.total_seconds() if isinstance(cell, timedelta) else cell
        if isinstance(number, float):
            return repr(number).removesuffix(".0").replace(".", options.decimal or ".")
        return str(cell)

    rows = _rows(content, options.sheet)
    columns = [pa.chunked_array([list(map(text, c))], TEXT) for c in zip(*rows, strict=True)]
    return Lines([EqualLines(np.arange(1, len(rows) + 1), columns)])


def _rows(content: bytes, name: str | None) -> list[list]:
    try:
        with CalamineWorkbook.from_filelike(io.BytesIO(content)) as book:
            visible = [
                s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible
            ]
            names = visible if name is None else {name} & {*book.sheet_names}
            opened = (book.get_sheet_by_name(name, load_merged_cells=False) for name in names)
            sheets = [sheet for sheet in opened if sheet.height]
            if len(sheets) != 1:
                raise InputError(
                    f"The workbook has the sheets {some(visible)}. Name one that holds a table, "
                    f"as in {option('sheet', (visible or ['Data'])[0])}."
                )
            check_size("The sheet", sheets[0].height - 1, sheets[0].width)
            return sheets[0].to_python(skip_empty_area=False)
    except BaseException as error:
        # A damaged .xls can make the reader's Rust code panic, which is no Exception.
        if isinstance(error, CalamineError | OSError) or type(error).__name__ == "PanicException":
            raise InputError(f"This is not a workbook that can be read ({error}).") from None
        raise
