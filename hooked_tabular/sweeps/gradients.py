"""The gradient of a score at many points, from one backward pass."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from itertools import pairwise
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from hooked_tabular.components.unembed import Output
from hooked_tabular.core.run import Run, Values
from hooked_tabular.errors import InputError
from hooked_tabular.model import footprint
from hooked_tabular.sweeps.cursor import Cursor
from hooked_tabular.sweeps.order import FRONT
from hooked_tabular.system import memory

Module = TypeVar("Module", bound=nn.Module)


class Slope(NamedTuple):
    """A point's name, its value in the run, the score's gradient there, and the score."""

    name: str
    value: Tensor
    gradient: Tensor
    score: Tensor


def slopes(
    cursor: Cursor,
    run: Run,
    names: Sequence[str],
    first: int,
    score: Callable[[Output], Tensor],
    budget: memory.Budget,
) -> Iterator[Slope]:
    """Nothing differs from the cursor's run before block `first`, and nothing is asked for there.

    If the whole graph would not fit in memory, it is built and used one block at a time.
    """
    model, inputs = with_constant_weights(cursor.model), cursor.inputs
    n_layers = len(model.blocks)
    recording, values = run.recording(names)
    layouts, layout, dtype = model.layouts(inputs), run.layout, model.dtype
    # Each point's value and gradient stay until the backward pass is over.
    sizes = {n: 2 * run.points[n].nbytes(layouts[run.points[n].stage], dtype) for n in names}
    if first == FRONT:
        need = footprint.run_bytes(model, layouts, recording, grad=True) + sum(sizes.values())
        budget.require(need, "This run with gradients")
        with torch.enable_grad():
            total = score(model.complete(inputs, recording, grad=True))
        yield from _backward(total, None, values, None, total)[0]
        return
    blocks = model.blocks[first:]
    parts = footprint.Footprint(model, layout, recording)
    working = parts.head(grad=True) + max(parts.block(block, grad=True) for block in blocks)
    saved = [
        parts.saved(block)
        + sum(n for name, n in sizes.items() if name.startswith((f"{block.path}.", "unembed.")))
        for block in blocks
    ]
    whole = budget.fits(working + sum(saved))
    inputs_of_blocks = len(blocks) * parts.size(model.unembed.hook_in)
    budget.require(
        working + (sum(saved) if whole else max(saved) + inputs_of_blocks), "One block's gradients"
    )
    starts = [first] if whole else list(range(first, n_layers))
    streams, above = [cursor.stream(first)], None
    for layer in starts[:-1]:
        with torch.no_grad():
            streams.append(model.advance(streams[-1], run, [layer]))
    for start, stop in reversed(list(pairwise([*starts, n_layers]))):
        x = streams.pop().detach().requires_grad_(start > first)
        recording, values = run.recording(names)
        with torch.enable_grad():
            if stop == n_layers:
                end = total = score(model.finish(x, recording, start, grad=True))
            else:
                end = model.advance(x, recording, range(start, stop), grad=True)
        found, above = _backward(end, above, values, x if x.requires_grad else None, total)
        yield from found
        del found, values, end


def _backward(
    end: Tensor, above: Tensor | None, values: Values, start: Tensor | None, total: Tensor
) -> tuple[list[Slope], Tensor | None]:
    """Given the gradient `above` at `end`: that at each of `values`, and that at `start`."""
    if not (wanted := [*values.values(), *([] if start is None else [start])]):
        return [], None
    if not end.requires_grad:
        raise InputError("The metric has no gradient, so no change in it can be estimated.")
    gradients = torch.autograd.grad(end, wanted, above, materialize_grads=True)
    pairs = zip(values.items(), gradients, strict=False)
    return [Slope(name, x.detach(), g, total.detach()) for (name, x), g in pairs], gradients[-1]


def with_constant_weights(module: Module) -> Module:
    """The same module on the same memory, but autograd keeps nothing for its weights' gradients.

    Turning off `requires_grad` would do that too, and would change other threads' runs.
    """
    twin = copy(module)
    vars(twin).update(
        _parameters={n: w if w is None else w.detach() for n, w in module._parameters.items()},
        _modules={
            n: m if m is None else with_constant_weights(m) for n, m in module._modules.items()
        },
    )
    return twin
