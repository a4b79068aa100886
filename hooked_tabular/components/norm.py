"""Normalisation, with its divisor as a hook point."""

import torch.nn.functional as F

from hooked_tabular.hooks import HookedModule, HookPoint
from hooked_tabular.layout import Layout, Resid


class Norm(HookedModule):
    """LayerNorm without parameters."""

    def __init__(self, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        self.hook_scale = HookPoint("batch row token one", one=1)

    def forward(self, x: Resid, layout: Layout) -> Resid:
        if not self.hook_scale.active:
            return F.layer_norm(x, x.shape[-1:], eps=self.eps)
        centred = x - x.mean(dim=-1, keepdim=True)
        scale = (centred.square().mean(dim=-1, keepdim=True) + self.eps).sqrt()
        return centred / self.hook_scale(scale, layout)


def apply_norm(norm: Norm | None, x: Resid, layout: Layout) -> Resid:
    return x if norm is None else norm(x, layout)
