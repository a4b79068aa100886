"""Attention within a row and across rows."""

from collections.abc import Sequence

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor, nn

from hooked_tabular.components.kernels import (
    ROW_AXIS,
    TOKEN_AXIS,
    Heads,
    fused_attention,
    linear,
)
from hooked_tabular.components.norm import Norm
from hooked_tabular.components.sublayer import Sublayer
from hooked_tabular.hooks import HookPoint
from hooked_tabular.layout import Crop, Layout, Resid

HEAD_AXES = "batch row token head d_head"


class Attention(Sublayer):
    """Weights, hook points and the softmax. Subclasses say who attends to whom."""

    mixed_axis: int
    key_axes: str
    pattern_axes: str

    def __init__(self, d_model: int, n_heads: int, d_head: int, **norms: Norm) -> None:
        super().__init__(d_model, **norms)
        self.n_heads = n_heads
        self.scale = d_head**-0.5
        # Stored transposed, so that all heads together are one matrix without a copy.
        self.W_Q, self.W_K, self.W_V = (
            nn.Parameter(torch.empty(n_heads, d_head, d_model).mT) for _ in range(3)
        )
        self.W_O = nn.Parameter(torch.empty(n_heads, d_head, d_model))
        sizes = {"head": n_heads, "d_head": d_head, "d_model": d_model}
        self.hook_q = HookPoint(HEAD_AXES, **sizes)
        self.hook_k = HookPoint(self.key_axes, **sizes)
        self.hook_v = HookPoint(self.key_axes, **sizes)
        self.hook_attn_scores = HookPoint(self.pattern_axes, **sizes)
        self.hook_pattern = HookPoint(self.pattern_axes, **sizes)
        self.hook_z = HookPoint(HEAD_AXES, **sizes)
        self.hook_result = HookPoint("batch row token head d_model", **sizes)

    def branch(self, x: Resid, layout: Layout, keep: Crop) -> Resid:
        x = x.contiguous()
        source = self.key_positions(x, layout)
        q = self.hook_q(to_heads(keep(x), self.W_Q) * self.scale, layout)
        k = self.hook_k(to_heads(source, self.W_K), layout)
        v = self.hook_v(to_heads(source, self.W_V), layout)
        z = self._attend(self.pairings(q, k, v, layout), layout)
        return self.project(self.hook_z(z, layout), layout)

    def key_positions(self, x: Resid, layout: Layout) -> Resid:
        """The part of the input that keys and values are made from."""
        return x

    def pairings(
        self, q: Heads, k: Heads, v: Heads, layout: Layout
    ) -> list[tuple[Heads, Heads, Heads]]:
        """Consecutive runs of queries, each with the keys and values that it reads."""
        return [(q, k, v)]

    def project(self, z: Heads, layout: Layout) -> Resid:
        """The branch's output, given the heads' outputs."""
        if not self.hook_result.active:
            return linear(z.flatten(-2), self.W_O.flatten(0, 1))
        result = einsum(z, self.W_O, "... head d_head, head d_head d_model -> ... head d_model")
        return self.hook_result(result, layout).sum(dim=-2)

    def _attend(self, pairings: list[tuple[Heads, Heads, Heads]], layout: Layout) -> Heads:
        axis = self.mixed_axis
        if not (self.hook_attn_scores.active or self.hook_pattern.active):
            return _join([fused_attention(q, k, v, axis) for q, k, v in pairings], axis)
        queries, keys, pairs = HEAD_AXES, self._key_pattern, self.pattern_axes
        scores = _join([einsum(q, k, f"{queries}, {keys} -> {pairs}") for q, k, _ in pairings], -2)
        pattern = self.hook_pattern(self.hook_attn_scores(scores, layout).softmax(dim=-1), layout)
        parts = pattern.split([q.shape[axis] for q, _, _ in pairings], dim=-2)
        z = [
            einsum(part, v, f"{pairs}, {keys} -> {queries}")
            for part, (_, _, v) in zip(parts, pairings, strict=True)
        ]
        return _join(z, axis)

    @property
    def _key_pattern(self) -> str:
        query, key = self.pattern_axes.split()[-2:]
        return HEAD_AXES.replace(query, key)


class FeatureAttention(Attention):
    """Every token of a row attends to every token of that row."""

    mixed_axis, free_axis = TOKEN_AXIS, ROW_AXIS
    key_axes = HEAD_AXES
    pattern_axes = "batch row head token key_token"

    def needs(self, keep: Crop) -> Crop:
        return Crop(rows=keep.rows)


class SampleAttention(Attention):
    """Down each token position, every row attends to the context rows.

    With `test_reads_first_head`, all heads of a test query read the keys and values of head 0.
    """

    mixed_axis, free_axis = ROW_AXIS, TOKEN_AXIS
    key_axes = "batch key_row token head d_head"
    pattern_axes = "batch token head row key_row"

    def __init__(
        self, d_model: int, n_heads: int, d_head: int, test_reads_first_head: bool, **norms: Norm
    ) -> None:
        super().__init__(d_model, n_heads, d_head, **norms)
        self.test_reads_first_head = test_reads_first_head
        self.hook_k_test = HookPoint(self.key_axes, head=n_heads, d_head=d_head)
        self.hook_v_test = HookPoint(self.key_axes, head=n_heads, d_head=d_head)

    def needs(self, keep: Crop) -> Crop:
        return Crop(tokens=keep.tokens)

    def key_positions(self, x: Resid, layout: Layout) -> Resid:
        return x[:, : layout.n_keys]

    def pairings(
        self, q: Heads, k: Heads, v: Heads, layout: Layout
    ) -> list[tuple[Heads, Heads, Heads]]:
        q_context, q_test = q.split([q.shape[1] - layout.n_test, layout.n_test], dim=1)
        k_test = self.hook_k_test(self._for_test(k), layout)
        v_test = self.hook_v_test(self._for_test(v), layout)
        test = (q_test, k_test, v_test)
        return [(q_context, k, v), test] if q_context.shape[1] else [test]

    def _for_test(self, x: Heads) -> Heads:
        return x[..., :1, :].expand_as(x) if self.test_reads_first_head else x


def to_heads(x: Resid, weight: Float[Tensor, "head d_model d_head"]) -> Heads:
    n_heads, _, d_head = weight.shape
    return linear(x, weight.mT.flatten(0, 1).T).unflatten(-1, (n_heads, d_head))


def _join(parts: Sequence[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim=axis)
