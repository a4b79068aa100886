"""Matrix products and attention for AMD processors with AVX-512, which torch's own leave unused.

Products go to oneDNN, which is part of torch, and attention to ONNX Runtime. Neither has a
gradient, so the two backward passes are written here.
"""

import os
from functools import cache, lru_cache
from math import ceil, e, log2
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.autograd.function import once_differentiable

from hooked_tabular.system import threads
from hooked_tabular.system.devices import cpu_name

ByHead = Float[Tensor, "batch head position d_head"]
Matrix = Float[Tensor, "height width"]

LEAST_SHARED = 2**26
"""Multiplications of queries by keys, below which attention is not worth a second core."""
MOST_SCORES = 2**26
"""Of one call. ONNX Runtime holds them all if it cannot learn the size of the processor's cache."""
SCORES_IN_CACHE = 2**19
"""Those that the backward pass holds at once."""


@cache
def is_faster() -> bool:
    return (
        torch.backends.cpu.get_cpu_capability() == "AVX512"
        and "AMD" in cpu_name()
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    )


def product(x: Matrix, weight: Matrix, bias: Tensor | None = None, gelu: bool = False) -> Matrix:
    """x·weight + bias, without a gradient."""
    dense = weight if weight.T.is_contiguous() else weight.contiguous()
    then = "gelu" if gelu else "none"
    return torch.ops.mkldnn._linear_pointwise.default(x, dense.T, bias, then, [], "none")


class Product(torch.autograd.Function):
    """`product`, with gradients of any order."""

    @staticmethod
    def forward(ctx: Any, x: Matrix, weight: Matrix, bias: Tensor | None) -> Matrix:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, above: Matrix) -> tuple[Tensor | None, ...]:
        (x, weight), (of_x, of_weight, of_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            Product.apply(above, weight.T, None) if of_x else None,
            Product.apply(x.T, above, None) if of_weight else None,
            above.sum(dim=0) if of_bias else None,
        )


class Attention(torch.autograd.Function):
    """softmax(scale·q·k)·v."""

    @staticmethod
    def forward(ctx: Any, q: ByHead, k: ByHead, v: ByHead, scale: float) -> ByHead:
        z = _attend(q, k, v, scale)
        ctx.save_for_backward(q, k, v, z)
        ctx.scale = scale
        return z

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, above: ByHead) -> tuple[Tensor | None, ...]:
        tensors = (*ctx.saved_tensors, above)
        heads = [(batch, head) for batch in range(len(above)) for head in range(above.shape[1])]
        gradients = threads.side_by_side(
            lambda at: _head_gradients(ctx.scale, *(x[at] for x in tensors)), heads, above.device
        )
        stacked = (torch.stack(parts) for parts in zip(*gradients, strict=True))
        return *(x.view(*above.shape[:2], *x.shape[1:]) for x in stacked), None


def _attend(q: ByHead, k: ByHead, v: ByHead, scale: float) -> ByHead:
    """In parts along the batch or the heads, and then the queries."""
    n_scores, axis = q.shape[:3].numel() * k.shape[2], int(q.shape[1] > len(q))
    n_shared = min(threads.n_cores(q.device), n_scores * q.shape[3] // LEAST_SHARED)
    n_parts = max(n_shared, ceil(n_scores / MOST_SCORES))
    if n_parts == 1:
        return _fused(q, k, v, scale)
    z, n_runs = torch.empty_like(q), ceil(n_parts / q.shape[axis])
    parts = [
        (slot, run, keys, values)
        for slots, runs, keys, values in zip(
            *(x.chunk(n_parts, axis) for x in (z, q, k, v)), strict=True
        )
        for slot, run in zip(slots.chunk(n_runs, 2), runs.chunk(n_runs, 2), strict=True)
    ]
    threads.side_by_side(lambda part: part[0].copy_(_fused(*part[1:], scale)), parts, q.device)
    return z


def _fused(q: ByHead, k: ByHead, v: ByHead, scale: float) -> ByHead:
    arrays = (x.detach().transpose(1, 2).flatten(2).numpy() for x in (q, k, v))
    [z] = _session(q.shape[1], scale).run(["z"], dict(zip("qkv", arrays, strict=True)))
    return torch.from_numpy(z).unflatten(2, (q.shape[1], -1)).transpose(1, 2)


@lru_cache(maxsize=256)
def _session(n_heads: int, scale: float) -> Any:
    """A graph of one operator, which runs in the thread that calls it and keeps no memory."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # else it reports its use to its maker
    import onnx.parser
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # in case it was imported before
    graph = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 17, "com.microsoft" : 1]>
        attention (float[B, Q, D] q, float[B, K, D] k, float[B, K, D] v) => (float[B, Q, D] z) {{
            z = com.microsoft.MultiHeadAttention
                <num_heads = {n_heads}, scale = {scale:.17e}> (q, k, v)
        }}""")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
    options.enable_mem_pattern = False
    providers = ["CPUExecutionProvider"]
    return onnxruntime.InferenceSession(graph.SerializeToString(), options, providers)


def _head_gradients(
    scale: float, q: Matrix, k: Matrix, v: Matrix, z: Matrix, above: Matrix
) -> tuple[Matrix, Matrix, Matrix]:
    """Those of q, k and v, given that of z. The pattern is made again, a few queries at a time."""
    keys, values, k = (k * (scale * log2(e))).T, v.contiguous().T, k.contiguous()
    of_q, of_k, of_v = [], k.new_zeros(()), k.new_zeros(())
    n_runs = ceil(len(q) * len(k) / SCORES_IN_CACHE)
    for queries, output, slope in zip(*(x.chunk(n_runs) for x in (q, z, above)), strict=True):
        weights = product(queries.contiguous(), keys)
        # Below 2⁻⁶⁴ a weight counts for nothing, and far below it exp2 is slow.
        weights.sub_(weights.amax(dim=1, keepdim=True)).clamp_(min=-64).exp2_()
        slope = slope / weights.sum(dim=1, keepdim=True)
        of_scores = product(slope, values).sub_((slope * output).sum(dim=1, keepdim=True))
        of_scores.mul_(weights)
        of_q.append(product(of_scores, k))
        of_k = product(queries.T, of_scores).add_(of_k)
        of_v = product(slope.T, weights).add_(of_v)
        del weights, of_scores  # so that the next ones take their place in the processor's cache
    return torch.cat(of_q).mul_(scale), of_k.T * scale, of_v.T
