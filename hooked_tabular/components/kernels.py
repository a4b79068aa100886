"""How the arithmetic is carried out: fused kernels and tiles. Nothing here changes a result."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import ceil
from threading import Lock
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from hooked_tabular.components import avx512
from hooked_tabular.components.avx512 import ByHead
from hooked_tabular.core.layout import Resid
from hooked_tabular.system import threads

ROW_AXIS, TOKEN_AXIS = 1, 2
Heads = Float[Tensor, "batch row token head d_head"]

# Elements of the stream in one tile. On a CPU its widest activation should stay in cache; on an
# accelerator tiles only bound memory.
CPU_TILE = 2**19
ACCELERATOR_TILE = 2**26
LEAST_TILE = 2**18
"""A smaller one is not worth a core of its own."""
LEAST_PRODUCT = 2**23
"""Multiplications, below which torch's own product is faster than the AVX-512 one."""
LEAST_ATTENTION = 2**21
"""The same for attention, counting those of its queries by its keys."""
LEAST_HEAD_WITH_GRADIENT = 2**17
"""The same for its backward pass, counting the scores of one head."""
MOST_IN_GRID = 2**16 - 1
"""CUDA's attention kernels take no larger batch, and no more heads."""

SCALED_DOWN: dict[str, Any] = {
    "CPU_TILE": 2**12,
    "ACCELERATOR_TILE": 2**12,
    "LEAST_PRODUCT": 1,
    "LEAST_ATTENTION": 1,
    "LEAST_HEAD_WITH_GRADIENT": 1,
    "MOST_IN_GRID": 3,
}


@contextmanager
def scaled_down() -> Iterator[None]:
    """A scope in which a hundred rows take the paths of a large table. It is process-wide."""
    with patch.multiple(__name__, **SCALED_DOWN), patch.object(avx512, "MOST_SCORES", 2**13):
        yield


def tile_elements(device: torch.device) -> int:
    return CPU_TILE if device.type == "cpu" else ACCELERATOR_TILE


def _suits_avx512(x: Tensor) -> bool:
    """Autocast and `torch.func` know only torch's own operators."""
    rewritten = torch.is_autocast_enabled("cpu") or torch._C._are_functorch_transforms_active()
    return x.is_cpu and x.dtype != torch.float64 and not rewritten and avx512.is_faster()


def linear(
    x: Float[Tensor, "*position d_in"],
    weight: Float[Tensor, "d_in d_out"],
    bias: Float[Tensor, " d_out"] | None = None,
    gelu: bool = False,
) -> Float[Tensor, "*position d_out"]:
    # One matrix product: on a strided tile, torch would make one small product per row.
    rows = x.reshape(-1, x.shape[-1])
    large = len(rows) * weight.numel() >= LEAST_PRODUCT
    if not (large and x.dtype == torch.float32 and _suits_avx512(x)):
        out = F.linear(rows, weight.T, bias)
    elif torch.is_grad_enabled():
        out = avx512.Product.apply(rows, weight, bias)
    else:
        out, gelu = avx512.product(rows, weight, bias, gelu), False
    out = F.gelu(out) if gelu else out
    return out.view(*x.shape[:-1], weight.shape[1])


def rms_norm(x: Tensor, weight: Float[Tensor, " width"] | None, eps: float) -> Tensor:
    """On a CPU, torch's own makes three copies of its input, and this makes one."""
    if not x.is_cpu or x.dtype != torch.float32 or torch.is_grad_enabled() or weight is None:
        return F.rms_norm(x, x.shape[-1:], weight, eps)
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return (x * (length.square() / x.shape[-1] + eps).rsqrt()).mul_(weight)


def fused_attention(q: Heads, k: Heads, v: Heads, axis: int, scale: float = 1.0) -> Heads:
    """softmax(scale·q·k)·v along the row or the token axis, without storing the pattern."""
    if (width := v.shape[-1]) != q.shape[-1]:  # the fused kernels take one width
        q, k, v = (F.pad(x, (0, max(width, q.shape[-1]) - x.shape[-1])) for x in (q, k, v))
    if axis == ROW_AXIS and all(x.stride(-2) == 0 and not x.requires_grad for x in (k, v)):
        # Heads that share their keys are one long run of queries, which the kernel likes better.
        queries = q.transpose(1, 2).flatten(2, 3)
        keys, values = (x[..., 0, :].transpose(1, 2) for x in (k, v))
        z = _attend(queries, keys, values, scale)
        return z.unflatten(2, (-1, q.shape[3])).transpose(1, 2)[..., :width]
    # The other axis joins the heads or the batch, whichever needs no copy.
    merge = 2 if axis == ROW_AXIS else 0
    queries, keys, values = (x.flatten(merge, merge + 1).transpose(1, 2) for x in (q, k, v))
    z = _attend(queries, keys, values, scale)
    return z.transpose(1, 2).unflatten(merge, q.shape[merge : merge + 2])[..., :width]


def with_key_bias(q: Heads, k: Heads, bias: Float[Tensor, "batch row"]) -> tuple[Heads, Heads]:
    """Queries and keys whose products are larger by each key row's bias, so no pattern is needed.

    Each query gets a further 1, and each key its bias. An accelerator's fused kernels take only
    widths in steps of 8, so zeros follow there.
    """
    extra = 1 if q.is_cpu else 8 - q.shape[-1] % 8
    column = F.pad(bias.to(k)[:, :, None, None, None], (0, extra - 1))
    wide_k = torch.cat([k, column.expand(*k.shape[:-1], extra)], dim=-1)
    return F.pad(q, (0, extra), value=1), wide_k


def _attend(q: ByHead, k: ByHead, v: ByHead, scale: float) -> ByHead:
    of_head = q.shape[2] * k.shape[2]
    large = q.numel() * k.shape[2] >= LEAST_ATTENTION
    if large and _suits_avx512(q):
        with_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
        if not with_gradient or of_head >= LEAST_HEAD_WITH_GRADIENT:
            return avx512.Attention.apply(q.float(), k.float(), v.float(), scale).to(q.dtype)
    return _attend_in_torch(q, k, v, scale)


def _attend_in_torch(q: ByHead, k: ByHead, v: ByHead, scale: float) -> ByHead:
    for axis in (0, 1):
        if q.shape[axis] > MOST_IN_GRID:
            parts = zip(*(x.split(MOST_IN_GRID, axis) for x in (q, k, v)), strict=True)
            return torch.cat([_attend_in_torch(q, k, v, scale) for q, k, v in parts], axis)
    if q.is_mps:  # some releases misread permuted inputs there (pytorch#181133)
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    return F.scaled_dot_product_attention(q, k, v, scale=scale)


def join(parts: Sequence[Tensor], axis: int = ROW_AXIS) -> Tensor:
    """`torch.cat`, without copying a lone part."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim=axis)


def tiled(
    step: Callable[..., Resid],
    axis: int | None,
    *streams: Resid,
    reuse: bool = False,
    growth: int = 1,
    owner: nn.Module | None = None,
) -> Resid:
    """Apply `step` to slices of `axis`, side by side. It must not mix positions on that axis.

    With `reuse`, the result may be written over the first stream. An embedding's `growth` is the
    number of elements that it makes of each one. If the `owner` of `step` holds a user's code,
    the slices stay in this thread.
    """
    if axis is None:
        return step(*streams)
    largest = max(streams, key=Tensor.numel)
    length, device = largest.shape[axis], largest.device
    grad = torch.is_grad_enabled()
    size = tile_length(growth * largest.numel(), length, device, grad)
    if size >= length:
        return step(*streams)
    tiles = list(zip(*(stream.split(size, axis) for stream in streams), strict=True))
    if grad:  # autograd's order of sums would depend on which thread made each tile
        return torch.cat([step(*tile) for tile in tiles], axis)
    making, made = Lock(), list[Resid]()

    def fill(number: int) -> None:
        part = step(*tiles[number])
        with making:
            if not made:
                shape = (*part.shape[:axis], length, *part.shape[axis + 1 :])
                same = reuse and streams[0].shape == shape
                made.append(streams[0] if same else part.new_empty(shape))
        made[0].narrow(axis, number * size, part.shape[axis]).copy_(part)

    at_once = len(tiles) if owner is None or threads.may_share(owner) else 1
    list(threads.in_rounds(fill, range(len(tiles)), device, at_once))
    return made[0]


def tile_length(n_elements: int, length: int, device: torch.device, grad: bool = False) -> int:
    """How much of an axis of this length one tile has. Every core gets as many, if it can."""
    n_tiles = ceil(n_elements / tile_elements(device))
    if not grad and n_elements >= 2 * LEAST_TILE:
        cores = min(threads.n_cores(device), n_elements // LEAST_TILE)
        n_tiles = cores * ceil(n_tiles / cores)
    return ceil(length / max(n_tiles, 1))
