"""How the arithmetic is carried out: fused kernels and tiles. Nothing here changes a result."""

from collections.abc import Callable, Sequence
from functools import cache
from math import ceil

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from hooked_tabular.devices import cpu_name
from hooked_tabular.layout import Resid

ROW_AXIS, TOKEN_AXIS = 1, 2
Heads = Float[Tensor, "batch row token head d_head"]

# Elements of the stream in one tile. On a CPU its widest activation should stay in cache; on an
# accelerator tiles only bound memory.
CPU_TILE = 2**19
ACCELERATOR_TILE = 2**26
LEAST_ONEDNN_PRODUCT = 2**24
"""Multiplications, below which oneDNN's set-up costs more than it gains."""


def tile_elements(device: torch.device) -> int:
    return CPU_TILE if device.type == "cpu" else ACCELERATOR_TILE


@cache
def prefers_onednn() -> bool:
    """On AMD processors, torch's default matrix product leaves AVX-512 unused."""
    return (
        torch.backends.cpu.get_cpu_capability() == "AVX512"
        and "AMD" in cpu_name()
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    )


def linear(
    x: Float[Tensor, "*position d_in"],
    weight: Float[Tensor, "d_in d_out"],
    bias: Float[Tensor, " d_out"] | None = None,
) -> Float[Tensor, "*position d_out"]:
    # One matrix product: on a strided tile, torch would make one small product per row.
    rows = x.flatten(end_dim=-2)
    if (
        prefers_onednn()
        and (x.is_cpu and x.dtype == torch.float32 and not torch.is_grad_enabled())
        and len(rows) * weight.numel() >= LEAST_ONEDNN_PRODUCT
    ):
        out = torch.ops.mkldnn._linear_pointwise(rows, weight.T.contiguous(), bias, "none", [], "")
    else:
        out = F.linear(rows, weight.T, bias)
    return out.unflatten(0, x.shape[:-1])


def fused_attention(q: Heads, k: Heads, v: Heads, axis: int, scale: float = 1.0) -> Heads:
    """softmax(scale·q·k)·v along the row or the token axis, without storing the pattern."""
    if (width := v.shape[-1]) != q.shape[-1]:  # the fused kernels take one width
        q, k, v = (F.pad(x, (0, max(width, q.shape[-1]) - x.shape[-1])) for x in (q, k, v))
    if axis == ROW_AXIS and all(x.stride(-2) == 0 and not x.requires_grad for x in (k, v)):
        # Heads that share their keys are one long run of queries, which the kernel likes better.
        queries = q.transpose(1, 2).flatten(2, 3)
        keys, values = (x[..., 0, :].transpose(1, 2) for x in (k, v))
        z = F.scaled_dot_product_attention(queries, keys, values, scale=scale)
        return z.unflatten(2, (-1, q.shape[3])).transpose(1, 2)[..., :width]
    # The other axis joins the heads or the batch, whichever needs no copy.
    merge = 2 if axis == ROW_AXIS else 0
    q4, k4, v4 = (x.flatten(merge, merge + 1).transpose(1, 2) for x in (q, k, v))
    z = F.scaled_dot_product_attention(q4, k4, v4, scale=scale)
    return z.transpose(1, 2).unflatten(merge, q.shape[merge : merge + 2])[..., :width]


def join(parts: Sequence[Tensor], axis: int = ROW_AXIS) -> Tensor:
    """`torch.cat`, without copying a lone part."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim=axis)


def tiled(step: Callable[..., Resid], axis: int, *streams: Resid, reuse: bool = False) -> Resid:
    """Apply `step` to one slice of `axis` at a time. It must not mix positions on that axis.

    With `reuse`, the result may be written over the first stream.
    """
    largest = max(streams, key=Tensor.numel)
    length = largest.shape[axis]
    n_tiles = min(length, ceil(largest.numel() / tile_elements(largest.device)))
    if n_tiles == 1:
        return step(*streams)
    size = ceil(length / n_tiles)
    first, *rest = zip(*(stream.split(size, axis) for stream in streams), strict=True)
    part = step(*first)
    if part.requires_grad:
        return torch.cat([part, *(step(*tiles) for tiles in rest)], axis)
    shape = (*part.shape[:axis], length, *part.shape[axis + 1 :])
    out = streams[0] if reuse and streams[0].shape == shape else part.new_empty(shape)
    slots = out.split(size, axis)
    slots[0].copy_(part)
    for slot, tiles in zip(slots[1:], rest, strict=True):
        slot.copy_(step(*tiles))
    return out
