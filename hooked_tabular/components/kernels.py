"""How the arithmetic is carried out: fused kernels and tiles. Nothing here changes a result."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from math import ceil, e, log2

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from hooked_tabular.core.layout import Resid
from hooked_tabular.system.devices import cpu_name

ROW_AXIS, TOKEN_AXIS = 1, 2
Heads = Float[Tensor, "batch row token head d_head"]
ByHead = Float[Tensor, "batch head position d_head"]

# Elements of the stream in one tile. On a CPU its widest activation should stay in cache; on an
# accelerator tiles only bound memory.
CPU_TILE = 2**19
ACCELERATOR_TILE = 2**26
LEAST_ONEDNN_PRODUCT = 2**23
"""Multiplications, below which oneDNN's set-up costs more than it gains."""
LEAST_ONEDNN_HEAD = 2**22
"""The same, for the product of one head's queries and keys."""
ONEDNN_SCORES = 2**21
"""Attention scores that are held at once."""
MOST_IN_GRID = 2**16 - 1
"""CUDA's attention kernels take no larger batch, and no more heads."""
LOG2_E = log2(e)

SCALED_DOWN = {
    "CPU_TILE": 2**12,
    "ACCELERATOR_TILE": 2**12,
    "LEAST_ONEDNN_PRODUCT": 1,
    "LEAST_ONEDNN_HEAD": 2**13,
    "ONEDNN_SCORES": 2**12,
    "MOST_IN_GRID": 3,
}


@contextmanager
def scaled_down() -> Iterator[None]:
    """A scope in which a hundred rows take the paths of a large table. It is process-wide."""
    before = {name: globals()[name] for name in SCALED_DOWN}
    globals().update(SCALED_DOWN)
    try:
        yield
    finally:
        globals().update(before)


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


def _plain_cpu(x: Tensor) -> bool:
    """Gradients, other devices and other precisions always take torch's own operators."""
    return x.is_cpu and x.dtype == torch.float32 and not torch.is_grad_enabled()


def _suits_onednn(x: Tensor) -> bool:
    return prefers_onednn() and _plain_cpu(x)


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None, then: str = "none") -> Tensor:
    """The weight must be contiguous, or the transpose of such a matrix."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight.T, bias, then, [], "none")


def linear(
    x: Float[Tensor, "*position d_in"],
    weight: Float[Tensor, "d_in d_out"],
    bias: Float[Tensor, " d_out"] | None = None,
    gelu: bool = False,
) -> Float[Tensor, "*position d_out"]:
    # One matrix product: on a strided tile, torch would make one small product per row.
    rows = x.reshape(-1, x.shape[-1])
    if len(rows) * weight.numel() >= LEAST_ONEDNN_PRODUCT and _suits_onednn(x):
        dense = weight if weight.T.is_contiguous() else weight.contiguous()
        out = _onednn(rows, dense, bias, "gelu" if gelu else "none")
    else:
        out = F.linear(rows, weight.T, bias)
        out = F.gelu(out) if gelu else out
    return out.view(*x.shape[:-1], weight.shape[1])


def rms_norm(x: Tensor, weight: Float[Tensor, " width"] | None, eps: float) -> Tensor:
    """On a CPU, torch's own makes three copies of its input, and this makes one."""
    if not _plain_cpu(x) or weight is None:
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
    """Through oneDNN, this is two matrix products for each head.

    A softmax ignores a shift of its scores. Centring the keys makes each query's mean score 0, so
    its largest weight cannot underflow, which saves the usual passes for the maximum. A head whose
    weights overflow is done again by the plain operator.
    """
    if q.shape[2] * k.shape[2] * q.shape[3] < LEAST_ONEDNN_HEAD or not _suits_onednn(q):
        return _attend_in_torch(q, k, v, scale)
    centred = (k - k.mean(dim=2, keepdim=True)).mul_(scale * LOG2_E)
    heads = (x.flatten(0, 1) for x in (q, centred.mT.contiguous(), v.contiguous()))
    n_runs, parts, totals = ceil(q.shape[2] * k.shape[2] / ONEDNN_SCORES), [], []
    for queries, keys, values in zip(*heads, strict=True):
        for run in queries.chunk(n_runs):
            weights = _onednn(run, keys).exp2_()
            totals.append(weights.sum(dim=1))
            parts.append(_onednn(weights, values))
            del weights  # so that the next ones take their place in the processor's cache
    z, total = torch.cat(parts).view(q.shape), torch.cat(totals).view(*q.shape[:3], 1)
    bad = ~(z.div_(total).sum(dim=(2, 3)) + total.sum(dim=(2, 3))).isfinite()
    if bad.any():
        q, k, v = (x[bad][None] for x in (q, k, v))
        z[bad] = _attend_in_torch(q, k, v, scale)[0]
    return z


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
) -> Resid:
    """Apply `step` to one slice of `axis` at a time. It must not mix positions on that axis.

    With `reuse`, the result may be written over the first stream. An embedding's `growth` is the
    number of elements that it makes of each one.
    """
    if axis is None:
        return step(*streams)
    largest = max(streams, key=Tensor.numel)
    length = largest.shape[axis]
    n_tiles = min(length, ceil(growth * largest.numel() / tile_elements(largest.device)))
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
