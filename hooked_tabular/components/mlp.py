"""The position-wise feed-forward sublayer."""

import torch
import torch.nn.functional as F
from torch import nn

from hooked_tabular.components.kernels import linear
from hooked_tabular.components.sublayer import Style, Sublayer
from hooked_tabular.core.hooks import HookPoint
from hooked_tabular.core.layout import Crop, Layout, Resid


class MLP(Sublayer):
    """GELU, or with `gated` SwiGLU: silu(pre) * pre_linear."""

    def __init__(self, style: Style, d_mlp: int, gated: bool = False) -> None:
        super().__init__(style)
        self.gated, d_model, axes = gated, style.d_model, f"batch {style.rows} token d_mlp"
        self.W_in, self.b_in = nn.Parameter(torch.empty(d_model, d_mlp)), style.new_bias(d_mlp)
        self.W_out, self.b_out = nn.Parameter(torch.empty(d_mlp, d_model)), style.new_bias(d_model)
        self.hook_pre = HookPoint(axes, d_mlp=d_mlp)
        if gated:
            self.W_gate = nn.Parameter(torch.empty(d_model, d_mlp))
            self.b_gate = style.new_bias(d_mlp)
            self.hook_pre_linear = HookPoint(axes, d_mlp=d_mlp)
        self.hook_post = HookPoint(axes, d_mlp=d_mlp)

    def branch(self, x: Resid, layout: Layout, keep: Crop, *source: Resid) -> Resid:
        x = keep(x)
        if self.gated:
            pre = self.hook_pre(linear(x, self.W_gate, self.b_gate), layout)
            post = F.silu(pre) * self.hook_pre_linear(linear(x, self.W_in, self.b_in), layout)
        elif self.hook_pre.active:
            post = F.gelu(self.hook_pre(linear(x, self.W_in, self.b_in), layout))
        else:
            post = linear(x, self.W_in, self.b_in, gelu=True)
        return linear(self.hook_post(post, layout), self.W_out, self.b_out)


def two_layers(
    d_in: int, d_hidden: int, d_out: int, approximate: str = "none", bias: bool = True
) -> nn.Sequential:
    """Linear, GELU, linear, without hook points: for decoders and embeddings."""
    return nn.Sequential(
        nn.Linear(d_in, d_hidden, bias), nn.GELU(approximate), nn.Linear(d_hidden, d_out, bias)
    )
