"""`inspect`, and the page that it returns."""

import json
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path

import jinja2
from plotly.offline import get_plotlyjs

from hooked_tabular.data.files.written import Written
from hooked_tabular.data.table import Table
from hooked_tabular.errors import InputError, TooLargeError
from hooked_tabular.influence.ensemble import ensemble_of
from hooked_tabular.inspection.causes import by_interest
from hooked_tabular.inspection.content import Content
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.plots.style import PALETTE
from hooked_tabular.system.pages import Page
from hooked_tabular.system.storage import check_own

MOST_BYTES = 9_500_000
DEFAULT_ROWS, MOST_COLUMNS = 12, 100
CLASS_COLOURS = (*PALETTE, "#882255", "#999933", "#332288")
"""As many as the classes that a row shows."""
MARK = '<!doctype html>\n<meta name="generator" content="hooked_tabular inspect">'
"""How a page of ours begins."""

TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)


def check_replaceable(path: Path) -> None:
    check_own(path, MARK.encode(), "a page of this kind")


@dataclass(frozen=True, repr=False)
class Inspection(Page):
    """A self-contained page. A notebook displays it, and `save(path)` writes it."""

    mark: str = MARK


def inspect(
    model: HookedTabularTransformer,
    table: Table,
    rows: Iterable[Hashable] | None = None,
    title: str | None = None,
    progress: bool = True,
) -> Inspection:
    """A page on which to pick a test row, and see why the model predicts what it does.

    It shows the context rows and the columns that push for and against the prediction. A second
    view has each head's attention, and the prediction at each depth. Hooks attached to the model
    apply, to these test rows alone.

    Args:
        rows: The ids of the test rows to offer. By default 12: the most confidently wrong, and
            then the least sure. Each costs about ten passes.
        title: The page's heading.
    """
    return page_of(model, table, rows, title, progress, None)


def page_of(
    model: HookedTabularTransformer,
    table: Table,
    rows: Iterable[Hashable] | None,
    title: str | None,
    progress: bool,
    written: Written | None,
) -> Inspection:
    """`inspect`, with the text of the table's file if there is one."""
    if not isinstance(table, Table):
        raise InputError(f"The page shows cells, so it needs a Table, not {type(table).__name__}.")
    ensemble = ensemble_of(model, table)
    places = (
        by_interest(ensemble)[:DEFAULT_ROWS].tolist()
        if rows is None
        else ensemble.test_places(rows)
    )
    content = Content(ensemble.with_test_rows(places), written, progress)
    scope = {"n_test": len(ensemble.test_ids), "chosen": rows is not None}
    n_rows, n_columns = len(places), min(len(table.columns), MOST_COLUMNS)
    while n_columns:
        data = json.dumps(content.data(n_rows, n_columns) | scope, separators=(",", ":"))
        page = TEMPLATES.get_template("page.html").render(
            mark=MARK,
            title=title or "Why this prediction?",
            palette=CLASS_COLOURS,
            library=get_plotlyjs(),
            data=data.replace("<", r"\u003c"),  # so that no text can end the script
        )
        if len(page.encode()) <= MOST_BYTES:
            return Inspection(page)
        if rows is None and n_rows > 1:
            n_rows = n_rows * 2 // 3
        else:
            n_columns //= 2
    raise TooLargeError(f"{n_rows} test rows do not fit in a page of 10 MB. Choose fewer rows.")
