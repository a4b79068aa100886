"""How the arithmetic is carried out: fused kernels and tiles. Nothing here changes a result."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from hooked_tabular.layout import Resid

ROW_AXIS, TOKEN_AXIS = 1, 2
Heads = Float[Tensor, "batch row token head d_head"]

# Elements of the stream in one tile. On a CPU its widest activation should stay in cache; on an
# accelerator tiles only bound memory.
CPU_TILE = 2**18
ACCELERATOR_TILE = 2**26


def linear(
    x: Float[Tensor, "*position d_in"],
    weight: Float[Tensor, "d_in d_out"],
    bias: Float[Tensor, " d_out"] | None = None,
) -> Float[Tensor, "*position d_out"]:
    # One matrix product: on a strided tile, torch would make one small product per row.
    return F.linear(x.flatten(end_dim=-2), weight.T, bias).unflatten(0, x.shape[:-1])


def fused_attention(q: Heads, k: Heads, v: Heads, axis: int) -> Heads:
    """softmax(q·k)·v along the row or the token axis, without storing the pattern."""
    if (width := v.shape[-1]) != q.shape[-1]:  # the fused kernels take one width
        q, k, v = (F.pad(x, (0, max(width, q.shape[-1]) - x.shape[-1])) for x in (q, k, v))
    # The other axis joins the heads or the batch, whichever needs no copy.
    merge = 2 if axis == ROW_AXIS else 0
    q4, k4, v4 = (x.flatten(merge, merge + 1).transpose(1, 2) for x in (q, k, v))
    z = F.scaled_dot_product_attention(q4, k4, v4, scale=1.0)
    return z.transpose(1, 2).unflatten(merge, q.shape[merge : merge + 2])[..., :width]


def tiled(step: Callable[..., Resid], axis: int, *streams: Resid) -> Resid:
    """Apply `step` to one slice of `axis` at a time. It must not mix positions on that axis."""
    largest = max(streams, key=Tensor.numel)
    budget = CPU_TILE if largest.device.type == "cpu" else ACCELERATOR_TILE
    length = largest.shape[axis]
    size = max(1, budget * length // largest.numel())
    if size >= length or torch.is_grad_enabled():
        return step(*streams)
    first, *rest = zip(*(stream.split(size, axis) for stream in streams), strict=True)
    part = step(*first)
    out = part.new_empty((*part.shape[:axis], length, *part.shape[axis + 1 :]))
    slots = out.split(size, axis)
    slots[0].copy_(part)
    for slot, tiles in zip(slots[1:], rest, strict=True):
        slot.copy_(step(*tiles))
    return out
