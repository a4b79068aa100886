"""The hook point that a dictionary adds to the point at which it is attached."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import TYPE_CHECKING, Protocol

from jaxtyping import Float
from torch import Tensor

from hooked_tabular.core.hooks import LATENTS, HookPoint
from hooked_tabular.core.layout import ALL, Layout
from hooked_tabular.core.selection import axis_of, find_axis, role_span
from hooked_tabular.errors import HookError, InputError

if TYPE_CHECKING:
    from hooked_tabular.core.run import Run


class Coder(Protocol):
    """What a run needs of a dictionary."""

    W_dec: Float[Tensor, "latent d_out"]

    def encode(self, x: Float[Tensor, "... d_in"]) -> Float[Tensor, "... latent"]: ...

    def decode(self, latents: Float[Tensor, "... latent"]) -> Float[Tensor, "... d_out"]: ...


class Region:
    """The vectors of an activation at the rows and tokens of one role each; None means all.

    Where there are heads, a vector is all of them end to end.
    """

    def __init__(self, point: HookPoint, rows: str | None, tokens: str | None) -> None:
        self.point = point
        self.axes = tuple(axis for axis in point.axes if axis not in point.sizes)
        """Those of the positions."""
        self.width = prod(point.sizes[axis] for axis in point.axes if axis in point.sizes)
        if point.axes[0] != "batch" or point.axes[: len(self.axes)] != self.axes or self.width < 2:
            raise InputError(
                f"{point.name!r} is [{', '.join(point.axes)}], and a dictionary needs a vector of "
                "one width at each position."
            )
        self.roles = {d: role for d, role in (("row", rows), ("token", tokens)) if role is not None}
        for dimension in self.roles:
            if find_axis(point, dimension) is None:
                raise InputError(
                    f"{point.name!r} is [{', '.join(point.axes)}], so it takes {dimension}s=None."
                )

    def index(self, layout: Layout) -> tuple[slice, ...]:
        spans = {
            axis_of(self.point, dimension): role_span(self.point, layout, dimension, role)
            for dimension, role in self.roles.items()
        }
        return tuple(spans.get(axis, ALL) for axis in range(len(self.axes)))

    def vectors(self, x: Tensor, layout: Layout) -> Float[Tensor, "*position width"]:
        return x[self.index(layout)].flatten(len(self.axes))


class LatentPoint(HookPoint):
    """A dictionary's latents. They are zero outside its region, and an edit there does nothing.

    The dictionary acts after its site's hooks and before its site's `Edit`. So to a shortcut it is
    the last step of making the site's value, and what is recorded or put there is final.

    Args:
        reads: For a transcoder, the `hook_in` of the sublayer whose `hook_out` is the site.
    """

    def __init__(
        self, region: Region, coder: Coder, keep_error: bool, reads: str | None = None
    ) -> None:
        site, axes = region.point, " ".join([*region.axes, "latent"])
        super().__init__(axes, "other", site.stage, latent=len(coder.W_dec))
        self.name, self.stage, self.roles = f"{site.name}.{LATENTS}", site.stage, region.roles
        self.region, self.coder, self.keep_error = region, coder, keep_error
        self.site, self.reads = site.name, reads or site.name

    def rewrite(self, x: Tensor, read: Tensor | None, run: Run) -> Tensor:
        """The site's value, given what it was and what its sublayer read."""
        source = x if self.reads == self.site else read
        if source is None:
            raise HookError(f"The sublayer of {self.site!r} does not pass on what it read.")
        index = self.region.index(run.layout)
        latents = edited = self.coder.encode(self.region.vectors(source, run.layout)).to(x)
        if run.sees(self):
            whole = x.new_zeros(*x.shape[: len(index)], latents.shape[-1])
            whole[index] = latents
            edited = self(whole, run)[index]
        out, shape = x.clone(), x[index].shape
        if self.keep_error:
            # Nothing is detached: without an edit the two terms cancel, in the gradient too.
            change = (edited - latents).to(self.coder.W_dec) @ self.coder.W_dec
            out[index] += change.to(x).reshape(shape)
        else:
            out[index] = self.coder.decode(edited).to(x).reshape(shape)
        return out


def by_site(points: Mapping[str, HookPoint]) -> dict[str, LatentPoint]:
    return {point.site: point for point in points.values() if isinstance(point, LatentPoint)}
