"""Running the study from tables to report."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import pandas as pd

from hooked_tabular.data.table import Table
from hooked_tabular.errors import InputError
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.studies import output
from hooked_tabular.studies.self_repair import report
from hooked_tabular.studies.self_repair.measure import Settings, measure, skill
from hooked_tabular.studies.self_repair.verdict import Verdict
from hooked_tabular.studies.tables import Pool


@dataclass(frozen=True)
class Study:
    effects: pd.DataFrame
    """One line per table and unit, as in `effects.csv`."""
    verdict: Verdict
    report: Path


def run(
    model: HookedTabularTransformer,
    tables: Mapping[str, Table],
    out: str | Path,
    settings: Settings | None = None,
    model_name: str | None = None,
    progress: bool = True,
) -> Study:
    """Measure each table with donors from the others, and write the results to the folder `out`."""
    settings = settings or Settings()
    pool = Pool(model, tables, settings.n_donors, settings.seed)
    folder = output.open_run(out, "self-repair", model, model_name, asdict(settings), pool)
    lines, facts = {}, []
    for name, inputs, donors in pool.each(progress):
        try:
            lines[name] = measure(model, inputs, donors, settings)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        layout = model.layouts(inputs)["blocks"]
        facts.append(report.TableFacts(name, layout, len(donors), *skill(model, inputs)))
    by_donor = pd.concat(lines, names=["table"]).reset_index("table").reset_index(drop=True)
    return Study(*report.write(folder, by_donor, facts, model, settings))
