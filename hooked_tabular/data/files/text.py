"""Delimited text as lines of cells. CleverCSV finds the dialect, and Arrow splits the text."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace

import clevercsv
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from hooked_tabular.data.files.lines import TEXT, EqualLines, Lines
from hooked_tabular.data.limits import check_size
from hooked_tabular.data.options import option
from hooked_tabular.errors import InputError

SEPARATORS = ",;|\t "
SAMPLE = r"(?s)(?:[ \t]*+\n)*+(.{0,16000}(?:[^\n]{0,200000}\n){0,3})"
"""The start of a file, in whole lines, and several of them even if they are long."""
MOST_ODD_CELLS = 50_000
"""Summed over one line of each length other than the usual. Each costs Arrow a column."""
LARGEST_BLOCK = 2**30
UNIT_SEPARATOR = "\x1f"


@dataclass(frozen=True)
class Dialect:
    separator: str
    """A space stands for any run of spaces and tabs."""
    quote: str
    escape: str
    quotes_text: bool
    """Whether every name is quoted. R writes so, and leaves bare only the NA that is a gap."""


def split(text: str, separator: str | None) -> tuple[Lines, Dialect]:
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if separator and not separator.isascii():  # Arrow splits at one byte
        text, separator = text.replace(separator, UNIT_SEPARATOR), UNIT_SEPARATOR
    text = text.removesuffix("\x1a")  # how DOS ended a file
    text += "" if text.endswith("\n") else "\n"
    check_size("The file", n_rows=(n_lines := text.count("\n")) - 1)
    sample = re.match(SAMPLE, text)[1]  # type: ignore[index]
    if not sample:
        raise InputError("The file is empty.")
    dialect = _sniff(sample, separator)
    content = _without_padding(text, dialect).encode()
    # Arrow reads lines of one length at a time, and hands back the others.
    n_usual, width = _usual_width(sample, dialect)
    if separator is None:
        _refuse_rivals(sample, dialect, n_usual, width)
    columns, others = _read(content, width, dialect)
    check_size("The file", n_columns=max(others, default=0))
    if sum(others) > MOST_ODD_CELLS:
        raise InputError(f"The lines have {len(others) + 1:,} different numbers of cells.")
    n_rows = len(columns[0]) + sum(map(len, others.values()))
    rest = [number for lines in others.values() for number in lines]
    groups = [EqualLines(np.delete(np.arange(1, n_rows + 1), np.array(rest, int) - 1), columns)]
    for width, lines in others.items():
        columns = _read("\n".join([*lines.values(), ""]).encode(), width, dialect)[0]
        groups.append(EqualLines(np.array(list(lines)), columns))
    if n_rows < n_lines or dialect.quote in text[text.rfind("\n", 0, -1) + 1 :]:
        groups = _counting_line_breaks(groups, content, dialect)
    return Lines(groups), dialect


def _sniff(sample: str, separator: str | None) -> Dialect:
    # Padding would count as empty cells, and a long word takes CleverCSV quadratic time.
    brief = re.sub(r"(?m)^ +|(?<= ) +|(?<=[^\s,;|\"']{50})[^\s,;|\"'\\]+", "", sample)
    found = clevercsv.Detector().detect(brief, delimiters=list(separator or SEPARATORS))
    separator = separator or (found.delimiter if found else None)
    if not separator:
        raise InputError(
            "Expected lines of at least two cells, with commas, semicolons, tabs, bars or spaces "
            f"between them. Name what separates them, as in {option('separator', ':')}."
        )
    quote = "'" if found and found.quotechar == "'" and '"' not in sample else '"'
    # Backslashes in paths also come before separators, but not before a quote inside a cell.
    escapes = (
        found and found.escapechar == "\\" and re.search(rf"\\{quote}[^,;\t|\n{quote}]", sample)
    )
    escape = "\\" if escapes else ""
    names = f'"[^"\n]*"({re.escape(separator)}"[^"\n]*")+\n'
    return Dialect(separator, quote, escape, bool(re.match(names, sample)))


def _usual_width(sample: str, dialect: Dialect) -> tuple[int, int]:
    """How many rows have the commonest number of cells above one, and that number."""
    others = _read(_without_padding(sample, dialect).encode(), 1, dialect)[1]
    return max(((len(rows), width) for width, rows in others.items()), default=(0, 1))


def _refuse_rivals(sample: str, dialect: Dialect, n_usual: int, width: int) -> None:
    """Refuse text that another separator splits as evenly. Spaces also occur inside cells, so
    against them any number of columns will do, and against the others it takes as many."""
    spaces = dialect.separator == " "
    # Commas that all stand between digits may be decimal marks, in cells that spaces separate.
    decimal = dialect.separator == "," and not re.search(r"\D,|,\D", sample.partition("\n")[2])
    for rival in SEPARATORS if decimal else SEPARATORS.strip(" "):
        if rival == dialect.separator or rival not in sample:
            continue
        n_rows, n_cells = _usual_width(sample, replace(dialect, separator=rival))
        if spaces and rival == "\t" and (n_cells == width or "  " in sample):
            continue  # the tabs are part of the padding
        if (n_rows, n_cells) >= (n_usual, 2 if spaces or rival == " " else width):
            raise InputError(
                f"The lines can be split in two ways. Pass {option('separator', rival)} or "
                f"{option('separator', dialect.separator)}."
            )


def _without_padding(text: str, dialect: Dialect) -> str:
    """Arrow would take each space of a run for a cell, and a quote after a space for a letter."""
    quote, separator = dialect.quote, re.escape(dialect.separator)
    quoted = f"{quote}(?:[^{quote}]++|{quote}{quote})*+{quote}"
    if dialect.separator == " ":
        parts = re.split(f"(?<![^ \t\n])({quoted})", f"\n{text}")
        parts[::2] = [re.sub(" ?\n ?", "\n", re.sub("[ \t]+", " ", part)) for part in parts[::2]]
        return "".join(parts)[1:]
    if quote in text and re.search(f"{separator} +{quote}", text):
        return re.sub(f"(?<![^{separator}\n]) *+({quoted})", r"\1", text)
    return text


def _read(
    content: bytes, width: int, dialect: Dialect
) -> tuple[list[pa.ChunkedArray], dict[int, dict[int, str]]]:
    """The columns of the rows with `width` cells, and the other rows by their width and number."""
    check_size("The file", n_columns=width)
    others: dict[int, dict[int, str]] = defaultdict(dict)

    def set_aside(row: csv.InvalidRow) -> str:
        others[row.actual_columns][row.number] = row.text
        return "skip"

    names = list(map(str, range(width)))
    try:
        table = csv.read_csv(
            pa.BufferReader(content),
            # Rows are numbered only on one thread.
            csv.ReadOptions(
                use_threads=False,
                block_size=min(len(content) + 1, LARGEST_BLOCK),
                column_names=names,
            ),
            csv.ParseOptions(
                delimiter=dialect.separator,
                quote_char=dialect.quote,
                escape_char=dialect.escape or False,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, TEXT),
                null_values=["", "NA"] if dialect.quotes_text else [""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )
    except pa.ArrowInvalid as error:
        raise InputError(f"The text cannot be split ({error}). Is a quote unmatched?") from None
    return table.columns, others


def _counting_line_breaks(
    groups: list[EqualLines], content: bytes, dialect: Dialect
) -> list[EqualLines]:
    """Number rows by the line that they start on, where quoted cells run over several lines.

    A stray quote swallows the lines below it, so each such cell must end in a quote of its own.
    """
    broken: list[tuple[int, int, str]] = []
    for numbers, columns in groups:
        for j, column in enumerate(columns):
            found = np.flatnonzero(pc.match_substring(column, "\n").fill_null(False))
            broken += zip(
                numbers[found], [j] * len(found), column.take(found).to_pylist(), strict=True
            )
    if not broken:
        return groups
    source = content.decode().split("\n")
    added = np.zeros(sum(len(group.numbers) for group in groups) + 2, int)
    total, quote, unmarked = 0, dialect.quote, str.maketrans("", "", dialect.escape)
    for row, _, cell in sorted(broken):
        line, breaks = row + total, cell.count("\n")
        end = cell.rpartition("\n")[2].translate(unmarked)
        written = "".join(source[line + breaks - 1 : line + breaks]).translate(unmarked)
        if not written.startswith((end + quote, end.replace(quote, 2 * quote) + quote)):
            raise InputError(f"Line {line} opens a quote that is not closed. Correct that line.")
        added[row + 1] += breaks
        total += breaks
    shift = added.cumsum()
    return [EqualLines(numbers + shift[numbers], columns) for numbers, columns in groups]
