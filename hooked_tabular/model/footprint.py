"""How much memory a run takes at its peak, beside the weights.

The counts of copies are upper bounds that the tests hold against torch's own record of allocations.
"""

from __future__ import annotations

from collections.abc import Mapping
from math import ceil
from typing import TYPE_CHECKING

from hooked_tabular.components.block import Block
from hooked_tabular.components.kernels import tile_elements
from hooked_tabular.components.sublayer import AROUND, Sublayer
from hooked_tabular.core.hooks import HookedModule
from hooked_tabular.core.layout import Layout
from hooked_tabular.core.run import Run

if TYPE_CHECKING:
    from hooked_tabular.model.network import Network

STREAMS = 4
"""Whole streams that are alive at once: a block's input and output, and a sublayer's."""
MOST_UNRETURNED = 2**28
"""The C library keeps freed blocks of under 32 MB, which can triple what a small run takes."""


def run_bytes(model: Network, layouts: Mapping[str, Layout], run: Run, grad: bool = False) -> int:
    """For a run through the stages that have a layout here, and the head."""
    parts = [
        (block, layout) for stage, layout in layouts.items() for block in model.blocks_of(stage)
    ]
    unlike = {(layout.stage, frozenset(run.seen_in(b))): (b, layout) for b, layout in parts}
    peak = max(block_bytes(model, block, layout, run, grad) for block, layout in unlike.values())
    outside = [run.points[name] for name in run.seen if name.startswith(("embed.", "unembed."))]
    peak += 3 * max(
        (p.nbytes(layouts[p.stage], model.dtype) for p in outside if p.stage in layouts), default=0
    )
    peak += head_bytes(model, layouts["blocks"], grad)
    peak += min(2 * peak, MOST_UNRETURNED) if model.device.type == "cpu" else 0
    if not grad:
        return peak
    saved = [saved_bytes(model, block, layout, run) for block, layout in parts]
    if not run.recomputes:
        return peak + sum(saved)
    inputs = (block.hook_resid_pre.nbytes(layout, model.dtype) for block, layout in parts)
    return peak + max(saved) + sum(inputs)


def block_bytes(model: Network, block: Block, layout: Layout, run: Run, grad: bool = False) -> int:
    """The peak while one block runs, or with `grad` while its gradients are taken."""
    stream = block.hook_resid_pre.nbytes(layout, model.dtype)
    seen = (run.points[f"{block.path}.{path}"] for path in run.seen_in(block))
    changed = (p for p in seen if p.name in run.edits or p.name in run.fwd_hooks or grad)
    copies = 3 * max((point.nbytes(layout, model.dtype) for point in changed), default=0)
    working = max(_branch_bytes(model, s, layout, run, grad) for s in block.sublayers.values())
    return STREAMS * stream + working + copies


def saved_bytes(model: Network, block: Block, layout: Layout, run: Run) -> int:
    """What autograd keeps of one block."""
    weights = {"inner": 1.0, "output": 1.0, "stream": 0.25}
    total = sum(
        weights.get(p.kind, 0) * p.nbytes(layout, model.dtype) for p in block.points.values()
    )
    for sublayer in block.sublayers.values():
        total += 1.5 * _pattern_bytes(model, sublayer, layout, run)
    for path in run.seen_in(block):
        total += run.points[f"{block.path}.{path}"].nbytes(layout, model.dtype)
    return int(total)


def head_bytes(model: Network, layout: Layout, grad: bool = False) -> int:
    """The head's output with what decoding it takes, and its hidden layer."""
    per_row = 3 * model.cfg.d_out + 2 * model.cfg.d_mlp
    n_rows = layout.n_batch * model.unembed.n_rows_read(layout)
    return n_rows * per_row * max(model.dtype.itemsize, 4) * (2 if grad else 1)


def _branch_bytes(model: Network, sublayer: Sublayer, layout: Layout, run: Run, grad: bool) -> int:
    sizes = {name: point.nbytes(layout, model.dtype) for name, point in sublayer.points.items()}
    inner = sum(size for name, size in sizes.items() if run.points[name].kind == "inner")
    whole = inner + 3 * sizes[sublayer.hook_out.name]
    seen = [path for path in run.seen_in(sublayer) if path.split(".")[0] not in AROUND]
    if seen:
        rare = [f"{sublayer.path}.{path}" for path in seen]
        whole += 2 * max((sizes[n] for n in rare if run.points[n].kind == "other"), default=0)
        return whole + 3 * _pattern_bytes(model, sublayer, layout, run)
    if (axis := sublayer.free_axis()) is None:
        return whole
    stream = sublayer.hook_out.shape(layout)
    n_elements = sizes[sublayer.hook_out.name] // model.dtype.itemsize
    share = ceil(stream[axis] / ceil(n_elements / tile_elements(model.device))) / stream[axis]
    around = 2 * sizes[sublayer.hook_out.name] if run.seen_in(sublayer) or grad else 0
    return int(share * whole) + around


def _pattern_bytes(model: Network, part: HookedModule, layout: Layout, run: Run) -> int:
    """The size of an attention's pattern if the run makes it, which the fused kernel does not."""
    points = (run.points[f"{part.path}.{path}"] for path in run.seen_in(part))
    return max(
        (p.nbytes(layout, model.dtype) for p in points if p.kind in ("scores", "pattern")),
        default=0,
    )
