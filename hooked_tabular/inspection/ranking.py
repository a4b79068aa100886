"""A table's context rows by their influence on its test score, as a spreadsheet."""

from pathlib import Path

import numpy as np
import pandas as pd

from hooked_tabular import influence, metrics
from hooked_tabular.data.files.written import Written
from hooked_tabular.data.table import Table
from hooked_tabular.inspection.cells import Cells, text
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.system import spreadsheets
from hooked_tabular.system.storage import check_own, replacing

MARK = "influence on the test score,exact,row,".encode("utf-8-sig")
"""How such a file begins. Without the byte order mark, Excel would garble letters beyond ASCII."""
N_PRINTED = 5


def check_replaceable(path: Path) -> None:
    check_own(path, MARK, "a list of influences")


class Ranking:
    """The score is the test labels' mean probability, or a regressor's negative squared error.

    Test labels are as noisy as the context's, so their log-probability would reward that noise.
    """

    def __init__(
        self, model: HookedTabularTransformer, table: Table, written: Written | None, confirm: int
    ) -> None:
        metric = metrics.probability if model.cfg.task == "classification" else None
        self.table, self.result = (
            table,
            influence.rows(model, table, metric=metric, confirm=confirm),
        )
        order = np.argsort(self.result.to_numpy(), kind="stable")
        cells = Cells(table.X_context, table.y_context, written)
        rows = pd.DataFrame(cells.records(order.tolist(), len(table.columns)))
        own = {
            "influence on the test score": self.result.to_numpy()[order],
            "exact": self.result["exact"].to_numpy()[order],
            "row": rows["id"],
            **({} if written is None else {"line": rows["line"]}),
        }
        labels = rows["label"].rename(text(table.y_context.name))
        self.rows = pd.concat([pd.DataFrame(own), labels], axis=1)
        self.cells = pd.DataFrame(rows["cells"].tolist(), columns=list(map(text, table.columns)))

    def save(self, path: Path) -> None:
        check_replaceable(path)
        with replacing(path) as unfinished:
            content = spreadsheets.to_csv(pd.concat([self.rows, self.cells], axis=1))
            unfinished.write_bytes(content.encode("utf-8-sig"))

    def summary(self, n_in_file: int) -> str:
        """For the terminal."""
        result, n_test = self.result, len(self.table.X_test)
        score = result.attrs["long_name"].removeprefix("influence on the ")
        lines = [
            f"The score is the mean {score} of {n_test:,} test rows: {result['score'].item():.4g}.",
            f"Ranked are the {len(self.rows):,} context rows, of the file's {n_in_file:,}. "
            "Another --seed draws others.",
        ]
        if "error" in result.coords and np.isfinite(error := result["error"].item()):
            n_exact = int(result["exact"].sum())
            lines.append(
                f"The {n_exact} largest are exact; the gradient was {error:.0%} off there."
            )
        first = self.rows.head(N_PRINTED).to_string(index=False, float_format="{:+.3g}".format)
        return "\n".join([*lines, "The most harmful:", first])
