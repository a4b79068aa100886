"""Attention within a row and across rows."""

from collections.abc import Mapping
from typing import Any, Literal

import torch.nn.functional as F
from einops import einsum
from jaxtyping import Float
from torch import Tensor, nn

from hooked_tabular.components.head_maps import HeadMap
from hooked_tabular.components.kernels import (
    ROW_AXIS,
    TOKEN_AXIS,
    Heads,
    fused_attention,
    join,
    linear,
    with_key_bias,
)
from hooked_tabular.components.sublayer import ANYTHING, Mixes, Style, Sublayer
from hooked_tabular.components.weights import random_weight
from hooked_tabular.core.hooks import HookPoint
from hooked_tabular.core.layout import Crop, Resid
from hooked_tabular.core.run import Run

TestReads = Literal["same", "first head", "first two heads", "own weights"]
Pairings = list[tuple[Heads, Heads, Heads]]
"""Consecutive runs of queries, each with the keys and values that it reads."""


class Projections(nn.Module):
    """One set of query, key, value and output weights."""

    def add_projections(self, style: Style, n_heads: int) -> None:
        d_model, d_head = style.d_model, style.d_head or style.d_model // n_heads
        # Stored transposed, so that all heads together are one matrix without a copy.
        self.W_Q, self.W_K, self.W_V = (
            nn.Parameter(random_weight(n_heads, d_head, d_model, fan_in=d_model).data.mT)
            for _ in range(3)
        )
        self.W_O = random_weight(n_heads, d_head, d_model, fan_in=n_heads * d_head)
        self.b_Q, self.b_K, self.b_V = (style.new_bias(n_heads, d_head) for _ in range(3))
        self.b_O = style.new_bias(d_model)

    def keys_and_values(self, x: Resid) -> tuple[Heads, Heads]:
        return to_heads(x, self.W_K, self.b_K), to_heads(x, self.W_V, self.b_V)


class Attention(Sublayer, Projections):
    """Hook points and the softmax. Subclasses say who attends to whom.

    With `cross`, keys come from a second stream, which goes through the pre-norm or one of its own.
    """

    mixed_axis: int
    mixes: Mixes

    def __init__(
        self,
        style: Style,
        n_heads: int,
        key_axes: str,
        pattern_axes: str,
        head_maps: Mapping[str, HeadMap] | None,
        cross: bool = False,
        test_keys: bool = False,
    ) -> None:
        super().__init__(style)
        self.add_projections(style, n_heads)
        self.n_heads, d_head = n_heads, self.W_Q.shape[-1]
        self.scale = d_head**-0.5
        self.head_maps = nn.ModuleDict(head_maps)
        query_axes = f"batch {style.rows} token"
        sizes: dict[str, Any] = {"head": n_heads, "d_head": d_head, "d_model": style.d_model}
        if cross:
            own = style.source_norm
            self.source_norm = None if own is None else nn.RMSNorm(style.d_model, own.eps)
            self.hook_source = HookPoint(f"{key_axes} d_model", **sizes)
        self.hook_q = HookPoint(f"{query_axes} head d_head", "inner", **sizes)
        self.hook_k = HookPoint(f"{key_axes} head d_head", "inner", **sizes)
        self.hook_v = HookPoint(f"{key_axes} head d_head", "inner", **sizes)
        if test_keys:
            self.hook_k_test = HookPoint(f"{key_axes} head d_head", **sizes)
            self.hook_v_test = HookPoint(f"{key_axes} head d_head", **sizes)
        self.hook_attn_scores = HookPoint(pattern_axes, "scores", **sizes)
        self.hook_pattern = HookPoint(pattern_axes, "pattern", **sizes)
        self.hook_z = HookPoint(f"{query_axes} head d_head", "inner", **sizes)
        self.hook_result = HookPoint(f"{query_axes} head d_model", **sizes)

    def mixing(self) -> Mixes:
        return super().mixing() if self._maps_mix() <= set(self.mixes) else ANYTHING

    def _maps_mix(self) -> set[str]:
        return {what for one in self.head_maps.values() for what in getattr(one, "mixes", ANYTHING)}

    def branch(self, x: Resid, run: Run, keep: Crop, *source: Resid) -> Resid:
        return self.project(self.hook_z(self._head_outputs(x, run, keep, *source), run), run)

    def _head_outputs(self, x: Resid, run: Run, keep: Crop, *source: Resid) -> Heads:
        return self._attend(*self.prepare(x, run, keep, *source), run)

    def prepare(self, x: Resid, run: Run, keep: Crop, *source: Resid) -> tuple[Pairings, float]:
        """The queries, keys and values, and the factor that the scores still lack."""
        x = x.contiguous()
        if source:
            assert self.pre_norm is not None
            keyed = self.hook_source((self.source_norm or self.pre_norm.fused)(source[0]), run)
        else:
            keyed = self.key_positions(x, run)
        k, v = self.keys_and_values(keyed)
        v = self._with_labels(v, run)
        q, k, scale = self._queries_and_keys(x, k, run, keep)
        k, v = self.hook_k(k, run), self.hook_v(v, run)
        return self.pairings(q, k, v, keyed, run), scale

    def _with_labels(self, v: Heads, run: Run) -> Heads:
        return v

    def _queries_and_keys(
        self, x: Resid, k: Heads, run: Run, keep: Crop
    ) -> tuple[Heads, Heads, float]:
        """Both after the head maps, and the factor that their product still lacks."""
        asking = x if "tokens" in self._maps_mix() else keep(x)
        q = join([to_heads(part, w.W_Q, w.b_Q) for part, w in self.by_weights(asking, run)])
        for head_map in self.head_maps.values():
            q, k = head_map(q, k)
        q, scale = keep(q), self.scale
        if run.sees(self.hook_q):  # else the kernel scales, which saves a pass
            q, scale = self.hook_q(q * scale, run), 1.0
        return q, k, scale

    def weights_for(self, test_rows: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The W_Q, W_K, W_V and W_O that a test row's query meets, or any other row's."""
        return self.W_Q, self.W_K, self.W_V, self.W_O

    def key_positions(self, x: Resid, run: Run) -> Resid:
        """The part of the input that keys and values are made from."""
        return x

    def by_weights(self, x: Tensor, run: Run) -> list[tuple[Tensor, Projections]]:
        """Consecutive runs of rows, each with the weights that its queries and outputs use."""
        return [(x, self)]

    def pairings(self, q: Heads, k: Heads, v: Heads, keyed: Resid, run: Run) -> Pairings:
        return [(q, k, v)]

    def project(self, z: Heads, run: Run) -> Resid:
        """The branch's output, given the heads' outputs."""
        parts = self.by_weights(z, run)
        if not run.sees(self.hook_result):
            return join([linear(p.flatten(-2), w.W_O.flatten(0, 1), w.b_O) for p, w in parts])
        to_model = "... head d_head, head d_head d_model -> ... head d_model"
        result = join([einsum(part, w.W_O, to_model) for part, w in parts])
        out = self.hook_result(result, run).sum(dim=-2)
        return out if self.b_O is None else out + self.b_O

    def output_of(self, z: Heads, run: Run) -> Resid:
        """What the sublayer adds to the stream, given the heads' outputs."""
        return self.emit(self.project(z, run), run)

    def _attend(self, pairings: Pairings, scale: float, run: Run) -> Heads:
        axis = self.mixed_axis
        if run.row_bias is not None and "key_row" in self.hook_k.axes:
            bias = F.pad(run.row_bias / scale, (run.layout.n_thinking, 0))
            pairings = [(*with_key_bias(q, k, bias), v) for q, k, v in pairings]
        if not (run.sees(self.hook_attn_scores) or run.sees(self.hook_pattern)):
            return join([fused_attention(q, k, v, axis, scale) for q, k, v in pairings], axis)
        queries, keys = (
            f"batch {mixed} free head d_head"
            if axis == ROW_AXIS
            else f"batch free {mixed} head d_head"
            for mixed in ("query", "key")
        )
        pairs = "batch free head query key"
        product = f"{queries}, {keys} -> {pairs}"
        scores = join([einsum(q * scale, k, product) for q, k, _ in pairings], -2)
        pattern = self.hook_pattern(self.hook_attn_scores(scores, run).softmax(dim=-1), run)
        parts = pattern.split([q.shape[axis] for q, _, _ in pairings], dim=-2)
        z = [
            einsum(part, v, f"{pairs}, {keys} -> {queries}")
            for part, (_, _, v) in zip(parts, pairings, strict=True)
        ]
        return join(z, axis)


class FeatureAttention(Attention):
    """Every token of a row attends to every token of that row."""

    mixed_axis, mixes = TOKEN_AXIS, ("tokens",)

    def __init__(
        self, style: Style, n_heads: int, head_maps: Mapping[str, HeadMap] | None = None
    ) -> None:
        super().__init__(
            style, n_heads, "batch row token", "batch row head token key_token", head_maps
        )


class InducingAttention(Attention):
    """Down each token position, the inducing points attend to the context rows."""

    mixed_axis, mixes = ROW_AXIS, ("context",)

    def __init__(
        self, style: Style, n_heads: int, head_maps: Mapping[str, HeadMap] | None = None
    ) -> None:
        pattern_axes = "batch token head inducing key_row"
        super().__init__(style, n_heads, "batch key_row token", pattern_axes, head_maps, cross=True)


class SampleAttention(Attention):
    """Down each token position, every row attends to the context rows or to inducing points.

    Test queries read the same keys and values as the others, or only those of the first head, or
    half of them each those of the first two heads. Or they have all four projections to themselves
    (under `test`, without biases or head maps).
    """

    mixed_axis, mixes = ROW_AXIS, ("context",)

    def __init__(
        self,
        style: Style,
        n_heads: int,
        head_maps: Mapping[str, HeadMap] | None = None,
        test_reads: TestReads = "same",
        keys: Literal["key_row", "inducing"] = "key_row",
    ) -> None:
        axes = f"batch {keys} token", f"batch token head row {keys}"
        super().__init__(style, n_heads, *axes, head_maps, cross=keys == "inducing", test_keys=True)
        self.test_reads = test_reads
        if test_reads == "own weights":
            self.test = Projections()
            self.test.add_projections(style, n_heads)

    def forward(self, x: Resid, run: Run, keep: Crop, *source: Resid, reuse: bool = False) -> Resid:
        """Kept keys and values take the source's place, so that they are tiled with the stream."""
        if self.path in run.kept:
            source = tuple(part[:, :, keep.tokens] for part in run.kept[self.path])
        return super().forward(x, run, keep, *source, reuse=reuse)

    def _head_outputs(self, x: Resid, run: Run, keep: Crop, *source: Resid) -> Heads:
        if self.path not in run.kept:
            return super()._head_outputs(x, run, keep, *source)
        k, v = source  # as test rows read them, so the keys have been through the head maps
        q, _, scale = self._queries_and_keys(x.contiguous(), k, run, keep)
        return self._attend([(q, k, v)], scale, run)

    def weights_for(self, test_rows: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        w = self.test if test_rows and self.test_reads == "own weights" else self
        w_k, w_v = (self._as_test_rows_read(x, 0) if test_rows else x for x in (w.W_K, w.W_V))
        return w.W_Q, w_k, w_v, w.W_O

    def _as_test_rows_read(self, x: Tensor, head_axis: int) -> Tensor:
        if self.test_reads == "first head":
            return x.narrow(head_axis, 0, 1).expand_as(x)
        if self.test_reads == "first two heads":
            return x.narrow(head_axis, 0, 2).repeat_interleave(self.n_heads // 2, head_axis)
        return x

    def key_positions(self, x: Resid, run: Run) -> Resid:
        return x[:, : run.layout.n_keys]

    def by_weights(self, x: Tensor, run: Run) -> list[tuple[Tensor, Projections]]:
        if self.test_reads != "own weights":
            return [(x, self)]
        return [(x[:, : -run.layout.n_test], self), (x[:, -run.layout.n_test :], self.test)]

    def pairings(self, q: Heads, k: Heads, v: Heads, keyed: Resid, run: Run) -> Pairings:
        k_test, v_test = self._as_test_rows_read(k, -2), self._as_test_rows_read(v, -2)
        n_test = run.layout.n_test
        if self.test_reads == "own weights":
            k_test, v_test = self.test.keys_and_values(keyed)
        k_test, v_test = self.hook_k_test(k_test, run), self.hook_v_test(v_test, run)
        if q.shape[1] == n_test or (k_test is k and v_test is v):
            return [(q, k_test, v_test)]
        return [(q[:, :-n_test], k, v), (q[:, -n_test:], k_test, v_test)]


class LabelledAttention(SampleAttention):
    """Sample attention whose values also hold the context's labels, and whose heads have gates.

    The labels come from the run's layout, not from the stream: `labels` embeds them, and `W_L`
    maps that into each head's values. A gate reads the queries of all heads before their head
    maps. It comes before `hook_z`, so that z alone gives the output.
    """

    mixes = ("context",)

    def __init__(
        self,
        style: Style,
        n_heads: int,
        head_maps: Mapping[str, HeadMap],
        labels: nn.Module,
        d_label: int,
    ) -> None:
        super().__init__(style, n_heads, head_maps)
        self.labels, d_head = labels, self.W_Q.shape[-1]
        self.W_L = random_weight(n_heads, d_label, d_head, fan_in=d_label)
        self.W_gate = random_weight(n_heads * d_head, n_heads, fan_in=n_heads * d_head)
        self.hook_label = HookPoint("batch context_row d_label", d_label=d_label)
        self.hook_gate = HookPoint("batch row token head", head=n_heads)

    def running_order(self) -> list[str]:
        order = super().running_order()
        for point, following in ((self.hook_label, self.hook_q), (self.hook_gate, self.hook_z)):
            order.remove(point.name)
            order.insert(order.index(following.name), point.name)
        return order

    def branch(self, x: Resid, run: Run, keep: Crop, *source: Resid) -> Resid:
        z = self._head_outputs(x, run, keep, *source)
        # The product of the weights is far smaller than the queries.
        to_gates = self.W_Q.mT.flatten(0, 1).T @ self.W_gate
        bias = None if self.b_Q is None else self.b_Q.flatten() @ self.W_gate
        gate = self.hook_gate(linear(keep(x), to_gates, bias).sigmoid(), run)
        return self.project(self.hook_z(z * gate[..., None], run), run)

    def _with_labels(self, v: Heads, run: Run) -> Heads:
        labels = self.hook_label(self.labels(run.layout.context_labels.to(v.device)), run)
        every_key = F.pad(labels, (0, 0, run.layout.n_thinking, 0))
        return v + to_heads(every_key[:, :, None], self.W_L, None)


def is_plain_row_attention(sublayer: Sublayer) -> bool:
    """Whether it reads other rows only by the code above, which heeds a run's bias and keys."""
    kind = type(sublayer)
    return any(
        isinstance(sublayer, ours) and (kind.branch, kind.forward) == (ours.branch, ours.forward)
        for ours in (SampleAttention, LabelledAttention, InducingAttention)
    )


def to_heads(
    x: Resid,
    weight: Float[Tensor, "head d_model d_head"],
    bias: Float[Tensor, "head d_head"] | None,
) -> Heads:
    n_heads, _, d_head = weight.shape
    flat = linear(x, weight.mT.flatten(0, 1).T, None if bias is None else bias.flatten())
    return flat.unflatten(-1, (n_heads, d_head))
