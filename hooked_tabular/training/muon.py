"""Muon for the block weights.

`torch.optim.Muon` takes only two-dimensional parameters, which weights with a head axis are not,
and orthogonalises in bfloat16, which many CPUs emulate slowly.
"""

from collections.abc import Iterable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


def orthogonalise(x: Float[Tensor, "rows columns"]) -> Float[Tensor, "rows columns"]:
    """Move every singular value close to 1, by five Newton-Schulz steps."""
    if x.shape[0] > x.shape[1]:
        return orthogonalise(x.T).T
    a, b, c = NEWTON_SCHULZ
    x = x / (x.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalised. All heads of a weight count as one matrix."""

    def __init__(self, params: Iterable[nn.Parameter], lr: float, weight_decay: float) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": 0.95})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                average = self.state[weight].setdefault("average", torch.zeros_like(weight))
                average.lerp_(weight.grad, 1 - group["momentum"])
                direction = weight.grad.lerp(average, group["momentum"])
                # Put d_model, the wider of a head's two axes, last.
                flip = weight.ndim == 3 and weight.shape[1] > weight.shape[2]
                target, direction = (weight.mT, direction.mT) if flip else (weight, direction)
                update = orthogonalise(direction.flatten(end_dim=-2))
                gain = max(1, update.shape[1] / update.shape[0]) ** 0.5
                target.mul_(1 - group["lr"] * group["weight_decay"])
                target.sub_(update.reshape(target.shape), alpha=group["lr"] * gain)
