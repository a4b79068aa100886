"""A sublayer: a branch, the norms around it, and the residual add."""

from collections.abc import Mapping
from functools import cached_property

from torch import Tensor

from hooked_tabular.components.kernels import ROW_AXIS, tiled
from hooked_tabular.components.norm import Norm, apply_norm
from hooked_tabular.hooks import RESID_AXES, HookedModule, HookPoint
from hooked_tabular.layout import WHOLE, Crop, Layout, Resid

Frozen = Mapping[HookPoint, Tensor]
"""Values given for `hook_out` and `hook_write` points. What would produce them does not run."""


class Sublayer(HookedModule):
    """Subclasses supply `branch`, and say which positions it mixes."""

    free_axis = ROW_AXIS
    """An axis whose positions the branch keeps apart, so that it can be tiled."""

    def __init__(
        self, d_model: int, *, pre_norm: Norm | None = None, post_norm: Norm | None = None
    ) -> None:
        super().__init__()
        self.pre_norm = pre_norm
        self.post_norm = post_norm
        self.hook_in = HookPoint(RESID_AXES, d_model=d_model)
        self.hook_out = HookPoint(RESID_AXES, d_model=d_model)
        self.hook_resid = HookPoint(RESID_AXES, d_model=d_model)

    def branch(self, x: Resid, layout: Layout, keep: Crop) -> Resid:
        """The output at the positions `keep`, from an input that covers `needs(keep)`."""
        raise NotImplementedError

    def needs(self, keep: Crop) -> Crop:
        """The input positions that the output at `keep` depends on."""
        return keep

    def forward(self, x: Resid, layout: Layout, keep: Crop, frozen: Frozen) -> Resid:
        """The stream after this sublayer. `keep` must be whole if any hook is attached."""
        if self.hook_out in frozen:
            return self._merge(keep(x), keep(frozen[self.hook_out]), layout)
        if not self.hooked:

            def step(tile: Resid) -> Resid:
                out = self.branch(self._read(tile, layout), layout, keep)
                return self._merge(keep(tile), self.emit(out, layout), layout)

            return tiled(step, self.needs(keep)(x), self.free_axis)

        read = self._read(x, layout)
        if any(point.active for point in self._branch_points):
            out = self.branch(read, layout, WHOLE)
        else:
            out = tiled(lambda tile: self.branch(tile, layout, WHOLE), read, self.free_axis)
        return self._merge(x, self.emit(out, layout), layout)

    def emit(self, out: Resid, layout: Layout) -> Resid:
        """What the sublayer adds to the stream, given its branch's output."""
        return self.hook_out(out, layout)

    def _read(self, x: Resid, layout: Layout) -> Resid:
        return self.hook_in(apply_norm(self.pre_norm, x, layout), layout)

    def _merge(self, x: Resid, out: Resid, layout: Layout) -> Resid:
        return self.hook_resid(apply_norm(self.post_norm, x + out, layout), layout)

    @cached_property
    def _branch_points(self) -> list[HookPoint]:
        around = ("hook_in", "hook_out", "hook_resid", "pre_norm", "post_norm")
        return [point for path, point in self.points.items() if path.split(".")[0] not in around]
