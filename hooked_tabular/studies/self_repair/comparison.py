"""The report that sets several models side by side."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from hooked_tabular import plots
from hooked_tabular.studies.output import OutputFolder
from hooked_tabular.studies.results import Files
from hooked_tabular.studies.self_repair.measure import Settings
from hooked_tabular.studies.self_repair.report import BALANCED, GLOSSARY, MAIN, WRITES, Study


def write(
    folder: OutputFolder, studies: Mapping[str, Study], left_out: dict[str, str], settings: Settings
) -> Path:
    effects = pd.concat({name: study.effects for name, study in studies.items()}, names=["model"])
    files = Files()
    files.add_csv("effects", effects.reset_index("model"))
    main = {name: study.summaries[MAIN] for name, study in studies.items()}
    points = {name: summary.points for name, summary in main.items()}
    figures = {"scatter": plots.effects_scatter(points, settings.threshold)}
    if shares := {name: summary.shares for name, summary in main.items() if summary.n_tables}:
        figures["regions"] = plots.shares(shares)
    files.add_report(
        "self_repair_comparison.html",
        figures,
        settings=settings,
        studies=studies,
        variants=[MAIN, WRITES] if settings.unit == "layer" else [MAIN],
        classify=BALANCED in next(iter(studies.values())).summaries,
        points=pd.concat(points),
        left_out=left_out,
        **GLOSSARY,
    )
    producers = {
        f"{name}: {table}": producer
        for name, study in studies.items()
        for table, producer in study.producers.items()
    }
    return folder.publish(files, producers, left_out=left_out)
