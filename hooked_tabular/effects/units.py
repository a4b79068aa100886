"""The units that can be ablated within a block."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from hooked_tabular.components.attention import Attention
from hooked_tabular.components.block import Block
from hooked_tabular.core.run import Edit
from hooked_tabular.errors import InputError

Unit = Literal["layer", "sublayer", "head"]
"""What `causal_effects` ablates at a time."""
UNITS = ("layer", "sublayer", "head")
"""The values of `Unit`, from the coarsest to the finest."""


class Part(NamedTuple):
    """One unit: its number in its block as ([sublayer[, head]]), and the point that holds it."""

    number: tuple[int, ...]
    name: str

    def vectors(self, value: Tensor) -> Tensor:
        return value[..., self.number[1], :] if self.number[1:] else value

    def edit(self, replacement: Tensor, n_heads: int) -> Edit:
        if not self.number[1:]:
            return Edit(replacement)
        return Edit(replacement[..., None, :], (torch.arange(n_heads) == self.number[1])[:, None])


def parts_of(block: Block, unit: Unit) -> list[Part]:
    if unit == "layer":
        return [Part((), block.hook_write.name)]
    sublayers = block.sublayers.values()
    if unit == "sublayer":
        return [Part((i,), sublayer.hook_out.name) for i, sublayer in enumerate(sublayers)]
    return [
        Part((i, head), attention.hook_z.name)
        for i, attention in enumerate(s for s in sublayers if isinstance(s, Attention))
        for head in range(attention.n_heads)
    ]


def unit_coords(blocks: Sequence[Block], unit: Unit) -> dict[str, list]:
    if unit == "layer":
        return {}
    first, *others = (
        {n: s.n_heads for n, s in block.sublayers.items() if isinstance(s, Attention)}
        if unit == "head"
        else dict.fromkeys(block.sublayers, 1)
        for block in blocks
    )
    if len(set(first.values())) != 1 or any([*o.items()] != [*first.items()] for o in others):
        raise InputError(
            f'unit="{unit}" needs the same {unit}s throughout the chosen layers. Choose like ones '
            "with layers=, or use activation_patch, which takes a list of sites."
        )
    heads = {"head": list(range(max(first.values())))} if unit == "head" else {}
    return {"sublayer": list(first), **heads}
