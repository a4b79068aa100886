"""A sublayer: a branch, the norms around it, and the residual add."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import nn

from hooked_tabular.components.kernels import ROW_AXIS, TOKEN_AXIS, tiled
from hooked_tabular.components.norm import Norm, NormStyle, apply_norm
from hooked_tabular.core.hooks import HookedModule, HookPoint
from hooked_tabular.core.layout import ALL, WHOLE, Crop, Resid
from hooked_tabular.core.run import Run
from hooked_tabular.errors import InputError

Mixes = Collection[str]
MIXED = ("tokens", "context", "anything")
ANYTHING: Mixes = ("anything",)
AROUND = ("pre_norm", "hook_in", "out_norm", "hook_out", "post_norm", "hook_resid")
"""The parts of a sublayer that are outside its branch."""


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
    d_head: int | None = None
    """By default the heads share out `d_model`."""

    def new_bias(self, *shape: int) -> nn.Parameter | None:
        return nn.Parameter(torch.zeros(shape)) if self.bias else None


class Sublayer(HookedModule):
    """Subclasses supply `branch`, and declare in `mixes` which positions it reads."""

    mixes: Mixes = ANYTHING
    """What the output at a position depends on, besides the input there.

    "tokens": the other tokens of its row, or its place among them. "context": the thinking and
    context rows. `()`: nothing. Shortcuts are taken only along what is left out, and with
    "anything" none is. A subclass that writes its own `branch` does not inherit this.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if {"branch", "forward"} & vars(cls).keys() and "mixes" not in vars(cls):
            cls.mixes = ANYTHING

    def __init__(self, style: Style) -> None:
        super().__init__()
        self.pre_norm, self.out_norm, self.post_norm = (
            None if norm is None else Norm(style.d_model, norm, style.rows)
            for norm in (style.pre_norm, style.out_norm, style.post_norm)
        )
        axes = f"batch {style.rows} token d_model"
        self.hook_in = HookPoint(axes, "inner", d_model=style.d_model)
        self.hook_out = HookPoint(axes, "output", d_model=style.d_model)
        self.hook_resid = HookPoint(axes, "stream", d_model=style.d_model)

    def branch(self, x: Resid, run: Run, keep: Crop, *source: Resid) -> Resid:
        """The output at every position of `x`, or to save work only at the positions `keep`."""
        raise NotImplementedError

    def mixing(self) -> Mixes:
        """`mixes`, with whatever this instance's parts add."""
        if isinstance(self.mixes, str) or not set(self.mixes) <= set(MIXED):
            raise InputError(
                f"{type(self).__name__}.mixes must be a tuple from {MIXED}, not {self.mixes!r}."
            )
        return self.mixes

    def needs(self, keep: Crop) -> Crop:
        """The input positions that the output at `keep` depends on."""
        mixes = self.mixing()
        if "anything" in mixes:
            return WHOLE
        return Crop(
            ALL if "context" in mixes else keep.rows, ALL if "tokens" in mixes else keep.tokens
        )

    def running_order(self) -> list[str]:
        """The names of its hook points. Those of the branch count in the order of their making."""
        places = dict(zip(AROUND, (0, 1, 3, 4, 5, 6), strict=True))
        start = len(self.path) + 1
        return sorted(self.points, key=lambda name: places.get(name[start:].split(".")[0], 2))

    def forward(self, x: Resid, run: Run, keep: Crop, *source: Resid, reuse: bool = False) -> Resid:
        """The stream after this sublayer. `keep` must be whole if the run sees a point in it.

        `source` is the second stream that a cross-attention reads. With `reuse`, nothing else holds
        `x`, so it may be overwritten.
        """
        if (given := run.given(self.hook_out)) is not None:
            return self._merge(keep(x), keep(given), run)
        wanted = WHOLE if "anything" in self.mixing() else keep

        def branch(read: Resid, *source: Resid) -> Resid:
            return keep(self.branch(read, run, wanted, *source))

        def step(tile: Resid, *source: Resid) -> Resid:
            read = self._read(tile, run)
            return self._merge(keep(tile), self.emit(branch(read, *source), run, read), run)

        if not (seen := run.seen_in(self)):
            return tiled(
                step, self.free_axis(), self.needs(keep)(x), *source, reuse=reuse, owner=self
            )
        if any(path.split(".")[0] not in AROUND for path in seen):
            return step(x, *source)
        read = self._read(x, run)
        out = tiled(branch, self.free_axis(), read, *source, owner=self)
        return self._merge(x, self.emit(out, run, read), run)

    def emit(self, out: Resid, run: Run, read: Resid | None = None) -> Resid:
        """What the sublayer adds to the stream, given its branch's output and input."""
        return self.hook_out(apply_norm(self.out_norm, out, run), run, read)

    def free_axis(self) -> int | None:
        """An axis whose positions the branch keeps apart, so that it can be tiled."""
        mixes = self.mixing()
        if "anything" in mixes or ("context" in mixes and "tokens" in mixes):
            return None
        return TOKEN_AXIS if "context" in mixes else ROW_AXIS

    def _read(self, x: Resid, run: Run) -> Resid:
        return self.hook_in(apply_norm(self.pre_norm, x, run), run)

    def _merge(self, x: Resid, out: Resid, run: Run) -> Resid:
        return self.hook_resid(apply_norm(self.post_norm, x + out, run), run)
