"""The position-wise feed-forward sublayer."""

import torch
import torch.nn.functional as F
from torch import nn

from hooked_tabular.components.kernels import linear
from hooked_tabular.components.norm import Norm
from hooked_tabular.components.sublayer import Sublayer
from hooked_tabular.hooks import HookPoint
from hooked_tabular.layout import Crop, Layout, Resid


class MLP(Sublayer):
    def __init__(self, d_model: int, d_mlp: int, **norms: Norm) -> None:
        super().__init__(d_model, **norms)
        self.W_in = nn.Parameter(torch.empty(d_model, d_mlp))
        self.W_out = nn.Parameter(torch.empty(d_mlp, d_model))
        self.hook_pre = HookPoint("batch row token d_mlp", d_mlp=d_mlp)
        self.hook_post = HookPoint("batch row token d_mlp", d_mlp=d_mlp)

    def branch(self, x: Resid, layout: Layout, keep: Crop) -> Resid:
        pre = self.hook_pre(linear(keep(x), self.W_in), layout)
        post = self.hook_post(F.gelu(pre), layout)
        return linear(post, self.W_out)
