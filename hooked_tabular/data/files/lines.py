"""A text file or a sheet as lines of text cells, before anything is known about them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

TEXT = pa.large_string()


class EqualLines(NamedTuple):
    """Lines with the same number of cells."""

    numbers: np.ndarray
    columns: Sequence[pa.ChunkedArray]


class Lines:
    """The lines that are not empty, in order. They may differ in length. An empty cell is null."""

    def __init__(self, groups: Sequence[EqualLines]) -> None:
        # All cells in one array, so that a wide file costs no call for each column.
        chunks = [chunk for group in groups for column in group.columns for chunk in column.chunks]
        self._cells = _trimmed(pa.concat_arrays([pa.array([], TEXT), *chunks]))
        filled = self._cells.is_valid().to_numpy(zero_copy_only=False)
        facts, start = [np.zeros((6, 0), int)], 0
        for numbers, columns in groups:
            n, width = len(numbers), len(columns)
            part = filled[start : start + width * n].reshape(width, n)
            end = width - part[::-1].argmax(axis=0)
            facts.append(
                np.stack(
                    np.broadcast_arrays(numbers, width, part.sum(0), end, start + np.arange(n), n)
                )
            )
            start += width * n
        found = np.concatenate(facts, axis=1)
        order = found[0].argsort(kind="stable")
        found = found[:, order[found[2, order] > 0]]
        self.numbers: np.ndarray = found[0]
        """Counted from 1, as an editor shows them."""
        self.widths: np.ndarray = found[1]
        self.n_filled: np.ndarray = found[2]
        self.ends: np.ndarray = found[3]
        """Each line's length without the empty cells that trail it."""
        self._starts, self._strides = found[4:]

    def __len__(self) -> int:
        return len(self.numbers)

    def line(self, i: int) -> list[str]:
        cells = self._cells.take(self._starts[i] + self._strides[i] * np.arange(self.ends[i]))
        return [cell or "" for cell in cells.to_pylist()]

    def cells(self, places: np.ndarray, width: int) -> pa.Array:
        """The first `width` cells of the lines at these places, column after column."""
        steps = np.arange(width)[:, None] * self._strides[places]
        return self._cells.take((self._starts[places] + steps).ravel())

    def columns(self, places: np.ndarray, width: int) -> list[pa.Array]:
        """The same cells, as an array for each column. Most files need no copy for this."""
        starts, strides, n = self._starts[places], self._strides[places], len(places)
        if (np.diff(starts) == 1).all() and (self.widths[places] == self.widths[places[0]]).all():
            return [self._cells.slice(starts[0] + j * strides[0], n) for j in range(width)]
        cells = self.cells(places, width)
        return [cells.slice(j * n, n) for j in range(width)]


def _trimmed(cells: pa.Array) -> pa.Array:
    trimmed = pc.utf8_trim_whitespace(cells) if _may_be_padded(cells) else cells
    if pc.min(pc.binary_length(trimmed)).as_py():
        return trimmed
    return emptied(trimmed, pc.equal(trimmed, ""))


def _may_be_padded(cells: pa.Array) -> bool:
    """Whether a cell of a fresh array begins or ends in a space, a control or a non-ASCII byte."""
    _, offsets, content = cells.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(cells) + 1)
    doubtful = np.flatnonzero(np.frombuffer(content or b"", np.int8, bounds[-1]) <= ord(" "))
    if len(doubtful) > len(cells) / 100:  # then trimming is quicker than looking
        return True
    following = bounds.searchsorted(doubtful, side="right")
    return bool(((bounds[following - 1] == doubtful) | (bounds[following] == doubtful + 1)).any())


def emptied(cells: pa.Array, where: pa.Array) -> pa.Array:
    """The cells, with nulls at these places. Older Arrows' `if_else` garbles a slice of text."""
    return cells.filter(pc.if_else(where, None, True), null_selection_behavior="emit_null")
