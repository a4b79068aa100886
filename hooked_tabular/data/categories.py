"""Categories as their ranks among the context's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real

import numpy as np
import pandas as pd
from jaxtyping import Float

from hooked_tabular.data import words
from hooked_tabular.data.options import option
from hooked_tabular.errors import InputError, some

SHORTEST_WORD = 3
"""In shorter codes, such as the genotypes "AA" and "Aa", letter case may carry the meaning."""
FEWEST_UNSEEN = 3


@dataclass(frozen=True, eq=False)
class CategoryCoder:
    codes: dict[Hashable, int]
    """For each value in the context. Spellings of one category share a code."""
    spell: Callable[[Hashable], str]
    unknown: float
    """The code of a missing category, or of one that the context does not have."""
    share_alone: float
    """The share of context cells whose category no other has. As many new cells will be unseen."""
    merged: tuple[Hashable, ...]
    """Values that count as one although they differ in letter case."""

    @classmethod
    def fit(cls, context: pd.Series, named: bool, unknown: float) -> CategoryCoder | None:
        """None for ids and free text. A column that the user `named` keeps its letter case."""
        # Only a declared order counts: otherwise equal data would encode differently by dtype.
        ordered = isinstance(context.dtype, pd.CategoricalDtype) and context.dtype.ordered
        places, values = pd.factorize(
            context.array if ordered else context.astype(object).to_numpy(), sort=True
        )
        counts = dict(zip(values, np.bincount(places[places >= 0]).tolist(), strict=True))
        spell = words.spelling if named or ordered else words.folded
        groups = defaultdict(list)
        for value in counts:
            groups[spell(value)].append(value)
        n_alone = sum(sum(map(counts.__getitem__, group)) == 1 for group in groups.values())
        n_filled = sum(counts.values())
        if n_alone > max(words.MOST_CODES, n_filled / 2):
            return None
        # A category ranks as its commonest spelling does, so a few slips change no code.
        rank = {value: i for i, value in enumerate(counts)}
        ranked = sorted(groups.values(), key=lambda group: rank[max(group, key=counts.__getitem__)])
        merged = [v for group in ranked if len(set(map(words.spelling, group))) > 1 for v in group]
        if merged and max(sum(map(str.isalpha, str(value))) for value in merged) < SHORTEST_WORD:
            raise InputError(
                f"The column {context.name!r} has the codes {some(merged)}, which differ only in "
                "letter case. Correct them, or keep them apart with "
                f"{option('categorical', context.name)}."
            )
        codes = {value: code for code, group in enumerate(ranked) for value in group}
        return cls(codes, spell, unknown, n_alone / max(n_filled, 1), tuple(merged))

    def __call__(self, column: pd.Series) -> Float[np.ndarray, " row"]:
        places, values = column.array.factorize()
        codes = [self.codes.get(value, -1) for value in values]
        if -1 in codes:
            find = self._finder()
            codes = [find(v) if code < 0 else code for v, code in zip(values, codes, strict=True)]
        found = np.array([*codes, -1])[places]
        if -1 in codes:
            self._refuse_mostly_unseen(column[(found < 0) & (places >= 0)], (places >= 0).sum())
        return np.where(found < 0, self.unknown, found)

    def _finder(self) -> Callable[[Hashable], int]:
        """Finds a value in another spelling or type, as 4109 for "04109"."""
        by_spelling = {self.spell(value): code for value, code in self.codes.items()}
        by_number = defaultdict(set)
        for value, code in self.codes.items():
            by_number[isinstance(value, str), _number(value)].add(code)

        def find(value: Hashable) -> int:
            if (code := by_spelling.get(self.spell(value))) is not None:
                return code
            number = _number(value)
            equal = by_number.get((not isinstance(value, str), number), set())
            return min(equal) if number is not None and len(equal) == 1 else -1

        return find

    def _refuse_mostly_unseen(self, unseen: pd.Series, n_filled: int) -> None:
        """Most of the cells, and clearly more than the context's rare categories would explain."""
        most = np.clip(self.share_alone + 0.25, 0.5, 0.75) * n_filled
        if len(unseen) >= FEWEST_UNSEEN and len(unseen) > most:
            raise InputError(
                f"In the column {unseen.name!r}, {len(unseen)} of {n_filled} cells hold what no "
                f"context row does, such as {some(unseen.unique(), 3)}; the context has "
                f"{some(self.codes, 3)}. The model would see them as gaps. Write them as the "
                "context does, turn the column into numbers, or pass "
                f"{option('drop', unseen.name)}."
            )


def _number(value: Hashable) -> float | None:
    if isinstance(value, str | Real):
        with suppress(ValueError, OverflowError):
            return float(value)
    return None
