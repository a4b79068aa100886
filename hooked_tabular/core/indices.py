"""The ways to pick places on an axis: by role, by position, and rows also by id."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor

from hooked_tabular.errors import InputError, check_choice, some

Indices = int | slice | Sequence[int] | np.ndarray | Tensor
Span = slice | list[int]


@dataclass(frozen=True)
class Positions:
    """Rows by their places on the row axis: thinking rows, then context rows, then test rows."""

    places: Indices
    """One position, or a list, slice or boolean mask of them."""


class Ids:
    """Rows by the table's own ids, as results label them. It takes one id, or a list of them."""

    def __init__(self, ids: Any) -> None:
        if not isinstance(ids, tuple) and hasattr(ids, "__array__"):
            ids = np.atleast_1d(ids.cpu() if isinstance(ids, Tensor) else ids)
        several = isinstance(ids, Iterable) and not isinstance(ids, str | tuple)
        self.ids: list[Hashable] = list(ids) if several else [ids]

    def __repr__(self) -> str:
        return f"Ids([{some(self.ids)}])"


Rows = Literal["thinking", "context", "test"] | Ids | Positions | Indices | None
Tokens = Literal["features", "label", "cls"] | Indices | None


def positions(
    argument: str, choice: str | Indices | None, roles: Mapping[str, Span], size: int
) -> Int[Tensor, " selected"]:
    """The positions that a role or an index picks on an axis of this size; never none."""
    if isinstance(choice, str):
        check_choice(argument, choice, roles)
        choice = roles[choice]
    index = choice.cpu().numpy() if isinstance(choice, Tensor) else choice
    try:
        picked = np.arange(size)[slice(None) if index is None else index,]
    except (IndexError, TypeError) as error:
        raise InputError(f"{argument}={choice!r} cannot index {size} {argument}: {error}") from None
    if picked.size == 0:
        raise InputError(f"{argument}={choice!r} selects nothing.")
    return torch.tensor(picked.reshape(-1), device="cpu")


def row_positions(rows: Rows, roles: Mapping[str, Span], ids: np.ndarray) -> Int[Tensor, " row"]:
    """`positions`, on an axis whose rows have these ids."""
    if isinstance(rows, Ids):
        return positions("rows", places_of(rows.ids, ids), {}, len(ids))
    if isinstance(rows, Positions):
        return positions("rows", rows.places, {}, len(ids))
    forms = "Write rows=Ids(…) for the table's own ids, or rows=Positions(…) for positions."
    try:
        picked = positions("rows", rows, roles, len(ids))
    except InputError as error:
        raise InputError(f"{str(error).rstrip('.')}. {forms}") from None
    numbers = np.ravel(rows.cpu() if isinstance(rows, Tensor) else np.array(rows))
    if numbers.dtype.kind in "iu":
        known = set(ids.tolist())
        for number, place in zip(numbers.tolist(), picked.tolist(), strict=True):
            if number in known and ids[place] != number:
                raise InputError(
                    f"In rows=, {number} is ambiguous: it is one row's id, and the position of "
                    f"the row whose id is {some([ids[place]])}. {forms}"
                )
    return picked


def places_of(wanted: Iterable[Hashable], ids: np.ndarray, what: str = "row") -> list[int]:
    """Where the rows with the wanted ids are. Each id must name exactly one."""
    index, places = pd.Index(ids, tupleize_cols=False), []
    for one in wanted:
        found = index.get_indexer_for(pd.Index([one], tupleize_cols=False))
        if (n_found := int((found >= 0).sum())) != 1:
            raise InputError(
                f"The id {some([one])} must name one {what}, and names {n_found}. "
                f"The ids are {some(ids)}."
            )
        places.append(int(found[0]))
    return places
