"""How much memory a run takes at its peak, beside the weights.

The counts of copies are upper bounds that the tests hold against torch's own record of allocations.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from hooked_tabular.components import avx512
from hooked_tabular.components.attention import Attention
from hooked_tabular.components.block import Block
from hooked_tabular.components.kernels import tile_length
from hooked_tabular.components.sublayer import AROUND, Sublayer
from hooked_tabular.core.hooks import HookedModule, HookPoint
from hooked_tabular.core.layout import Layout
from hooked_tabular.core.run import Run
from hooked_tabular.system import threads

if TYPE_CHECKING:
    from hooked_tabular.model.network import Network

STREAMS = 4
"""Whole streams that are alive at once: a block's input and output, and a sublayer's."""
SAVED = {"inner": 1.0, "output": 1.0, "stream": 0.25}
"""The copies that autograd keeps of each kind of point."""
MOST_UNRETURNED = 2**28
"""The C library keeps freed blocks of under 32 MB, which can triple what a small run takes."""


def run_bytes(model: Network, layouts: Mapping[str, Layout], run: Run, grad: bool = False) -> int:
    """For a run through the stages that have a layout here, and the head."""
    stages = {stage: Footprint(model, layout, run) for stage, layout in layouts.items()}
    parts = [(stages[stage], block) for stage in stages for block in model.blocks_of(stage)]
    unlike = {(stage, frozenset(run.seen_in(block))): block for stage, block in parts}
    peak = max(stage.block(block, grad) for (stage, _), block in unlike.items())
    outside = (run.points[name] for name in run.seen if name.startswith(("embed.", "unembed.")))
    peak += 3 * max((stages[p.stage].size(p) for p in outside if p.stage in stages), default=0)
    peak += stages["blocks"].head(grad)
    peak = stages["blocks"].resident(peak)
    if not grad:
        return peak
    saved = [stage.saved(block) for stage, block in parts]
    if not run.recomputes:
        return peak + sum(saved)
    return peak + max(saved) + sum(stage.size(block.hook_resid_pre) for stage, block in parts)


class Footprint:
    """The bytes that the parts of one stage take in a run."""

    def __init__(self, model: Network, layout: Layout, run: Run) -> None:
        weight = next(model.parameters())
        self.model, self.layout, self.run = model, layout, run
        self.dtype, self.device = weight.dtype, weight.device

    def size(self, point: HookPoint) -> int:
        return point.nbytes(self.layout, self.dtype)

    def resident(self, n_bytes: int) -> int:
        """What the process may take from the system for a peak of so many bytes in tensors."""
        return n_bytes + (min(2 * n_bytes, MOST_UNRETURNED) if self.device.type == "cpu" else 0)

    def block(self, block: Block, grad: bool = False) -> int:
        """The peak while it runs, or with `grad` while its gradients are taken."""
        run = self.run
        changed = (
            p for p in self._seen(block) if grad or p.name in run.edits or p.name in run.fwd_hooks
        )
        copies = 3 * max(map(self.size, changed), default=0)
        working = max(self._branch(sublayer, grad) for sublayer in block.sublayers.values())
        return STREAMS * self.size(block.hook_resid_pre) + working + copies

    def saved(self, block: Block) -> int:
        """What autograd keeps of a block."""
        points = (p for p in block.points.values() if p.kind in SAVED)
        total = sum(SAVED[point.kind] * self.size(point) for point in points)
        total += 1.5 * sum(map(self._pattern, block.sublayers.values()))
        return int(total) + sum(map(self.size, self._seen(block)))

    def head(self, grad: bool = False) -> int:
        """The head's output with what decoding it takes, and its hidden layer."""
        per_row = 3 * self.model.cfg.d_out + 2 * self.model.cfg.d_mlp
        n_rows = self.layout.n_batch * self.model.unembed.n_rows_read(self.layout)
        return n_rows * per_row * max(self.dtype.itemsize, 4) * (2 if grad else 1)

    def _branch(self, sublayer: Sublayer, grad: bool) -> int:
        stream, seen = self.size(sublayer.hook_out), self.run.seen_in(sublayer)
        own = (p for p in vars(sublayer).values() if isinstance(p, HookPoint) and p.kind == "inner")
        whole = 3 * stream + sum(map(self.size, own))
        if isinstance(sublayer, Attention) and self.device.type == "cpu" and avx512.is_faster():
            whole += 4 * self.size(sublayer.hook_z)  # that kernel copies q, k, v and z
        if any(path.split(".")[0] not in AROUND for path in seen):
            rare = (point for point in self._seen(sublayer) if point.kind == "other")
            return whole + 2 * max(map(self.size, rare), default=0) + 3 * self._pattern(sublayer)
        if (axis := sublayer.free_axis()) is None:
            return whole
        length = sublayer.hook_out.shape(self.layout)[axis]
        tile = tile_length(stream // self.dtype.itemsize, length, self.device, grad)
        at_once = min(length, tile * threads.n_cores(self.device))
        return whole * at_once // length + (2 * stream if seen or grad else 0)

    def _pattern(self, sublayer: Sublayer) -> int:
        """The size of its pattern if the run makes it, which the fused kernel does not."""
        made = (point for point in self._seen(sublayer) if point.kind in ("scores", "pattern"))
        return max(map(self.size, made), default=0)

    def _seen(self, part: HookedModule) -> list[HookPoint]:
        return [self.run.points[f"{part.path}.{path}"] for path in self.run.seen_in(part)]
