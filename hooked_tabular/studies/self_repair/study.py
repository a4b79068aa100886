"""Running the study from tables to report."""

import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import pandas as pd
from tqdm.auto import tqdm

from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.table import Table
from hooked_tabular.errors import DroppedColumnsWarning, InputError
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.studies import output
from hooked_tabular.studies.self_repair import report
from hooked_tabular.studies.self_repair.measure import Settings, choose_donors, measure, skill
from hooked_tabular.studies.self_repair.verdict import Verdict
from hooked_tabular.studies.tables import sample_tables, table_hash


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
    """Measure each table with donors from the others, and write the results to the folder `out`.

    A lone table gets its donors from the tables that scikit-learn ships.
    """
    settings = settings or Settings()
    if not tables:
        raise InputError("The study needs at least one table.")
    if model.hooked:
        raise InputError("The model has hooks attached, which a study's record could not describe.")
    pool = dict(tables)
    if len(tables) == 1:
        samples = sample_tables(model.cfg.task, seed=settings.seed)
        pool = {f"scikit-learn/{name}": table for name, table in samples.items()} | pool
    encoded = {name: _encode(model, name, table) for name, table in pool.items()}
    donors = {name: choose_donors(name, list(pool), settings) for name in tables}

    identity = {
        "study": "self-repair",
        "model": output.describe_model(model),
        "settings": asdict(settings),
        "tables": {name: table_hash(table) for name, table in pool.items()},
    }
    model_name = model_name or model.cfg.family
    notes = {"model_name": model_name, "donors": donors, **output.describe_environment(model)}
    folder = output.OutputFolder(Path(out), identity, notes)

    lines, facts = {}, []
    cost = {name: encoded[name].x.numel() for name in tables}
    bar_format = "{desc}{percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    with tqdm(total=sum(cost.values()), bar_format=bar_format, disable=not progress) as bar:
        for number, name in enumerate(tables, start=1):
            bar.set_description(f"{name} ({number} of {len(tables)})")
            inputs, sources = encoded[name], {donor: encoded[donor] for donor in donors[name]}
            try:
                lines[name] = measure(model, inputs, sources, settings)
            except InputError as error:
                raise InputError(f"{name}: {error}") from None
            facts.append(
                report.TableFacts(
                    name, model.layouts(inputs)["blocks"], len(sources), *skill(model, inputs)
                )
            )
            bar.update(cost[name])
    by_donor = pd.concat(lines, names=["table"]).reset_index("table").reset_index(drop=True)
    return Study(*report.write(folder, by_donor, facts, model, model_name, settings))


def _encode(model: HookedTabularTransformer, name: str, table: Table) -> Inputs:
    """Every table is checked before any is measured. The report lists dropped columns."""
    try:
        if table.y_test is None:
            raise InputError("The study needs the test rows' labels: give the table a y_test.")
        with warnings.catch_warnings(action="ignore", category=DroppedColumnsWarning):
            return model.encode(table)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
