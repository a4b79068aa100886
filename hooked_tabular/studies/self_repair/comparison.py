"""The report that sets several models side by side."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from hooked_tabular import plots
from hooked_tabular.studies.output import OutputFolder
from hooked_tabular.studies.self_repair.measure import Settings
from hooked_tabular.studies.self_repair.published import PUBLISHED
from hooked_tabular.studies.self_repair.report import MAIN, WRITES, Study
from hooked_tabular.studies.self_repair.statistics import REGIONS


def write(
    folder: OutputFolder, studies: Mapping[str, Study], left_out: dict[str, str], settings: Settings
) -> Path:
    effects = pd.concat({name: study.effects for name, study in studies.items()}, names=["model"])
    folder.write_csv("effects.csv", effects.reset_index("model"))
    main = {name: study.summaries[MAIN] for name, study in studies.items()}
    points = {name: summary.points for name, summary in main.items()}
    figures = {
        "scatter": plots.effects_scatter(points, settings.threshold),
        "regions": plots.shares({name: summary.shares for name, summary in main.items()}),
    }
    return folder.write_report(
        "self_repair_comparison.html",
        settings=settings,
        studies=studies,
        variants=[MAIN, WRITES] if settings.unit == "layer" else [MAIN],
        images={name: folder.write_figure(f"{name}.png", fig) for name, fig in figures.items()},
        regions=REGIONS,
        published=PUBLISHED,
        left_out=left_out,
    )
