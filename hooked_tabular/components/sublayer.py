"""A sublayer: a branch, the norms around it, and the residual add."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from hooked_tabular.components.kernels import ROW_AXIS, tiled
from hooked_tabular.components.norm import Norm, NormStyle, apply_norm
from hooked_tabular.core.hooks import HookedModule, HookPoint
from hooked_tabular.core.layout import Crop, Layout, Resid

Frozen = Mapping[HookPoint, Tensor]
"""Values given for `hook_out` and `hook_write` points. What would produce them does not run."""


@dataclass(frozen=True)
class Style:
    """What the sublayers of one stack have in common."""

    d_model: int
    bias: bool = False
    pre_norm: NormStyle | None = None
    """On what the branch reads."""
    out_norm: NormStyle | None = None
    """On what it writes."""
    post_norm: NormStyle | None = None
    """On the stream, after the add."""
    source_norm: NormStyle | None = None
    """An RMSNorm on the second stream of a cross-attention, in place of `pre_norm`."""
    rows: str = "row"
    """The name of the stream's row axis."""

    def new_bias(self, *shape: int) -> nn.Parameter | None:
        return nn.Parameter(torch.zeros(shape)) if self.bias else None


class Sublayer(HookedModule):
    """Subclasses supply `branch`, and say which positions it mixes."""

    free_axis = ROW_AXIS
    """An axis whose positions the branch keeps apart, so that it can be tiled."""

    def __init__(self, style: Style) -> None:
        super().__init__()
        self.pre_norm, self.out_norm, self.post_norm = (
            None if norm is None else Norm(style.d_model, norm, style.rows)
            for norm in (style.pre_norm, style.out_norm, style.post_norm)
        )
        self.hook_in, self.hook_out, self.hook_resid = (
            HookPoint(f"batch {style.rows} token d_model", d_model=style.d_model) for _ in range(3)
        )

    def branch(self, x: Resid, layout: Layout, keep: Crop, *source: Resid) -> Resid:
        """The output at the positions `keep`, from an input that covers `needs(keep)`."""
        raise NotImplementedError

    def needs(self, keep: Crop) -> Crop:
        """The input positions that the output at `keep` depends on."""
        return keep

    def forward(
        self,
        x: Resid,
        layout: Layout,
        keep: Crop,
        frozen: Frozen,
        *source: Resid,
        reuse: bool = False,
    ) -> Resid:
        """The stream after this sublayer. `keep` must be whole if any hook is attached.

        `source` is the second stream that a cross-attention reads. With `reuse`, nothing else holds
        `x`, so it may be overwritten.
        """
        if self.hook_out in frozen:
            return self._merge(keep(x), keep(frozen[self.hook_out]), layout)

        def branch(read: Resid, *source: Resid) -> Resid:
            return self.branch(read, layout, keep, *source)

        def step(tile: Resid, *source: Resid) -> Resid:
            out = branch(self._read(tile, layout), *source)
            return self._merge(keep(tile), self.emit(out, layout), layout)

        if not self.hooked:
            return tiled(step, self.free_axis, self.needs(keep)(x), *source, reuse=reuse)
        if any(point.active for point in self._branch_points):
            return step(x, *source)
        out = tiled(branch, self.free_axis, self._read(x, layout), *source)
        return self._merge(x, self.emit(out, layout), layout)

    def emit(self, out: Resid, layout: Layout) -> Resid:
        """What the sublayer adds to the stream, given its branch's output."""
        return self.hook_out(apply_norm(self.out_norm, out, layout), layout)

    def _read(self, x: Resid, layout: Layout) -> Resid:
        return self.hook_in(apply_norm(self.pre_norm, x, layout), layout)

    def _merge(self, x: Resid, out: Resid, layout: Layout) -> Resid:
        return self.hook_resid(apply_norm(self.post_norm, x + out, layout), layout)

    @cached_property
    def _branch_points(self) -> list[HookPoint]:
        around = ("hook_in", "hook_out", "hook_resid", "pre_norm", "out_norm", "post_norm")
        return [point for path, point in self.points.items() if path.split(".")[0] not in around]
