"""Maps that some models apply to each head's queries or keys before their product."""

import math
from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from hooked_tabular.components.kernels import ROW_AXIS, Heads, linear, rms_norm
from hooked_tabular.components.mlp import two_layers
from hooked_tabular.components.sublayer import ANYTHING, Mixes
from hooked_tabular.components.weights import initial


class HeadMap(nn.Module):
    """Takes queries and keys, and returns them changed."""

    mixes: Mixes = ANYTHING
    """As for a `Sublayer`."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "forward" in vars(cls) and "mixes" not in vars(cls):
            cls.mixes = ANYTHING

    def forward(self, q: Heads, k: Heads) -> tuple[Heads, Heads]:
        raise NotImplementedError


class Rotary(HeadMap):
    """RoPE over token positions. A checkpoint's frequencies replace the usual ones."""

    mixes = ("tokens",)
    frequencies: Float[Tensor, " pair"]

    def __init__(self, d_head: int, interleaved: bool) -> None:
        super().__init__()
        self.partner_axis = -1 if interleaved else -2
        n_pairs = d_head // 2
        usual = initial((n_pairs,), lambda: 10_000 ** -(torch.arange(n_pairs) / n_pairs))
        self.register_buffer("frequencies", usual)

    def forward(self, q: Heads, k: Heads) -> tuple[Heads, Heads]:
        angles = torch.arange(k.shape[2], device=k.device)[:, None] * self.frequencies
        cos, sin = angles.cos(), angles.sin()
        cos, sin = (
            torch.stack(pair, self.partner_axis).flatten(1)[:, None].to(k)
            for pair in ((cos, cos), (-sin, sin))
        )
        return self._rotate(q, cos, sin), self._rotate(k, cos, sin)

    def _rotate(self, x: Heads, cos: Tensor, sin: Tensor) -> Heads:
        pairs = x.unflatten(-1, (-1, 2) if self.partner_axis == -1 else (2, -1))
        partners = pairs.flip(self.partner_axis).flatten(-2)
        return (x * cos).addcmul_(partners, sin)


class HeadNorm(HeadMap):
    """RMSNorm on queries and on keys, with any weights shared by all heads."""

    mixes = ()

    def __init__(self, d_head: int, eps: float, weight: bool = True) -> None:
        super().__init__()
        self.q, self.k = (nn.RMSNorm(d_head, elementwise_affine=weight) for _ in range(2))
        self.eps = eps

    def forward(self, q: Heads, k: Heads) -> tuple[Heads, Heads]:
        return rms_norm(q, self.q.weight, self.eps), rms_norm(k, self.k.weight, self.eps)


class HeadLayerNorm(HeadMap):
    """LayerNorm on queries and on keys, with weights that all heads share."""

    mixes = ()

    def __init__(self, d_head: int) -> None:
        super().__init__()
        self.q, self.k = nn.LayerNorm(d_head), nn.LayerNorm(d_head)

    def forward(self, q: Heads, k: Heads) -> tuple[Heads, Heads]:
        return self.q(q), self.k(k)


class ContextTemperature(HeadMap):
    """Scales queries by 1 + slope·ln(n / fewest), for n key rows held between fewest and most.

    A checkpoint's three numbers replace these.
    """

    mixes = ("context",)
    fewest: Float[Tensor, ""]
    most: Float[Tensor, ""]
    slope: Float[Tensor, ""]

    def __init__(self) -> None:
        super().__init__()
        for name, value in (("fewest", 64.0), ("most", 2.0**20), ("slope", 0.5)):
            self.register_buffer(name, torch.full((), value))

    def forward(self, q: Heads, k: Heads) -> tuple[Heads, Heads]:
        growth = (self.most.clamp(max=k.shape[1]) / self.fewest).log().clamp(min=0)
        return q * (1 + self.slope * growth), k


class DimensionScale(HeadMap):
    """A learned factor for each dimension of the queries, which is 1 when its weight is 0."""

    mixes = ()

    def __init__(self, d_head: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(d_head))

    def forward(self, q: Heads, k: Heads) -> tuple[Heads, Heads]:
        return q * (F.softplus(self.weight) / math.log(2)), k


class LogScale(HeadMap):
    """Scales each head's queries by a learned multiple of the log of the number of keys on `axis`.

    With `gate_width`, the width of a head, they are also scaled by a function of themselves.
    """

    def __init__(
        self, n_heads: int, axis: int, gate_width: int | None = None, d_hidden: int = 64
    ) -> None:
        super().__init__()
        self.axis, self.mixes = axis, ("context",) if axis == ROW_AXIS else ("tokens",)
        self.head_scale = nn.Parameter(torch.full((n_heads,), 0.5))
        self.gate = None if gate_width is None else two_layers(gate_width, d_hidden, gate_width)

    def forward(self, q: Heads, k: Heads) -> tuple[Heads, Heads]:
        scale = math.log(k.shape[self.axis]) * self.head_scale[:, None]
        if self.gate is None:
            return q * scale, k
        return (q * _half_gate(self.gate, q)).mul_(2 * scale), k


class LengthScale(HeadMap):
    """Scales queries by a function of the number of key rows, and by a function of themselves."""

    mixes = ("context",)

    def __init__(self, n_heads: int, d_head: int, d_hidden: int = 64) -> None:
        super().__init__()
        self.base_mlp = two_layers(1, d_hidden, n_heads * d_head)
        self.query_mlp = two_layers(d_head, d_hidden, d_head)

    def forward(self, q: Heads, k: Heads) -> tuple[Heads, Heads]:
        base = self.base_mlp(q.new_full((1,), math.log(k.shape[1]))).view(q.shape[-2:])
        return (q * _half_gate(self.query_mlp, q)).mul_(2 * base), k


def _half_gate(mlp: nn.Sequential, q: Heads) -> Heads:
    """(1 + tanh(mlp(q))) / 2."""
    first, _, last = cast(Sequence[nn.Linear], mlp)
    hidden = linear(q, first.weight.T, first.bias, gelu=True)
    return linear(hidden, 2 * last.weight.T, 2 * last.bias).sigmoid_()
