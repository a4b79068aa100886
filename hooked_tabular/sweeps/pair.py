"""Clean tables and their corrupt ones, aligned position by position."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple

from hooked_tabular.corruptions import Hooked
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.table import Table
from hooked_tabular.errors import InputError, some
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.sweeps.tables import by_name

Side = Table | Inputs | Hooked


class Pair(NamedTuple):
    """A clean table and a corrupt one, encoded alike, each with the hooks that it is run with."""

    clean: Hooked
    corrupt: Hooked

    @classmethod
    def of(cls, model: HookedTabularTransformer, clean: Side, corrupt: Side | Callable) -> "Pair":
        """A function in place of `corrupt` makes it from `clean`."""
        if not isinstance(clean, Hooked):
            clean = Hooked(clean, ())
        made = corrupt(clean.table) if callable(corrupt) else corrupt
        other = made if isinstance(made, Hooked) else Hooked(made, ())
        inputs = model.encode(clean.table).single()
        aligned = _aligned(model, other.table, inputs)
        return cls(replace(clean, table=inputs), replace(other, table=aligned))


def paired(clean: Any, corrupt: Any) -> tuple[Any, Any] | dict[Hashable, tuple[Any, Any]]:
    """One clean table with its corrupt one, or by name each of many with theirs."""
    cleans, corrupts = by_name(clean), by_name(corrupt)
    if corrupts is None:
        if cleans is None:
            return clean, corrupt
        if not callable(corrupt):
            raise InputError(
                f"There are {len(cleans)} clean tables and one corrupt table. Give one for each, "
                "or a function that corrupts a table, such as corruptions.shuffle_labels."
            )
        return {name: (table, corrupt) for name, table in cleans.items()}
    cleans = dict.fromkeys(corrupts, clean) if cleans is None else cleans
    if cleans.keys() != corrupts.keys():
        raise InputError(
            f"Each clean table needs its corrupt one. The clean ones are {some(cleans)}, and the "
            f"corrupt ones {some(corrupts)}."
        )
    return {name: (table, corrupts[name]) for name, table in cleans.items()}


def _aligned(model: HookedTabularTransformer, table: Table | Inputs, clean: Inputs) -> Inputs:
    if isinstance(table, Table) and clean.encoding is not None:
        ignored = [
            c
            for c in clean.encoding.constant
            if c in table.columns and table.X_context[c].nunique() > 1
        ]
        if ignored:
            raise InputError(
                f"The columns {some(ignored)} vary in the corrupt context, but the clean one drops "
                "them as constant, so the two runs' tokens would not match."
            )
    corrupt = model.encode(table, like=clean).single()
    if corrupt.columns != clean.columns:
        odd = [
            c
            for pair in zip_longest(clean.columns, corrupt.columns)
            if pair[0] != pair[1]
            for c in pair
        ]
        odd = [column for column in dict.fromkeys(odd) if column is not None]
        raise InputError(f"The clean and corrupt inputs differ in the columns {some(odd)}.")
    dropped = [{*model.layouts(inputs)["blocks"].dropped_columns} for inputs in (clean, corrupt)]
    if dropped[0] != dropped[1]:
        raise InputError(
            f"The columns {some(dropped[0] ^ dropped[1])} are constant in one of the two runs, "
            "and this network leaves such columns out, so their tokens would not match."
        )
    sizes = [
        f"{inputs.n_context} context and {inputs.n_test} test rows" for inputs in (clean, corrupt)
    ]
    if sizes[0] != sizes[1]:
        raise InputError(f"The clean table has {sizes[0]}, and the corrupt one {sizes[1]}.")
    classes = [inputs.classes[0].tolist() for inputs in (clean, corrupt)]
    if model.cfg.task == "classification" and classes[0] != classes[1]:
        raise InputError(
            f"The clean context has the classes {classes[0]} and the corrupt one {classes[1]}, "
            "so their logits would not match."
        )
    return corrupt
