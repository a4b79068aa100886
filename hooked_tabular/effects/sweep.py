"""Ablating each unit in turn, while the clean run and its donors advance together."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from hooked_tabular.ablations import Ablation
from hooked_tabular.components.kernels import join
from hooked_tabular.core.layout import Resid
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.effects.paths import Path, Paths, Scores
from hooked_tabular.effects.sites import Site, Unit, sites_of
from hooked_tabular.sweeps.runs import SteppedRun, Values, batch_size, in_batches

Cell = tuple[int, ...]
"""(layer[, sublayer[, head]], donor)"""


def sweep(
    paths: Paths,
    run: SteppedRun,
    donors: Mapping[int, Inputs],
    ablation: Ablation,
    unit: Unit,
    layers: Sequence[int],
) -> Iterator[tuple[list[Cell], dict[Path, Scores]]]:
    """Batches of cells, with their scores. Without donors, replacements come from the clean run."""
    model = run.model
    sources = {d: SteppedRun(model, donor) for d, donor in donors.items()} or {0: run}

    def ablated(layer: int, sites: list[Site], clean: Values) -> Iterator[tuple[Site, int, Resid]]:
        for d, source in sources.items():
            values = source.step(layer, {site.reads for site in sites})[1] if donors else clean
            for site in sites:
                draw = (d, layer, *site.index)
                new = ablation.replacement(site.vectors(values), source.layout, run.layout, draw)
                yield site, d, site.output(new, clean, run.layout)
            del values, new  # before the next donor's are made

    size = batch_size(model, run.layout)
    for layer in layers:
        sites = sites_of(model.blocks[layer], unit)
        needed = {site.reads for site in sites if site.attention or not donors}
        resid, clean = run.step(layer, needed.union(*(site.before for site in sites)))
        for batch in in_batches(ablated(layer, sites, clean), size):
            for point, same in groupby(batch, lambda variant: variant[0].writes):
                members = list(same)
                before = {earlier: clean[earlier] for earlier in members[0][0].before}
                outputs = join([output for *_, output in members], 0)
                cells = [(layer, *site.index, d) for site, d, _ in members]
                yield cells, paths.scores(resid, layer, point, outputs, before)
            del batch, same, members, outputs
