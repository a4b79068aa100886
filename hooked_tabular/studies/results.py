"""A study's result files, held in memory until all are made: tables, figures and the report."""

import base64
import io
from typing import Any

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from hooked_tabular.studies import intervals, wording
from hooked_tabular.system import spreadsheets

REPORT = "report.html"

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("hooked_tabular.studies"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters |= {"number": wording.number, "counted": wording.counted}
TEMPLATES.globals["min_repeats"] = intervals.MIN_REPEATS


class Files(dict[str, bytes]):
    """Each file's content, by its name."""

    def add_csv(self, name: str, frame: pd.DataFrame) -> None:
        self[f"{name}.csv"] = spreadsheets.to_csv(frame).encode()

    def add_report(self, template: str, figures: dict[str, Figure], **values: Any) -> None:
        """The template gets each figure in `images` as a data address, so it needs no file."""
        images = {}
        for name, figure in figures.items():
            buffer = io.BytesIO()
            figure.savefig(buffer, format="png", dpi=130)
            self[f"{name}.png"] = buffer.getvalue()
            images[name] = "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
        self[REPORT] = TEMPLATES.get_template(template).render(values, images=images).encode()
