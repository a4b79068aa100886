"""From an analysis of one table to the same analysis of many, here or on a Dask cluster."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.table import Table
from hooked_tabular.errors import InputError, naming
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.sweeps.stacking import Labelled, stack
from hooked_tabular.system import cluster
from hooked_tabular.system.progress import progress_bar

if TYPE_CHECKING:
    from distributed import Client

Tables = Table | Inputs | Iterable[Table | Inputs] | Mapping[Any, Table | Inputs]
Result = TypeVar("Result")


def over_tables(
    analysis: Callable[[HookedTabularTransformer, Inputs], Labelled],
    model: HookedTabularTransformer,
    tables: Tables,
    client: Client | None = None,
    progress: bool = True,
) -> Labelled:
    """`analysis(model, inputs)` on one table, or on a list or dict along a `table` dimension.

    Every table is encoded before any is run, so a bad one is refused at once. Where the tables'
    rows, tokens or classes differ, the result has them all, with NaN where a table has none.
    """
    named = by_name(tables)
    if named is None:
        return alone(analysis, model, model.encode(tables).single(), client)  # type: ignore[arg-type]
    return stack(dict(each(analysis, model, encode_all(model, named), client, progress)), "table")


def by_name(tables: Any) -> dict[Hashable, Any] | None:
    """Many tables under their keys or their places in the list; None for anything else."""
    is_data = isinstance(tables, str) or hasattr(tables, "shape")
    if is_data or not isinstance(tables, Iterable):
        return None
    named = dict(tables.items() if isinstance(tables, Mapping) else enumerate(tables))
    if not named:
        raise InputError("Expected one or more tables.")
    return named


def encode_all(model: HookedTabularTransformer, tables: Tables) -> dict[Hashable, Inputs]:
    """The tables encoded, under their keys or their places in the list."""
    named = by_name(tables) or {0: tables}
    return dict(each(lambda _, table: model.encode(table).single(), model, named))


def each(
    work: Callable[[HookedTabularTransformer, Any], Result],
    model: HookedTabularTransformer,
    named: Mapping[Hashable, Any],
    client: Client | None = None,
    progress: bool = False,
) -> Iterator[tuple[Hashable, Result]]:
    """Each name with what `work` makes of its item, in order. An error names its table."""
    results = cluster.spread(partial(_named, work), model, named.items(), client)
    with progress_bar(len(named), "tables", progress) as bar:
        for name, result in zip(named, results, strict=True):
            yield name, result
            bar.update()


def alone(
    work: Callable[[HookedTabularTransformer, Any], Result],
    model: HookedTabularTransformer,
    item: Any,
    client: Client | None,
) -> Result:
    [result] = cluster.spread(work, model, [item], client)
    return result


def _named(work: Callable[..., Result], model: object, item: tuple[Hashable, Any]) -> Result:
    with naming(f"Table {item[0]!r}"):
        return work(model, item[1])
