"""The units that can be ablated within a block."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from hooked_tabular.components.attention import Attention
from hooked_tabular.components.block import Block
from hooked_tabular.core.hooks import HookPoint
from hooked_tabular.core.layout import Layout, Resid
from hooked_tabular.sweeps.runs import Values

Unit = Literal["layer", "sublayer", "head"]
UNITS = ("layer", "sublayer", "head")


@dataclass(frozen=True)
class Site:
    """One unit within a block."""

    index: tuple[int, ...]
    reads: HookPoint
    """Where its vectors are."""
    writes: HookPoint
    """Where its ablation enters the stream."""
    before: tuple[HookPoint, ...] = ()
    """The outputs of the block's earlier sublayers."""
    attention: Attention | None = None

    def vectors(self, values: Values) -> Tensor:
        return values[self.reads][..., self.index[1], :] if self.attention else values[self.reads]

    def output(self, replacement: Tensor, clean: Values, layout: Layout) -> Resid:
        if self.attention is None:
            return replacement
        z = clean[self.reads].clone()
        z[..., self.index[1], :] = replacement
        return self.attention.output_of(z, layout)


def sites_of(block: Block, unit: Unit) -> list[Site]:
    if unit == "layer":
        return [Site((), block.hook_write, block.hook_write)]
    sublayers = list(block.sublayers.values())
    before = {s: tuple(e.hook_out for e in sublayers[:i]) for i, s in enumerate(sublayers)}
    if unit == "sublayer":
        return [Site((i,), s.hook_out, s.hook_out, before[s]) for i, s in enumerate(sublayers)]
    return [
        Site((i, head), s.hook_z, s.hook_out, before[s], s)
        for i, s in enumerate(s for s in sublayers if isinstance(s, Attention))
        for head in range(s.n_heads)
    ]


def unit_coords(block: Block, unit: Unit) -> dict[str, list]:
    if unit == "layer":
        return {}
    if unit == "sublayer":
        return {"sublayer": list(block.sublayers)}
    heads = {name: s.n_heads for name, s in block.sublayers.items() if isinstance(s, Attention)}
    return {"sublayer": list(heads), "head": list(range(max(heads.values())))}
