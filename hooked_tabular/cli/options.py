"""The options that several commands share."""

import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass, is_dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any

import typer

Out = Annotated[Path, typer.Option(help="The folder for the report and the results.")]
Model = Annotated[
    str | None, typer.Option(help="A model's name or path.", show_default="a bundled one")
]
TaskOption = Annotated[
    str | None,
    typer.Option(
        help="classification or regression.", show_default="the model's, or by the target"
    ),
]
Seed = Annotated[int, typer.Option(min=0, max=2**31, help="Seeds every random draw.")]
Device = Annotated[str | None, typer.Option(help="A torch device.", show_default="CUDA if present")]

_rows = partial(typer.Option, rich_help_panel="Tables")
_file = partial(typer.Option, rich_help_panel="Files that could be read in two ways")
_cluster = partial(typer.Option, rich_help_panel="Dask")


@dataclass
class Reading:
    """The arguments of `Table.from_file`."""

    target: Annotated[
        list[str] | None,
        _rows(help="The column to predict. Repeat it if files differ.", show_default="the last"),
    ] = None
    n_context: Annotated[
        int | None, _rows(min=2, help="Most context rows.", show_default="1000")
    ] = None
    n_test: Annotated[int | None, _rows(min=1, help="Most test rows.", show_default="500")] = None
    categorical: Annotated[
        list[str] | None, _rows(help="A column to read as categories. Repeatable.")
    ] = None
    drop: Annotated[list[str] | None, _rows(help="A column to leave out. Repeatable.")] = None
    drop_missing_target: Annotated[
        bool, _rows("--drop-missing-target", help="Leave out the rows that have no target.")
    ] = False
    separator: Annotated[str | None, _file(help='One character, or "tab".')] = None
    decimal: Annotated[str | None, _file(help="The decimal mark: . or ,")] = None
    header_line: Annotated[int | None, _file(min=1, help="The line that names the columns.")] = None
    no_header: Annotated[bool, _file("--no-header", help="The first line is data.")] = False
    row_names: Annotated[bool, _file("--row-names", help="Each line starts with one.")] = False
    skip_footer: Annotated[int | None, _file(min=0, help="Lines at the end to leave out.")] = None
    missing: Annotated[list[str] | None, _file(help="Marks a missing cell. Repeatable.")] = None
    date_format: Annotated[str | None, _file(help="Such as %d/%m/%Y.")] = None
    sheet: Annotated[str | None, _file(help="The name of a workbook's sheet.")] = None
    member: Annotated[str | None, _file(help="The name of a file in a zip archive.")] = None
    encoding: Annotated[str | None, _file(help="Such as cp1251.")] = None

    def given(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in asdict(self).items()
            if value is not None and value is not False
        }


@dataclass
class Cluster:
    workers: Annotated[int | None, _cluster(min=1, help="Start this many local workers.")] = None
    scheduler: Annotated[str | None, _cluster(help="The address of a running scheduler.")] = None


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Spread each parameter that is a dataclass into an option for each of its fields."""
    own = inspect.signature(command).parameters
    groups = {
        name: inspect.signature(p.annotation).parameters
        for name, p in own.items()
        if isinstance(p.annotation, type) and is_dataclass(p.annotation)
    }
    spread = [p for name in own for p in groups.get(name, {name: own[name]}).values()]

    @wraps(command)
    def run(**values: Any) -> None:
        for name, fields in groups.items():
            values[name] = own[name].annotation(**{field: values.pop(field) for field in fields})
        command(**values)

    keywords = [p.replace(kind=p.KEYWORD_ONLY) for p in spread]
    run.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in spread}
    return run
