"""Normalisation, with its divisor as a hook point."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import nn

from hooked_tabular.components.kernels import rms_norm
from hooked_tabular.core.hooks import HookedModule, HookPoint
from hooked_tabular.core.layout import Resid
from hooked_tabular.core.run import Run


@dataclass(frozen=True)
class NormStyle:
    """A LayerNorm or an RMSNorm, and whether it has a learned weight and bias."""

    kind: Literal["layer", "rms"] = "layer"
    eps: float = 1e-5
    weight: bool = False
    bias: bool = False


class Norm(HookedModule):
    """LayerNorm or RMSNorm. `rows` names the row axis of the stream that it is in."""

    def __init__(self, d_model: int, style: NormStyle, rows: str = "row") -> None:
        super().__init__()
        self.style = style
        self.weight = nn.Parameter(torch.ones(d_model)) if style.weight else None
        self.bias = nn.Parameter(torch.zeros(d_model)) if style.bias else None
        self.hook_scale = HookPoint(f"batch {rows} token one", one=1)

    def forward(self, x: Resid, run: Run) -> Resid:
        if not run.sees(self.hook_scale):
            return self.fused(x)
        if self.style.kind == "layer":
            x = x - x.mean(dim=-1, keepdim=True)
        scale = (x.square().mean(dim=-1, keepdim=True) + self.style.eps).sqrt()
        x = x / self.hook_scale(scale, run)
        x = x if self.weight is None else x * self.weight
        return x if self.bias is None else x + self.bias

    def fused(self, x: Resid) -> Resid:
        """The same function in one kernel, without the hook point."""
        if self.style.kind == "rms":
            return rms_norm(x, self.weight, self.style.eps)
        return F.layer_norm(x, x.shape[-1:], self.weight, self.bias, self.style.eps)


def apply_norm(norm: Norm | None, x: Resid, run: Run) -> Resid:
    return x if norm is None else norm(x, run)
