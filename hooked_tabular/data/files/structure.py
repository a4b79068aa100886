"""Which lines of a file are its title, header, units, data and footer."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hooked_tabular.data.files.lines import TEXT, Lines
from hooked_tabular.data.files.numbers import DRESSED_NUMBER
from hooked_tabular.data.options import ReadOptions, option
from hooked_tabular.data.words import is_gap
from hooked_tabular.errors import InputError

SUMMARY = r"(?i)(grand )?(totals?|sum|average|mean):?"
RULE = r"[-=:]+"
CELLS_COMPARED, FEWEST_COMPARED, LINES_BELOW_UNITS = 100_000, 20, 5


@dataclass
class Body:
    """The data, as the file writes it."""

    names: list[str]
    """Row names come first, under an empty name."""
    columns: list[pa.Array]
    line_numbers: np.ndarray
    notes: list[str]
    """What was found, for the user."""


def find_body(lines: Lines, options: ReadOptions, quotes_text: bool = False) -> Body:
    if len(lines) < 2:
        raise InputError("The file has only one line." if len(lines) else "The file is empty.")
    if np.median(lines.widths) < 2 or lines.ends.max() < 2:
        raise InputError(
            "Expected lines of at least two cells. Name what separates them, as in "
            f"{option('separator', ':')}."
        )
    typical = float(np.median(lines.n_filled))
    if options.no_header:
        first, notes = 0, ["no header"]
        width = min(lines.ends.max(), int(np.median(lines.widths)))
        names = [f"column {j + 1}" for j in range(width)]
    else:
        header = _header_place(lines, options, typical)
        first, names = header + 1, lines.line(header)
        notes = [f"header on line {lines.numbers[header]}"]
    places = np.arange(first, end := _end_of_data(lines, options, typical))
    if first < end < len(lines):
        notes.append(f"footer from line {lines.numbers[end]}")
    # Files that were joined keep their headers.
    places = _without(names, lines, places)
    while len(places) and all(re.fullmatch(RULE, cell) for cell in lines.line(places[0]) if cell):
        places = places[1:]
    if not len(places):
        raise InputError("No line of data is left between the header and the footer.")
    # R gives its row names no cell in the header.
    if (quotes_text or options.row_names) and lines.ends[places].max() == len(names) + 1:
        names = ["", *names] if names[0] else names
    elif options.row_names:
        names[0] = ""
    _check_lengths(lines, places, len(names))
    if not options.no_header and options.header_line is None:
        _check_header(names, lines, places, int(lines.numbers[header]))
    if not options.no_header and all(names[1:]) and _holds_units(lines, places, options):
        notes.append(f"units on line {lines.numbers[places[0]]}")
        places = _without(lines.line(places[0]), lines, places)
    columns = lines.columns(places, len(names))
    used = [j for j, name in enumerate(names) if name or columns[j].null_count < len(places)]
    body = Body([names[j] for j in used], [columns[j] for j in used], lines.numbers[places], notes)
    if options.skip_footer is None:
        _check_for_summary(body)
    return body


def _header_place(lines: Lines, options: ReadOptions, typical: float) -> int:
    if options.header_line is not None:
        if options.header_line not in lines.numbers:
            raise InputError(f"Line {options.header_line} is empty, so it cannot be the header.")
        return int(np.searchsorted(lines.numbers, options.header_line))
    titles = (lines.n_filled == 1) & (typical > 1) | (2 * lines.n_filled < typical)
    return int(titles.argmin())


def _end_of_data(lines: Lines, options: ReadOptions, typical: float) -> int:
    """Lines at the end that hold nothing but text in the first column are notes."""
    end = len(lines) - (options.skip_footer or 0)
    alone = (lines.n_filled == 1) & (lines.ends <= np.median(lines.ends) - typical + 1)
    if options.skip_footer is None and typical > 2:
        while alone[end - 1] and not re.fullmatch(DRESSED_NUMBER, lines.line(end - 1)[-1]):
            end -= 1
    return end


def _without(cells: list[str], lines: Lines, places: np.ndarray) -> np.ndarray:
    """The places whose lines do not hold exactly these cells."""
    same = places[lines.ends[places] == len(cells)]
    for width in (min(2, len(cells)), len(cells)):  # two cells rule out most lines
        same = same[_equal(cells[:width], lines, same).all(axis=0)]
    return places[~np.isin(places, same)]


def _equal(cells: list[str], lines: Lines, places: np.ndarray) -> np.ndarray:
    """For each of these cells and each place, whether the line there has it in the same column."""
    wanted = pa.array(cells, TEXT).take(np.arange(len(cells)).repeat(len(places)))
    equal = pc.equal(lines.cells(places, len(cells)).fill_null(""), wanted)
    return equal.to_numpy(zero_copy_only=False).reshape(len(cells), len(places))


def _check_lengths(lines: Lines, places: np.ndarray, width: int) -> None:
    odd = places[(lines.widths[places] < width) | (lines.ends[places] > width)]
    if not len(odd):
        return
    line = int(lines.numbers[odd[0]])
    n_cells = max(lines.ends[odd[0]], min(lines.widths[odd[0]], width))
    advice = "Correct that line."
    if len(odd) > len(places) / 2:
        advice = (
            f"Name every column, or if that line is the header, pass {option('header_line', line)}."
        )
        if n_cells == width + 1:
            advice = (
                f"If each line starts with a row name, pass {option('row_names', True)}. {advice}"
            )
    elif odd[0] > places[-1] - 10:
        n_footer = int(len(lines) - odd[0])
        advice = f"If a footer starts there, pass {option('skip_footer', n_footer)}."
    raise InputError(f"Line {line} has {n_cells} cells, and there are {width} columns. {advice}")


def _recur(cells: list[str], lines: Lines, places: np.ndarray) -> np.ndarray:
    """Whether each cell comes again in its column, near the top."""
    top = places[: max(CELLS_COMPARED // len(cells), FEWEST_COMPARED)]
    return _equal(cells, lines, top).sum(axis=1) > 0


def _check_header(names: list[str], lines: Lines, places: np.ndarray, line: int) -> None:
    """Numbers, gaps, and words that recur below them suggest that a file has no header."""
    numbers = [name for name in names if re.fullmatch(DRESSED_NUMBER, name)]
    if numbers == [str(i) for i in range(max(len(numbers), 2))]:  # as pandas numbers columns
        return
    data = {*numbers, "?"}
    like_data = [
        name in data or again
        for name, again in zip(names, _recur(names, lines, places), strict=True)
        if name
    ]
    if 2 * sum(like_data) >= len(like_data):
        raise InputError(
            f"Line {line} looks like data. If it is, pass {option('no_header', True)}; if it names "
            f"the columns, pass {option('header_line', line)}."
        )


def _holds_units(lines: Lines, places: np.ndarray, options: ReadOptions) -> bool:
    """Whether the first line has words above numbers, and nothing that data would have."""
    first = lines.line(places[0])
    words = [j for j, cell in enumerate(first) if not is_gap(cell)]
    if len(places) < 3 or not words or any(re.fullmatch(DRESSED_NUMBER, cell) for cell in first):
        return False
    below = _without(first, lines, places)
    if not len(below) or _recur(first, lines, below)[words].any():
        return False
    columns = lines.columns(below[:LINES_BELOW_UNITS], len(first))
    cells = [[cell for cell in columns[j].to_pylist() if cell and not is_gap(cell)] for j in words]
    units = [
        first[j]
        for j, column in zip(words, cells, strict=True)
        if column and all(re.fullmatch(DRESSED_NUMBER, cell) for cell in column)
    ]
    if len(units) < min(2, len(words)):
        return False
    if options.header_line is None and not all(
        first[j] in units or first[j].startswith(("(", "[")) for j in words
    ):
        header, line = lines.numbers[places[0] - 1 : places[0] + 1].tolist()
        raise InputError(
            f"Line {line} has words above numbers. If they are units, pass "
            f"{option('header_line', header)}; if they name the columns, pass "
            f"{option('header_line', line)}."
        )
    return True


def _check_for_summary(body: Body) -> None:
    last = body.columns[0][-1].as_py() or ""
    if re.fullmatch(SUMMARY, last) and pc.sum(pc.equal(body.columns[0], last)).as_py() == 1:
        raise InputError(
            f"Line {body.line_numbers[-1]} looks like a summary of the others. Leave it out with "
            f"{option('skip_footer', 1)}, or keep it with 0."
        )
