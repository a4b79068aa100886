"""Recomputing one block of an earlier run, without its hooks."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from copy import deepcopy
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from hooked_tabular.core.hooks import HookedModule, HookPoint
from hooked_tabular.core.layout import Layout, Resid


def exit_of(module: HookedModule) -> HookPoint:
    """The last hook point of a block or of the head."""
    return module.points.get("hook_resid_post") or module.points["hook_out"]


def _bare_copy(module: HookedModule) -> HookedModule:
    """The same weights under fresh hook points.

    A cache is often indexed from inside a hook, so the live points must stay as they are.
    """
    memo: dict[int, Any] = {id(t): t for t in chain(module.parameters(), module.buffers())}
    for point in module.points.values():
        memo[id(point)] = bare = HookPoint(" ".join(point.axes), **point.sizes)
        bare.name, bare.stage = point.name, point.stage
    return deepcopy(module, memo)


class _PutBack(torch.autograd.Function):
    """Stands in for a user's hooks: their recorded result, and the gradient that they passed on."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, value: Tensor | None, gradient: Tensor | None) -> Tensor:
        ctx.gradient = gradient
        return (x if value is None else value.to(x)).clone()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None, None]:
        if ctx.gradient is None:
            return torch.zeros_like(incoming), None, None
        return ctx.gradient.to(incoming), None, None


class _Reached(Exception):
    """Ends a replay as soon as it has what it came for."""


def replay(
    module: HookedModule,
    x: Resid,
    layout: Layout,
    names: Collection[str],
    values: Mapping[str, Tensor],
    passed_on: Mapping[str, Tensor | None],
    output_gradient: Tensor | None = None,
) -> dict[str, Tensor]:
    """The named activations when `module` runs on `x` with `values` put back.

    With `output_gradient`, their gradients instead. `passed_on` then holds, for each point that had
    hooks, the gradient that they passed to the computation before them.
    """
    backward = output_gradient is not None
    module = _bare_copy(module)
    last = exit_of(module).name
    wanted = {*names, last} if backward else set(names)
    seen: dict[str, Tensor] = {}

    def put_back(activation: Tensor, hook: HookPoint) -> Tensor:
        return _PutBack.apply(activation, values.get(hook.name), passed_on.get(hook.name))

    def keep(before: Tensor, after: Tensor, hook: HookPoint) -> None:
        seen[hook.name] = after
        if len(seen) == len(wanted):
            raise _Reached

    for point in module.points.values():
        if point.name in values or point.name in passed_on:
            point.add_hook(put_back)
        if point.name in wanted:
            point.observe(keep)
    with torch.set_grad_enabled(backward), suppress(_Reached):
        module(x.detach().requires_grad_(backward), layout)
    if output_gradient is None:
        return seen
    targets = [seen[name] for name in names]
    found = torch.autograd.grad(seen[last], targets, output_gradient.to(x), materialize_grads=True)
    return dict(zip(names, found, strict=True))
