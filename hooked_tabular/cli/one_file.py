"""What the commands that take one file share: its table, its model and its own text."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Annotated

import typer

from hooked_tabular.cli.options import Reading
from hooked_tabular.cli.studies import set_up
from hooked_tabular.errors import InputError, naming, some

File = Annotated[Path, typer.Argument(help="A CSV, ARFF, Parquet or Excel file.", dir_okay=False)]


class OneFile:
    def __init__(
        self,
        path: Path,
        reading: Reading,
        model: str | None,
        task: str | None,
        seed: int,
        device: str | None,
    ) -> None:
        from hooked_tabular.data import files
        from hooked_tabular.data.files.written import written

        [self.subject], tables = set_up(
            [path], [], reading, [model] if model else [], task, seed, device
        )
        [(self.name, table)] = tables.items()
        given, path = reading.given(), path.expanduser()
        names = given.keys() & {field.name for field in fields(files.ReadOptions)}
        options = files.ReadOptions(**{name: given[name] for name in names})
        with naming(path):
            if isinstance(table, Exception):
                raise table
            self.table, as_text = table, [*(reading.categorical or ()), *(reading.drop or ())]
            self.frame = files.read(path, as_text, options)
            unique = self.frame.index.is_unique
            self.written = written(path, options, self.frame.index) if unique else None

    def hold_out(self, typed: Sequence[str]) -> list[Hashable]:
        """The ids that were typed. Any of those rows that is not a test row becomes one."""
        from hooked_tabular.data.table import Table

        table, known = self.table, {str(row): row for row in self.frame.index}
        words = [w.strip() for one in typed for w in ([one] if one in known else one.split(","))]
        if unknown := [word for word in words if word not in known]:
            raise InputError(
                f"--rows names {some(unknown)}, and the file's rows are {some(self.frame.index)}."
            )
        ids = list(dict.fromkeys(known[word] for word in words))
        if not set(ids) <= set(table.X_test.index):
            kept, rows = ~table.X_context.index.isin(ids), self.frame.loc[ids]
            labels = rows[table.y_context.name]
            self.table = Table(
                *(table.X_context[kept], table.y_context[kept]),
                *(rows[list(table.columns)], labels if labels.notna().all() else None),
                categorical=table.categorical,
            )
        return ids
