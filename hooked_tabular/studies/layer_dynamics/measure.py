"""The measurements on one table. Each yields lines of (experiment, panel, series, x, value)."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
import xarray as xr

from hooked_tabular import interventions, metrics, representations
from hooked_tabular.components.unembed import Output
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.table import Table
from hooked_tabular.lens import TunedLens
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.model.cache import ActivationCache
from hooked_tabular.studies import chance
from hooked_tabular.studies.pool import encode, facts

Line = tuple[str, str, str | int, int, float]

CLEAN, SKIPPED, REPEATED, SWAPPED = "clean", "skipped", "repeated", "swapped with the next"
NORM = "norm of the stream, over clean"
STREAM_COSINE, WRITE_COSINE = "cosine with the clean stream", "cosine with the clean write"
SEPARATION, RANK = "class separation", "effective rank"
FROM_DONOR = "resampled from a donor"


@dataclass(frozen=True)
class Settings:
    """The choices that a study's numbers depend on."""

    seed: int = 0
    """Seeds every random draw."""
    lens_tables: int = 200
    """The synthetic tables that the lens is tuned on."""
    lens_steps: int = 300
    """The steps that it is tuned for."""


def score_name(task: str) -> str:
    return f"median {'−error²' if task == 'regression' else 'margin'} over |clean|"


def measure_table(
    model: HookedTabularTransformer,
    table: Table,
    donors: dict[str, Table],
    lens: TunedLens,
    seed: int,
) -> dict[str, Any]:
    """All that the report needs of one table."""
    inputs = encode(model, table)
    runs, measures = TableRuns(model, inputs), representations.measure(model, inputs)
    _, donor = model.run_with_cache(encode(model, *donors.values()))
    parts = runs.schedules(), runs.recovery(lens, donor, seed), runs.distortion(donor, seed)
    return {
        "lines": [(*keys, float(value)) for *keys, value in chain(*parts, _by_depth(measures))],
        "similarity": measures[["cosine", "cka"]].to_dict(),
        "facts": facts(model, table, inputs) | chance.assess(model, inputs, runs.output, seed),
    }


class TableRuns:
    def __init__(self, model: HookedTabularTransformer, inputs: Inputs) -> None:
        self.model, self.inputs = model, inputs
        self.output, self.cache = model.run_with_cache(inputs)
        self._scorer = metrics.scorer(model, inputs)
        self._size = max(abs(self._median(self.output)), chance.SCORE_FLOOR)

    def schedules(self) -> Iterator[Line]:
        """Each layer left out, run twice, and exchanged with the next."""
        model, layout, n_layers = self.model, self.cache.layout, self.model.cfg.n_layers
        for i in range(n_layers):
            yield from self._scored("schedules", "", CLEAN, i, self.output)
            orders = {SKIPPED: [], REPEATED: [i, i]}
            rest = {name: [*order, *range(i + 1, n_layers)] for name, order in orders.items()}
            if i + 1 < n_layers:
                rest[SWAPPED] = [i + 1, i, *range(i + 2, n_layers)]
            for name, order in rest.items():
                resid = model.run_blocks(self.cache["resid_pre", i], layout, order)
                yield from self._scored("schedules", "", name, i, model.unembed(resid, layout))

    def recovery(self, lens: TunedLens, donor: ActivationCache, seed: int) -> Iterator[Line]:
        """The tuned lens at each depth after one layer's write is zeroed, or drawn from a donor."""
        hooks = {SKIPPED: interventions.ablate(), "resampled": interventions.ablate(donor, seed)}
        clean = lens(self.model, self.inputs)
        for name, hook in hooks.items():
            for depth, output in enumerate(clean):
                yield from self._scored("recovery", f", {name}", CLEAN, depth, output)
            for layer in range(self.model.cfg.n_layers):
                with self.model.hooks([(("write", layer), hook)]):
                    outputs = lens(self.model, self.inputs)
                for depth in range(layer, len(outputs)):
                    yield from self._scored("recovery", f", {name}", layer, depth, outputs[depth])

    def distortion(self, donor: ActivationCache, seed: int) -> Iterator[Line]:
        """How far each way of replacing a write takes the test rows' label tokens."""
        layout = self.cache.layout
        hooks = {
            SKIPPED: interventions.ablate(),
            FROM_DONOR: interventions.ablate(donor, seed),
            "resampled from this table": interventions.ablate(self.cache, seed),
        }
        for layer in range(self.model.cfg.n_layers):
            start, clean = self.cache["resid_pre", layer], self.cache["resid_post", layer]
            for name, hook in hooks.items():
                with self.model.hooks([(("write", layer), hook)]):
                    ablated = self.model.run_blocks(start, layout, [layer])
                before, after, other = (
                    x[0, layout.test_rows, -1].float() for x in (start, clean, ablated)
                )
                values = {
                    NORM: other.norm(dim=-1) / after.norm(dim=-1),
                    STREAM_COSINE: torch.cosine_similarity(other, after),
                }
                if name != SKIPPED:
                    values[WRITE_COSINE] = torch.cosine_similarity(other - before, after - before)
                for panel, rows in values.items():
                    yield "distortion", panel, name, layer, rows.mean().item()

    def _median(self, output: Output) -> float:
        return metrics.reduce_scores(self._scorer(output), "median", None).item()

    def _scored(
        self, experiment: str, suffix: str, series: str | int, x: int, output: Output
    ) -> Iterator[Line]:
        """Both a ranking score, which saturates, and the margin, which does not."""
        task, skill = self.model.cfg.task, chance.skill(self.model, self.inputs, output)
        yield experiment, chance.skill_name(task) + suffix, series, x, skill
        yield experiment, score_name(task) + suffix, series, x, self._median(output) / self._size


def _by_depth(measures: xr.Dataset) -> Iterator[Line]:
    """Lines for the representation measures that have one value at each depth."""
    for name, panel in (("separation", SEPARATION), ("effective_rank", RANK)):
        for depth, value in enumerate(measures[name].to_numpy() if name in measures else ()):
            yield "representations", panel, CLEAN, depth, value
