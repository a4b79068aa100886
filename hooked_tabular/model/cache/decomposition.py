"""Splitting a stream into what each sublayer or head put there.

A norm is not linear, but with its divisor held at the value that the run had, it is. Every part
goes through each later norm in that way, so the parts sum to the stream on any model.
"""

from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from hooked_tabular.components.attention import Attention
from hooked_tabular.components.block import Block
from hooked_tabular.components.norm import Norm
from hooked_tabular.components.sublayer import Sublayer
from hooked_tabular.components.unembed import Unembed
from hooked_tabular.core.hooks import HookPoint

Parts = dict[str, Float[Tensor, "*batch row token d_model"]]
Fetched = Mapping[HookPoint, Tensor]
Fetch = Callable[[Sequence[HookPoint]], Fetched]
"""The values at some points of one block."""

START = "embed"


def stream_sublayers(block: Block) -> list[Sublayer]:
    """The sublayers that write to the block's stream, which those of inducing points do not."""
    return [s for s in block.sublayers.values() if s.hook_out.axes == block.hook_write.axes]


def decompose(
    blocks: Sequence[Block],
    n_blocks: int,
    head: Unembed | None,
    fetch: Fetch,
    hooked: Collection[str],
    by_head: bool,
) -> Parts:
    """The parts of the stream after `n_blocks` blocks; with `head`, after its norm too.

    A hook that was attached to the stream itself gets a part of its own, under its name.
    """
    first = blocks[0].hook_resid_pre
    parts: Parts = {START: fetch([first])[first]}

    def reconcile(point: HookPoint, values: Fetched, edited: HookPoint | None = None) -> None:
        names = [p.name for p in (edited, point) if p and p.name in hooked]
        if names:
            parts[" + ".join(names)] = values[point] - sum(parts.values())

    for i, block in enumerate(blocks[: n_blocks + 1]):
        if i and block.hook_resid_pre.name in hooked:
            reconcile(block.hook_resid_pre, fetch([block.hook_resid_pre]))
        if i == n_blocks:
            break
        sublayers = stream_sublayers(block)
        values = fetch([block.hook_resid_post, *(p for s in sublayers for p in _reads(s, by_head))])
        for sublayer in sublayers:
            parts |= _outputs(sublayer, values, hooked, by_head)
            parts = _through(sublayer.post_norm, parts, values)
            reconcile(sublayer.hook_resid, values)
        reconcile(block.hook_resid_post, values, block.hook_write)
    if head is not None:
        values = fetch([head.hook_in, *([head.norm.hook_scale] if head.norm else [])])
        parts = _through(head.norm, parts, values)
        reconcile(head.hook_in, values)
    return parts


def _reads(sublayer: Sublayer, by_head: bool) -> list[HookPoint]:
    points = [sublayer.hook_out, sublayer.hook_resid]
    points += [norm.hook_scale for norm in (sublayer.out_norm, sublayer.post_norm) if norm]
    return (
        [*points, sublayer.hook_result] if by_head and isinstance(sublayer, Attention) else points
    )


def _outputs(sublayer: Sublayer, values: Fetched, hooked: Collection[str], by_head: bool) -> Parts:
    name, out = sublayer.hook_out.name.rpartition(".")[0], values[sublayer.hook_out]
    if not (by_head and isinstance(sublayer, Attention)):
        return {name: out}
    results = values[sublayer.hook_result].unbind(dim=-2)
    parts = _through(
        sublayer.out_norm, {f"{name}.head{i}": x for i, x in enumerate(results)}, values
    )
    if sublayer.b_O is not None or sublayer.hook_out.name in hooked:
        parts[f"{name}.rest"] = out - sum(parts.values())
    return parts


def _through(norm: Norm | None, parts: Parts, values: Fetched) -> Parts:
    if norm is None:
        return parts
    scale = values[norm.hook_scale]
    gain = 1 / scale if norm.weight is None else norm.weight.detach().to(scale) / scale
    centre = norm.style.kind == "layer"
    parts = {
        name: (x - x.mean(dim=-1, keepdim=True) if centre else x) * gain
        for name, x in parts.items()
    }
    if norm.bias is not None:
        name = norm.hook_scale.name.replace("hook_scale", "bias")
        parts[name] = torch.zeros_like(gain) + norm.bias.detach().to(scale)
    return parts
