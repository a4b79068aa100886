"""Ablating each unit in turn, while the clean run and its donors advance together."""

from collections.abc import Iterator, Mapping, Sequence

from jaxtyping import Float
from torch import Tensor

from hooked_tabular.ablations import Ablation
from hooked_tabular.core.run import Edit
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.effects.units import Part, Unit, parts_of
from hooked_tabular.model import footprint
from hooked_tabular.sweeps import Sweep
from hooked_tabular.sweeps.cursor import Cursor

DONOR_BYTES = 6 * 10**8


def ablate_each(
    sweep: Sweep,
    ablation: Ablation,
    donors: Sequence[Inputs],
    unit: Unit,
    layers: Sequence[int],
    progress: bool,
) -> Float[Tensor, "path layer part donor test_row"]:
    """Without donors, replacements come from the clean run, which counts as one."""
    model, groups = sweep.model, _donor_groups(sweep, donors)
    parts = {layer: parts_of(model.blocks[layer], unit) for layer in layers}
    shape = (len(layers), len(parts[layers[0]]), max(len(donors), 1))
    cells: list[tuple[int, int, int]] = []

    def variants() -> Iterator[dict[str, Edit]]:
        for group in groups:
            cursors = {d: Cursor(model, *model.start(donor)) for d, donor in group.items()}
            for i, layer in enumerate(layers):
                for d in group or [0]:
                    for j, variant in enumerate(
                        _ablated(sweep, ablation, cursors.get(d), d, layer, parts[layer])
                    ):
                        cells.append((i, j, d))
                        yield variant
                        del variant  # before the next one is made

    scores = sweep.scores(variants(), progress, shape[0] * shape[1] * shape[2])
    order = sorted(range(len(cells)), key=cells.__getitem__)
    return scores[:, order].unflatten(1, shape)


def _ablated(
    sweep: Sweep, ablation: Ablation, donor: Cursor | None, d: int, layer: int, parts: list[Part]
) -> Iterator[dict[str, Edit]]:
    names, layout = list(dict.fromkeys(part.name for part in parts)), sweep.run.layout
    if donor is None:
        values, source = sweep.values(names), layout
    else:
        values, source = donor.values(layer, names), donor.run.layout
        donor.stream(layer + 1)  # so that it holds one stream
    for part in parts:
        value = values[part.name]
        new = ablation.replacement(part.vectors(value), source, layout, (d, layer, *part.number))
        yield {part.name: part.edit(new, value.shape[-2])}


def _donor_groups(sweep: Sweep, donors: Sequence[Inputs]) -> list[Mapping[int, Inputs]]:
    """Donors by number. A group runs beside one pass of the clean table, as memory allows."""
    model = sweep.model

    def size(table: Inputs) -> int:
        return model.unembed.hook_in.nbytes(model.layouts(table)["blocks"], model.dtype)

    room = min(DONOR_BYTES, sweep.budget.free / 4)
    groups: list[dict[int, Inputs]] = [{}]
    held = [0]
    for d, donor in enumerate(donors):
        if groups[-1] and held[-1] + size(donor) > room:
            groups, held = [*groups, {}], [*held, 0]
        groups[-1][d] = donor
        held[-1] += size(donor)
    # Beside the donors' streams: one block's values, and the replacement that is made of them.
    n_values = 2
    sweep.budget.reserve(
        max(held) + n_values * max(map(size, [sweep.inputs, *donors])), "This sweep"
    )
    for donor in donors:
        sweep.budget.require(
            footprint.run_bytes(model, model.layouts(donor), sweep.run), "A donor's run"
        )
    return list(groups)
