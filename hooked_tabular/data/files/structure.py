"""Which rows of a file are its title, header, data and footer."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from hooked_tabular.data.files.grid import Grid
from hooked_tabular.data.files.options import ReadOptions, option
from hooked_tabular.data.files.values import DRESSED_NUMBER
from hooked_tabular.errors import InputError

SUMMARY = r"(?i)(grand )?(totals?|sum|average|mean):?"


@dataclass
class Body:
    """The data's text, by line number."""

    names: list[str]
    columns: list[pd.Series]
    notes: list[str]
    """What was found, for the user."""


def find_body(grid: Grid, options: ReadOptions) -> Body:
    if len(grid) < 2:
        raise InputError("The file has only one line." if len(grid) else "The file is empty.")
    if np.median(grid.widths) < 2 or grid.ends.max() < 2:
        raise InputError(
            "Expected rows of at least two cells. If neither commas, semicolons, tabs "
            f"nor bars separate them, name what does, as in {option('separator', ' ')}."
        )
    typical = float(np.median(grid.n_filled))
    if options.no_header:
        first, notes = 0, ["no header"]
        names = [
            f"column {j + 1}" for j in range(min(grid.ends.max(), int(np.median(grid.widths))))
        ]
    else:
        header = _header_row(grid, options, typical)
        first, names, notes = header + 1, grid.row(header), [f"header on line {grid.lines[header]}"]
    rows = np.arange(first, end := _end_of_data(grid, options, typical))
    if first < end < len(grid):
        notes.append(f"footer from line {grid.lines[end]}")
    _check_lengths(grid, rows, len(names))
    columns = [grid.column(j, rows) for j in range(len(names))]
    if not options.no_header and options.header_line is None:
        _check_header(names, columns, grid.lines[header])
    # Files that were joined keep their headers, and a line of dashes is a rule or has no units.
    skipped = _rows_of(names, columns) | _rows_of(["-"] * len(names), columns)
    columns = [column[~skipped] for column in columns] if skipped.any() else columns
    if skipped.all():
        raise InputError("No line of data is left between the header and the footer.")
    used = [j for j, name in enumerate(names) if name or (columns[j] != "").any()]
    body = Body([names[j] for j in used], [columns[j] for j in used], notes)
    if options.skip_footer is None:
        _check_for_summary(body.columns[0])
    return body


def _header_row(grid: Grid, options: ReadOptions, typical: float) -> int:
    if options.header_line is not None:
        if options.header_line not in grid.lines:
            raise InputError(f"Line {options.header_line} is empty, so it cannot be the header.")
        return int(np.searchsorted(grid.lines, options.header_line))
    titles = (grid.n_filled == 1) & (typical > 1) | (2 * grid.n_filled < typical)
    return int(titles.argmin())


def _end_of_data(grid: Grid, options: ReadOptions, typical: float) -> int:
    """Lines at the end that hold nothing but text in the first column are notes."""
    end = len(grid) - (options.skip_footer or 0)
    alone = (grid.n_filled == 1) & (grid.ends <= np.median(grid.ends) - typical + 1)
    if options.skip_footer is None and typical > 2:
        while alone[end - 1] and not re.fullmatch(DRESSED_NUMBER, grid.row(end - 1)[-1]):
            end -= 1
    return end


def _rows_of(cells: list[str], columns: list[pd.Series]) -> np.ndarray:
    """Which rows hold exactly these cells."""
    same = np.ones(len(columns[0]), bool)
    for cell, column in zip(cells, columns, strict=True):
        if not (same := same & (column == cell).to_numpy()).any():
            break
    return same


def _check_lengths(grid: Grid, rows: np.ndarray, width: int) -> None:
    odd = rows[(grid.widths[rows] < width) | (grid.ends[rows] > width)]
    if not len(odd):
        return
    line = int(grid.lines[odd[0]])
    n_cells = max(grid.ends[odd[0]], min(grid.widths[odd[0]], width))
    advice = "Correct that line."
    if len(odd) > len(rows) / 2:
        advice = f"Name every column, or if that is the header pass {option('header_line', line)}."
    elif odd[0] > rows[-1] - 10:
        advice = f"If a footer starts there, pass {option('skip_footer', int(len(grid) - odd[0]))}."
    raise InputError(f"Line {line} has {n_cells} cells, and there are {width} columns. {advice}")


def _check_header(names: list[str], columns: list[pd.Series], line: int) -> None:
    """Numbers, and words that recur below them, suggest that a file has no header."""
    named = [(name, column) for name, column in zip(names, columns, strict=True) if name]
    numbers = [name for name, _ in named if re.fullmatch(DRESSED_NUMBER, name)]
    if numbers == [str(i) for i in range(max(len(numbers), 2))]:  # as pandas numbers columns
        return
    recurs = np.array([(column == name).to_numpy() for name, column in named])
    recurring = (recurs & ~recurs.all(axis=0)).any(axis=1)
    like_data = sum(
        name in numbers or again for (name, _), again in zip(named, recurring, strict=True)
    )
    if 2 * like_data >= len(named):
        raise InputError(
            f"Line {line} looks like data. If it is, pass {option('no_header', True)}; if it names "
            f"the columns, pass {option('header_line', int(line))}."
        )


def _check_for_summary(first_column: pd.Series) -> None:
    last = first_column.iloc[-1]
    if re.fullmatch(SUMMARY, last) and (first_column == last).sum() == 1:
        raise InputError(
            f"Line {first_column.index[-1]} looks like a summary of the others. Leave it out with "
            f"{option('skip_footer', 1)}, or keep it with 0."
        )
