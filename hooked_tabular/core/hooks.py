"""Hook points: the named places where an activation can be read or replaced."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass
from inspect import Parameter, signature
from math import prod
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from hooked_tabular.core import names
from hooked_tabular.core.layout import Layout
from hooked_tabular.errors import HookError, check_choice

if TYPE_CHECKING:
    from hooked_tabular.core.run import Run

HookFunction = Callable[..., Tensor | None]
Recorder = Callable[[Tensor, Tensor, "HookPoint"], None]
"""Gets the value before and after all hooks and edits, and the point. It must write to neither."""
Pass = Literal["fwd", "bwd"]
PointKind = Literal["stream", "output", "inner", "scores", "pattern", "other"]
Use = Literal["fwd", "bwd", "record", "latents"]

RESID_AXES = "batch row token d_model"
LATENTS = "hook_latents"
"""The point that an attached dictionary adds, under the name of its site."""


class Hook:
    """A user's function, called as TransformerLens would if it takes `hook=`, else by position."""

    def __init__(self, function: HookFunction) -> None:
        if not callable(function):
            raise HookError(f"A hook must be a function, not {function!r}.")
        self.function, self.by_keyword = function, _takes_keyword(function)

    def __call__(self, x: Tensor, point: HookPoint) -> object:
        return self.function(x, hook=point) if self.by_keyword else self.function(x, point)


def _takes_keyword(function: HookFunction) -> bool:
    try:
        takes = signature(function.forward if isinstance(function, nn.Module) else function)
    except ValueError:  # a built-in
        return False
    kinds = {parameter.kind for parameter in takes.parameters.values()}
    if "hook" in takes.parameters or Parameter.VAR_POSITIONAL not in kinds:
        try:
            takes.bind(None, hook=None)
            return True
        except TypeError:
            pass
    try:
        takes.bind(None, None)
    except TypeError:
        raise HookError(f"A hook is fn(activation, hook), and this one takes {takes}.") from None
    return False


@dataclass(eq=False)
class HookHandle:
    """One attachment of a function to a point. Removing it leaves every other in place."""

    function: Callable[..., Any]
    use: Use
    """With "latents", the function is the hook point of an attached dictionary."""
    owner: list[HookHandle]
    permanent: bool = False
    thread: int | None = None
    """For a hook of a scope, the thread that opened the scope."""

    def __post_init__(self) -> None:
        self.owner.append(self)

    def remove(self) -> None:
        if self in self.owner:
            self.owner.remove(self)


class HookPoint:
    """An identity function with a name, which hooks can be attached to.

    It is not a torch module: a module's own hooks would see the tiles of a fast run.

    Args:
        axes: The names of the activation's axes, with spaces between.
        kind: "stream" for the residual stream, "output" for what is added to it, "inner" for what
            a branch computes on its way, or "scores" and "pattern" for attention's weights.
        stage: The stage whose layout applies, if that is not the one which the point is in.
        sizes: The length of each axis that does not depend on the table.

    Attributes:
        name: Its full name, such as "blocks.3.mlp.hook_out".
        axes: The names of the activation's axes, as a tuple.
        ctx: A dictionary for your hooks to keep things in, until `reset_hooks`.
    """

    name: str = ""
    stage: str
    """The stack of blocks whose layout describes this activation."""
    layout: Layout
    """The layout of the run that is calling the hook."""
    roles: Mapping[str, str] = {}
    """Under "row" and "token", the only role at which it has values, if there is one."""

    def __init__(
        self, axes: str, kind: PointKind = "other", stage: str | None = None, **sizes: int
    ) -> None:
        self.axes, self.kind, self.own_stage, self.sizes = tuple(axes.split()), kind, stage, sizes
        self.ctx: dict[Any, Any] = {}
        self.handles: list[HookHandle] = []

    def __repr__(self) -> str:
        return f"HookPoint({self.name!r}, [{', '.join(self.axes)}])"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HookPoint) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def in_run(self, layout: Layout) -> HookPoint:
        # A copy for each call, so that overlapping runs never see each other's layout.
        point = copy(self)
        point.layout = layout
        return point

    def layer(self) -> int:
        """The number of the block that holds this point, within its stage."""
        layer = names.layer_of(self.name)
        if layer is None:
            raise HookError(f"{self.name!r} is outside the blocks, so it has no layer.")
        return layer

    def shape(self, layout: Layout) -> tuple[int, ...]:
        """The shape of this activation in a run with the given layout."""
        own, of_table = self.sizes, layout.axis_sizes
        return tuple([own[axis] if axis in own else of_table[axis] for axis in self.axes])

    def nbytes(self, layout: Layout, dtype: torch.dtype) -> int:
        """The memory that the whole of this activation takes."""
        return prod(self.shape(layout)) * dtype.itemsize

    def check_shape(self, x: Tensor, layout: Layout) -> None:
        """Refuse a tensor that could not be this activation, whole."""
        if x.shape != self.shape(layout.whole):
            raise HookError(
                f"{self.name!r} is [{', '.join(self.axes)}], here {self.shape(layout.whole)}, "
                f"but was given {tuple(x.shape)}."
            )

    @property
    def active(self) -> bool:
        """Whether anything is attached, in which case no shortcut may bypass this point."""
        return bool(self.handles)

    def add_hook(
        self, hook: HookFunction, dir: Pass = "fwd", is_permanent: bool = False
    ) -> HookHandle:
        """Call `hook(activation, hook=self)` on every run, or on its gradient if `dir="bwd"`."""
        check_choice("dir", dir, ("fwd", "bwd"))
        return HookHandle(Hook(hook), dir, self.handles, is_permanent)

    def observe(self, observer: Recorder) -> HookHandle:
        """On every run, call `observer(before, after, self)` with the value around all hooks.

        Observers get no copy, so they must not write to what they see.
        """
        return HookHandle(observer, "record", self.handles)

    def __call__(self, x: Tensor, run: Run, read: Tensor | None = None) -> Tensor:
        """`read` is the input of the sublayer whose output this is, which a transcoder needs."""
        return run.visit(self, x, read) if self.name in run.active else x


class HookedModule(nn.Module):
    """A module that knows the hook points in it. Nothing is remembered, so parts can be swapped."""

    path = ""
    """Where it is in its model, such as "blocks.3.mlp"."""

    @property
    def points(self) -> dict[str, HookPoint]:
        """Every hook point at or below this module, by its full name."""
        points: dict[str, HookPoint] = {}
        _gather(self, self.path, points)
        if len(set(map(id, points.values()))) < len(points):
            first, second, *_ = max(
                (
                    [name for name, other in points.items() if other is one]
                    for one in points.values()
                ),
                key=len,
            )
            raise HookError(
                f"One hook point is both {first!r} and {second!r}, so hooks could not tell the two "
                "apart. Use a deepcopy of the module (its parameters may be shared), or run_blocks "
                "to repeat a block."
            )
        for name, point in points.items():
            if point.name != name or not hasattr(point, "stage"):
                point.name, point.stage = name, point.own_stage or self.stage_of(name)
        return points

    def stage_of(self, name: str) -> str:
        owner = name.partition(".")[0]
        return "blocks" if owner == "unembed" else owner

    @property
    def hooked(self) -> bool:
        """Whether anything is attached for every run."""
        return any(point.active for point in self.points.values())


def _gather(module: nn.Module, path: str, points: dict[str, HookPoint]) -> None:
    prefix = f"{path}." if path else ""
    if isinstance(module, HookedModule) and module.path != path:
        module.path = path
    for attribute, value in vars(module).items():
        if isinstance(value, HookPoint):
            for handle in tuple(value.handles):
                if isinstance(handle.function, HookPoint):
                    points[f"{prefix}{attribute}.{LATENTS}"] = handle.function
            points[prefix + attribute] = value
    for attribute, child in module._modules.items():  # named_children would hide a repeat
        if child is not None:
            _gather(child, prefix + attribute, points)
