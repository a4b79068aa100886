"""Patches that touch only test rows, run as further test rows beside one copy of the context.

No row reads a test row, so the variants cannot affect each other or the context.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

import torch
from torch import Tensor

from hooked_tabular.components.kernels import tile_elements
from hooked_tabular.components.unembed import Output
from hooked_tabular.core.layout import Layout, Resid
from hooked_tabular.patching.grid import Grid, patches
from hooked_tabular.patching.pair import Pair
from hooked_tabular.sweeps.runs import SteppedRun, in_batches

MOST_CARRIED = 2**27
"""Elements of the variants' streams that are held at once."""
MOST_PATCHED = 2**24
"""Elements of the patched activation that are held at once, on a CPU."""


def beside_one_context(pair: Pair, grid: Grid) -> Iterator[Output]:
    """The base run's output, and then the cells' in batches."""
    model, run = pair.model, SteppedRun(pair.model, pair.inputs)
    layout, n_layers = run.layout, len(model.blocks)
    yield model.resume(run.resid, layout, 0)

    def finish(stream: Resid, layer: int) -> Output:
        widened = _widened(layout, stream)
        if layer < n_layers:
            output = model.resume(stream, widened, layer)
        else:
            output = model.unembed(stream, widened)
        return output[0].unflatten(0, (-1, layout.n_test))[1:]

    # The base run's stream, followed by the test rows of the variants that are under way.
    stream, depth = run.resid, 0
    del run
    for [point] in grid.groups:
        layer, axis = point.layer(), point.axes.index("row")
        stream = model.run_blocks(stream, _widened(layout, stream), range(depth, layer))
        start, value = stream[:, : layout.n_rows].clone(), pair.source[point.name]
        stream, depth = model.run_blocks(stream, _widened(layout, stream), [layer]), layer + 1
        budget = max(MOST_PATCHED, tile_elements(model.device))
        size = max(1, budget * layout.n_rows // (prod(point.shape(layout)) * layout.n_test))
        for masks in in_batches(grid.masks(), size):
            copies = _repeated([start] * len(masks), 1, layout)
            hooks = patches(
                {point: _repeated([value] * len(masks), axis, layout)},
                _repeated(masks, axis, layout),
            )
            with model.hooks(hooks):
                variants = model.run_blocks(copies, _widened(layout, copies), [layer])
            stream = torch.cat([stream, variants[:, layout.n_keys :]], dim=1)
            if stream.numel() > MOST_CARRIED:
                yield finish(stream, depth)
                stream = stream[:, : layout.n_rows]
    if stream.shape[1] > layout.n_rows:
        yield finish(stream, depth)


def _widened(layout: Layout, stream: Resid) -> Layout:
    return replace(layout, n_test=stream.shape[1] - layout.n_keys)


def _repeated(tensors: list[Tensor], axis: int, layout: Layout) -> Tensor:
    """The first one's key rows, and then the test rows of each."""
    tests = (x.narrow(axis, layout.n_keys, layout.n_test) for x in tensors)
    return torch.cat([tensors[0].narrow(axis, 0, layout.n_keys), *tests], dim=axis)
