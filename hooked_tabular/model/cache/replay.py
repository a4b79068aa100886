"""Recomputing one block of an earlier run, without its hooks."""

from collections.abc import Collection, Mapping
from contextlib import suppress

import torch
from torch import Tensor

from hooked_tabular.components.block import Block
from hooked_tabular.components.unembed import Unembed
from hooked_tabular.core.hooks import HookPoint
from hooked_tabular.core.layout import Layout, Resid
from hooked_tabular.core.run import Edit, Run, Values, require_gradients


def exit_of(module: Block | Unembed) -> str:
    """The last hook point of a block or of the head."""
    return (module.hook_resid_post if isinstance(module, Block) else module.hook_out).name


class _Reached(Exception):
    """Ends a replay as soon as it has what it came for."""


def replay(
    module: Block | Unembed,
    x: Resid,
    layout: Layout,
    names: Collection[str],
    edited: Mapping[str, Tensor],
    passed_on: Mapping[str, Tensor],
    output_gradient: Tensor | None = None,
) -> Values:
    """The named activations when `module` runs on `x`, with what the hooks made of it put back.

    With `output_gradient`, their gradients instead. What is put back cuts the graph, so `passed_on`
    holds the gradient that each point's hooks passed to the computation before them.
    """
    backward, points = output_gradient is not None, module.points
    cuts = [name for name in passed_on if name in points] if backward else []
    wanted = {*names, *cuts, exit_of(module)} if backward else set(names)
    before: Values = {}
    after: Values = {}

    def keep(unedited: Tensor, value: Tensor, point: HookPoint) -> None:
        before[point.name], after[point.name] = unedited, value
        if len(after) == len(wanted):
            raise _Reached

    edits = {name: Edit(value) for name, value in edited.items() if name in points}
    run = Run(layout, points, bare=True).with_edits(edits).with_recorder(wanted, keep)
    if backward:
        require_gradients()
    with torch.set_grad_enabled(backward), suppress(_Reached):
        x = x.detach().requires_grad_(backward)
        module(x, run) if isinstance(module, Block) else module.decode(x, run)
    if output_gradient is None:
        return after
    ends = [after[exit_of(module)], *(before[name] for name in cuts)]
    gradients = [output_gradient, *(passed_on[name] for name in cuts)]
    found = torch.autograd.grad(
        ends,
        [after[name] for name in names],
        [gradient.to(end) for gradient, end in zip(gradients, ends, strict=True)],
        materialize_grads=True,
    )
    return dict(zip(names, found, strict=True))
