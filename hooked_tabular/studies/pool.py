"""The tables that a study can use, each with its donors."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np
import pandas as pd

from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.table import Table
from hooked_tabular.errors import (
    ColumnsWarning,
    DroppedColumnsWarning,
    HookedTabularError,
    InputError,
    LeftOutWarning,
    naming,
)
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.studies.subjects import Subject
from hooked_tabular.studies.tables import NamedTables, sample_tables
from hooked_tabular.system import checksums


class Pool:
    """Every table is checked before any is measured, so that a bad one is nobody's donor.

    One that any of the models cannot take is left out for all, which keeps them comparable. A lone
    table gets its donors from the tables that scikit-learn ships.
    """

    def __init__(
        self, subjects: Sequence[Subject], tables: NamedTables, n_donors: int, seed: int, here: bool
    ) -> None:
        """`here` says whether the tables will run in this process, and so must fit in it."""
        if not tables:
            raise InputError("The study needs at least one table.")
        self.left_out = {name: str(t) for name, t in tables.items() if isinstance(t, Exception)}
        own = {name: table for name, table in tables.items() if not isinstance(table, Exception)}
        self.encoded: dict[str, dict[str, str]] = {subject.key: {} for subject in subjects}
        """For each model, the hash of each table as that model sees it."""
        for subject in reversed(subjects):  # the last is still loaded, and the first is needed next
            for name, table in tuple(own.items()):
                if reason := _unusable(subject.load(), table, here):
                    self.left_out[name] = f"{subject.name}: {reason}" if subjects[1:] else reason
                    del own[name]
                else:
                    self.encoded[subject.key][name] = encoded_hash(subject.load(), table)
                    if subject is subjects[0]:
                        _warn_about(subject.load(), name, table)
        report_left_out(self.left_out, bool(own))
        samples = sample_tables(subjects[0].cfg.task, seed=seed) if len(own) == 1 else {}
        samples = {f"scikit-learn/{name}": table for name, table in samples.items()}
        for subject, (name, table) in product(reversed(subjects), tuple(samples.items())):
            if _unusable(subject.load(), table, here):  # too many classes or columns for it
                samples.pop(name, None)
            else:
                self.encoded[subject.key].setdefault(name, encoded_hash(subject.load(), table))
        if len(own) == 1 and not samples:
            raise InputError("The model takes none of scikit-learn's tables: give it a second one.")
        self.tables = samples | own
        self.hashes = {name: table_hash(table) for name, table in self.tables.items()}
        self.donors = {name: choose_donors(name, list(self.tables), n_donors, seed) for name in own}

    def cost(self, name: str) -> int:
        return self.tables[name].X_context.size + self.tables[name].X_test.size


def report_left_out(reasons: Mapping[str, str], any_left: bool) -> None:
    lines = [f"{name}: {reason}" for name, reason in reasons.items()]
    if not any_left:
        raise InputError("\n".join(["No table can be used.", *lines] if lines[1:] else lines))
    for line in lines:
        warnings.warn(f"Left out {line}", LeftOutWarning, stacklevel=3)


def encode(model: HookedTabularTransformer, table: Table) -> Inputs:
    """Without warnings about columns, which the pool gives once for each table."""
    with warnings.catch_warnings(action="ignore", category=ColumnsWarning):
        return model.encode(table)


def facts(model: HookedTabularTransformer, table: Table, inputs: Inputs) -> dict[str, object]:
    """What a report says about a table."""
    return {
        "n_context": inputs.n_context,
        "n_test": inputs.n_test,
        "n_columns": len(table.columns),
        "target": str(table.y_context.name or ""),
        "dropped": list(map(str, model.layouts(inputs)["blocks"].dropped_columns)),
    }


def _warn_about(model: HookedTabularTransformer, name: str, table: Table) -> None:
    """The report lists dropped columns, so they need no warning."""
    quiet = warnings.catch_warnings(action="ignore", category=DroppedColumnsWarning)
    with quiet, naming(f"Table {name!r}"):
        model.encode(table)


def _unusable(model: HookedTabularTransformer, table: Table, here: bool) -> str | None:
    if not isinstance(table, Table):
        raise InputError(f"A study takes Tables, not a {type(table).__name__}.")
    if table.y_test is None:
        return "The study needs the test rows' labels: give the table a y_test."
    try:
        layouts = model.layouts(encode(model, table))
        if here:
            model.require_memory(layouts)
    except HookedTabularError as error:
        return str(error)
    return None


def table_hash(table: Table) -> str:
    """SHA-256 of the rows that were drawn, with their column names."""
    digest = hashlib.sha256(repr((table.columns, table.categorical)).encode())
    for part in (table.X_context, table.y_context, table.X_test, table.y_test):
        if part is not None:
            digest.update(pd.util.hash_pandas_object(part).to_numpy().tobytes())
    return digest.hexdigest()


def encoded_hash(model: HookedTabularTransformer, table: Table) -> str:
    """Of all that a study takes from a table. Column types and category orders show only here."""
    inputs = encode(model, table)
    assert inputs.y_test is not None
    described = [table_hash(table), list(map(int, inputs.categorical)), facts(model, table, inputs)]
    tensors = {"x": inputs.x, "y_context": inputs.y_context, "y_test": inputs.y_test}
    return checksums.of_content(described, tensors)


def choose_donors(name: str, pool: Sequence[str], n_donors: int, seed: int) -> list[str]:
    """Up to `n_donors` of the other tables, whatever order they were given in."""
    others = sorted(other for other in pool if other != name)
    order = np.random.RandomState(seed).permutation(len(others))
    return [others[i] for i in sorted(order[:n_donors])]
