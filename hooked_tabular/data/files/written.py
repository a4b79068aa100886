"""A file's cells as its text has them, for showing them back to the user."""

from pathlib import Path
from typing import NamedTuple

import pandas as pd

from hooked_tabular.data.files import arff, packing, text, workbook
from hooked_tabular.data.files.decoding import decoded
from hooked_tabular.data.files.reading import OLD_WORKBOOK, PARQUET
from hooked_tabular.data.files.structure import find_body
from hooked_tabular.data.options import ReadOptions


class Written(NamedTuple):
    """Both parts are indexed by the rows' ids."""

    cells: pd.DataFrame
    lines: pd.Series
    """The line of the file, or the row of the sheet, on which each row starts."""


def written(path: Path, options: ReadOptions, ids: pd.Index) -> Written | None:
    """For a file that `read` gave these ids. Parquet and ARFF declare their types, and get None."""
    content = packing.unpacked(path.read_bytes(), options.member)[0]
    if content.startswith(PARQUET):
        return None
    if content.startswith((packing.ZIP, OLD_WORKBOOK)):
        body = find_body(workbook.read(content, options), options)
    elif arff.recognises(characters := decoded(content, options.encoding)[0]):
        return None
    else:
        lines, dialect = text.split(characters, options.separator)
        body = find_body(lines, options, dialect.quotes_text)
    columns = {
        n: cells.to_pandas().array for n, cells in zip(body.names, body.columns, strict=True)
    }
    return Written(pd.DataFrame(columns, ids), pd.Series(body.line_numbers, ids))
