"""Copies of a model's weights, stacked over the layers of `blocks`."""

from collections.abc import Iterator, Mapping

import torch
from jaxtyping import Float
from torch import Tensor

from hooked_tabular.components.attention import Attention
from hooked_tabular.errors import InputError, check_choice
from hooked_tabular.model.network import Network
from hooked_tabular.system import memory

Product = Float[Tensor, "layer head d_model d_model"]


def stacked(model: Network, weight: str) -> dict[str, Tensor]:
    """For each sublayer that has this weight, its copies stacked over layers."""
    return {
        name: torch.stack([getattr(b.sublayers[name], weight).detach() for b in model.blocks])
        for name, sublayer in model.blocks[0].sublayers.items()
        if hasattr(sublayer, weight)
    }


def products(model: Network, which: str) -> dict[str, "ByRole"]:
    return {
        name: ByRole([block.sublayers[name] for block in model.blocks], which)  # type: ignore[misc]
        for name, sublayer in model.blocks[0].sublayers.items()
        if isinstance(sublayer, Attention)
    }


class ByRole(Mapping[str, Product]):
    """One sublayer's QK or OV for "context" or "test" rows, multiplied out when it is asked for."""

    ROLES = ("context", "test")

    def __init__(self, layers: list[Attention], which: str) -> None:
        self._layers, self._which = layers, which

    def __iter__(self) -> Iterator[str]:
        return iter(self.ROLES)

    def __len__(self) -> int:
        return len(self.ROLES)

    def __contains__(self, role: object) -> bool:
        return role in self.ROLES

    def __repr__(self) -> str:
        return f"{self._which} for each of {self.ROLES}: [layer, head, d_model, d_model]"

    @torch.no_grad()
    def __getitem__(self, role: str) -> Product:
        check_choice("The role", role, self.ROLES)
        maps = [name for layer in self._layers for name in layer.head_maps]
        if self._which == "QK" and maps:
            raise InputError(
                f"This attention changes its queries or keys after W_Q and W_K ({maps[0]!r} in its "
                "head_maps), so no one matrix gives its scores. Read hook_q and hook_k instead."
            )
        weights = zip(*(layer.weights_for(role == "test") for layer in self._layers), strict=True)
        w_q, w_k, w_v, w_o = map(torch.stack, weights)
        left, right = (w_q, w_k.mT) if self._which == "QK" else (w_v, w_o)
        size = left.nbytes // left.shape[-1] * right.shape[-1]
        memory.require(size, left.device, self._which, "Multiply one layer's weights yourself.")
        return left @ right
