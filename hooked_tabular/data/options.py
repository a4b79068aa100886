"""The options that settle how a file is read."""

from collections.abc import Sequence
from dataclasses import dataclass

from hooked_tabular.errors import InputError, check_choice


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Whatever is left as None is worked out from the file."""

    separator: str | None = None
    """One character, or "tab". A space stands for any run of spaces and tabs."""
    decimal: str | None = None
    """A point or a comma. The other of the two then marks thousands."""
    header_line: int | None = None
    """The line that names the columns, counted from 1. Lines above it are skipped."""
    no_header: bool = False
    """The first line is data. The columns are named "column 1", "column 2" and so on."""
    row_names: bool = False
    """The first cell of each line names its row, whether or not the header has a cell for it."""
    skip_footer: int | None = None
    """How many lines at the end are not data. Empty lines do not count."""
    missing: Sequence[str | float] = ()
    """Further ways in which the file writes a missing cell, such as "NA" or -999."""
    date_format: str | None = None
    """For dates that do not start with the year, such as "%d/%m/%Y"."""
    sheet: str | None = None
    """The name of a workbook's sheet."""
    member: str | None = None
    """The name of a file in a zip archive."""
    encoding: str | None = None
    """For text that is not in UTF-8, UTF-16 or Windows-1252, such as "cp1251"."""

    def __post_init__(self) -> None:
        check_choice("decimal", self.decimal, (".", ",", None))
        if self.separator in ("tab", r"\t"):
            object.__setattr__(self, "separator", "\t")
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise InputError(f'separator must be one character or "tab", not {self.separator!r}.')
        if isinstance(self.missing, str | int | float):
            object.__setattr__(self, "missing", [self.missing])
        if self.header_line is not None and (self.header_line < 1 or self.no_header):
            raise InputError("header_line counts from 1, and cannot go with no_header.")
        if self.skip_footer is not None and self.skip_footer < 0:
            raise InputError(f"skip_footer cannot be negative, and is {self.skip_footer}.")


def option(name: str, value: object) -> str:
    """An option as both Python and the command line take it, ready for a message."""
    flag = "--" + name.replace("_", "-")
    return f"{name}={value!r} ({flag if value is True else f'{flag} {value!r}'})"
