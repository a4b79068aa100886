"""Embedding cells by sines and cosines of their values."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from hooked_tabular.components.kernels import ROW_AXIS, tiled
from hooked_tabular.components.weights import random_weight
from hooked_tabular.core.layout import Resid
from hooked_tabular.families.shared import cells


class Fourier(nn.Module):
    """Sines and cosines of each slot's value, at that slot's frequencies, through one map."""

    frequencies: Float[Tensor, "slot frequency"]

    def __init__(self, n_slots: int, n_frequencies: int, d_cell: int) -> None:
        super().__init__()
        drawn = random_weight(n_slots, n_frequencies)
        self.register_buffer("frequencies", drawn.data)
        self.linear = nn.Linear(2 * n_frequencies, d_cell)

    def forward(self, slots: cells.Slots, chosen: Float[Tensor, "token slot"]) -> Resid:
        """The sum over the chosen slots, taken before the map because it is linear."""
        angles = slots[..., None] * self.frequencies
        waves = (torch.cat([angles.sin(), angles.cos()], dim=-1) * chosen[..., None]).sum(dim=-2)
        weight, bias = self.linear.weight, self.linear.bias
        return waves.to(weight) @ weight.T + chosen.sum(dim=-1, keepdim=True).to(bias) * bias


def embed_slots(
    slots: cells.Slots,
    categorical: Float[Tensor, "token slot"],
    numbers: Fourier,
    categories: Fourier,
) -> Resid:
    """Each slot through the embedding for its kind of column."""
    return tiled(
        lambda part: numbers(part, 1 - categorical) + categories(part, categorical),
        ROW_AXIS,
        slots,
        growth=numbers.linear.in_features,
    )
