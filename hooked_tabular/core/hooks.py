"""Hook points: the named places where an activation can be read or replaced."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from inspect import signature
from typing import Any, Literal

import torch
from torch import Tensor, nn

from hooked_tabular.core.layout import Layout
from hooked_tabular.errors import HookError, InputError, check_choice

HookFunction = Callable[[Tensor, "HookPoint"], Tensor | None]
Observer = Callable[[Tensor, Tensor, "HookPoint"], None]
Direction = Literal["fwd", "bwd"]

RESID_AXES = "batch row token d_model"


@dataclass(eq=False)
class HookHandle:
    """One attachment of a function to a point. Removing it leaves every other in place."""

    function: Callable[..., Any]
    owner: list[HookHandle]
    permanent: bool = False

    def __post_init__(self) -> None:
        self.owner.append(self)

    def remove(self) -> None:
        if self in self.owner:
            self.owner.remove(self)


class HookPoint:
    """An identity function with a name, which hooks can be attached to.

    It is not a torch module: a module's own hooks would see the tiles of a fast run.
    """

    name: str
    stage: str
    """The stack of blocks whose layout describes this activation."""
    layout: Layout
    """The layout of the run that is calling the hook."""

    def __init__(self, axes: str, **sizes: int) -> None:
        self.axes = tuple(axes.split())
        self.sizes = sizes
        self.ctx: dict[Any, Any] = {}
        self.fwd_hooks: list[HookHandle] = []
        self.bwd_hooks: list[HookHandle] = []
        self.observers: list[HookHandle] = []

    def __repr__(self) -> str:
        return f"HookPoint({self.name!r}, [{', '.join(self.axes)}])"

    def layer(self) -> int:
        """The number of the block that holds this point, within its stage."""
        index = self.name.split(".")[1]
        if not index.isdigit():
            raise HookError(f"{self.name!r} is outside the blocks, so it has no layer.")
        return int(index)

    def shape(self, layout: Layout) -> tuple[int, ...]:
        """The shape of this activation in a run with the given layout."""
        sizes = layout.axis_sizes | self.sizes
        return tuple(sizes[axis] for axis in self.axes)

    def check_shape(self, x: Tensor, layout: Layout) -> None:
        """Refuse a tensor that could not be this activation."""
        if x.shape != self.shape(layout):
            raise HookError(
                f"{self.name!r} is [{', '.join(self.axes)}], here {self.shape(layout)}, "
                f"but was given {tuple(x.shape)}."
            )

    @property
    def active(self) -> bool:
        """Whether anything is attached, in which case no shortcut may bypass this point."""
        return bool(self.fwd_hooks or self.bwd_hooks or self.observers)

    def add_hook(
        self, hook: HookFunction, dir: Direction = "fwd", is_permanent: bool = False
    ) -> HookHandle:
        """Call `hook(activation, hook=self)` on every run, or on its gradient if `dir="bwd"`."""
        check_choice("dir", dir, ("fwd", "bwd"))
        if not callable(hook):
            raise HookError(f"The hook for {self.name!r} is not a function: {hook!r}.")
        return HookHandle(hook, self.fwd_hooks if dir == "fwd" else self.bwd_hooks, is_permanent)

    def observe(self, observer: Observer) -> HookHandle:
        """Call `observer(before, after, self)` with the value before and after all hooks.

        Observers get no copy, so they must not write to what they see.
        """
        return HookHandle(observer, self.observers)

    def __call__(self, x: Tensor, layout: Layout) -> Tensor:
        if not self.active:
            return x
        before = x = _own_node(x)
        for handle in tuple(self.fwd_hooks):
            x = self._apply(handle.function, layout, x)
        x = _own_node(x)
        if x.requires_grad:
            for handle in self.bwd_hooks:
                x.register_hook(partial(self._apply, handle.function, layout))
        self.layout = layout
        for handle in tuple(self.observers):
            handle.function(before, x, self)
        return x

    def _apply(self, hook: HookFunction, layout: Layout, x: Tensor) -> Tensor:
        self.layout = layout
        own = x.clone(memory_format=torch.contiguous_format)
        result = _call(hook, own, self)
        if result is None:
            result = own
        if not isinstance(result, Tensor):
            raise HookError(
                f"The hook on {self.name!r} returned a {type(result).__name__}; "
                "it must return a tensor or None."
            )
        self.check_shape(result, layout)
        # A copy, because the hook may hold on to its tensor and write to it later.
        return result.to(x, copy=True)


def _call(hook: Callable[..., Tensor | None], x: Tensor, point: HookPoint) -> object:
    """Pass the point by position, or as `hook=` where `partial` has bound an earlier argument."""
    if isinstance(hook, partial) and "hook" in signature(hook).parameters:
        return hook(x, hook=point)
    return hook(x, point)


def _own_node(x: Tensor) -> Tensor:
    """Give `x` a place of its own in the graph, so that its gradient is this point's alone."""
    if not torch.is_grad_enabled():
        return x
    return x.view_as(x) if x.requires_grad else x.detach().requires_grad_()


class HookedModule(nn.Module):
    """A module that knows the hook points in it."""

    @cached_property
    def points(self) -> dict[str, HookPoint]:
        """Every hook point at or below this module, by its attribute path."""
        return {
            f"{path}.{attribute}".lstrip("."): value
            for path, module in self.named_modules()
            for attribute, value in vars(module).items()
            if isinstance(value, HookPoint)
        }

    @property
    def hooked(self) -> bool:
        return any(point.active for point in self.points.values())

    def autograd(self, asked: bool, x: Tensor) -> torch.set_grad_enabled:
        """Autograd on if it was asked for, or implied by backward hooks or by `x`; else off."""
        if asked and torch.is_inference_mode_enabled():
            raise InputError(
                "Gradients were asked for inside torch.inference_mode(), which has none."
            )
        implied = x.requires_grad or any(point.bwd_hooks for point in self.points.values())
        return torch.set_grad_enabled(asked or (implied and torch.is_grad_enabled()))


@contextmanager
def attached(handles: Iterable[HookHandle]) -> Iterator[None]:
    """Remove these handles on the way out, also if making a later one fails."""
    made: list[HookHandle] = []
    try:
        for handle in handles:
            made.append(handle)  # noqa: PERF402 (each must be listed before the next is made)
        yield
    finally:
        for handle in made:
            handle.remove()
