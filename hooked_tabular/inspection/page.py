"""`inspect`, and the page that it returns."""

import json
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path

import jinja2
from plotly.offline import get_plotlyjs

from hooked_tabular.data.table import Table
from hooked_tabular.errors import InputError, TooLargeError
from hooked_tabular.inspection.measure import Measures
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.plots.style import PALETTE
from hooked_tabular.system.storage import replacing, writing

MOST_BYTES = 9_500_000
MOST_ROWS, MOST_COLUMNS = 100, 100
MARK = '<!doctype html>\n<meta name="generator" content="hooked_tabular inspect">'
"""How a page of ours begins."""

TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)


@dataclass(frozen=True, repr=False)
class Inspection:
    """A self-contained page. A notebook displays it, and `save` writes it."""

    html: str

    def save(self, path: str | Path) -> Path:
        """It replaces an earlier page of this kind, and no other file."""
        path = Path(path).expanduser()
        with writing(path):
            if path.exists() and not path.read_bytes().startswith(MARK.encode()):
                raise InputError(f"{path} exists, and is not a page of this kind. Choose another.")
        with replacing(path) as unfinished:
            unfinished.write_bytes(self.html.encode())
        return path

    def __repr__(self) -> str:
        return f"Inspection({len(self.html) / 1e6:.1f} MB; save it to view it in a browser)"

    def _repr_html_(self) -> str:
        # Only these two characters matter in an attribute, and more escapes would swell the page.
        page = self.html.replace("&", "&amp;").replace('"', "&quot;")
        style = "width: 100%; height: 1000px; border: 0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'


def inspect(
    model: HookedTabularTransformer,
    table: Table,
    rows: Iterable[Hashable] | None = None,
    title: str | None = None,
) -> Inspection:
    """A page on which to pick a test row, a layer and a head, and see what the model does there.

    It shows the context rows that the row attends to, the columns that its label token reads, and
    its prediction at each depth. Hooks attached to the model apply, to these test rows alone.

    Args:
        rows: The ids of the test rows to offer. By default the first 100, or as many of them as
            keep the page under 10 MB.
        title: The page's heading.
    """
    if not isinstance(table, Table):
        raise InputError(f"The page shows cells, so it needs a Table, not {type(table).__name__}.")
    inputs = model.encode(table)
    places = range(min(inputs.n_test, MOST_ROWS)) if rows is None else inputs.test_places(rows)
    if not places:
        raise InputError("rows is empty.")
    measures, template = Measures(model, table, inputs, places), TEMPLATES.get_template("page.html")
    n_rows, n_columns = len(places), min(len(table.columns), MOST_COLUMNS)
    while n_columns:
        try:
            data = json.dumps(
                measures.data(n_rows, n_columns), separators=(",", ":"), allow_nan=False
            )
        except ValueError:
            raise InputError("The model's output is not finite on this table.") from None
        page = template.render(
            mark=MARK,
            title=title or f"Inside {model.cfg.family}",
            palette=PALETTE,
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
