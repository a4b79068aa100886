"""Where each hook point stands in a run."""

from collections.abc import Collection, Iterable

from hooked_tabular.components.sublayer import Sublayer
from hooked_tabular.model import HookedTabularTransformer

FRONT = -1
"""The layer of all that comes before `blocks`. The head's is the one after the last block's."""


class Order:
    def __init__(self, model: HookedTabularTransformer) -> None:
        self.place = {name: i for i, name in enumerate(model.running_order())}
        self.layer = dict.fromkeys(self.place, FRONT)
        self.sublayer: dict[str, Sublayer] = {}
        blocks = [block.sublayers for block in model.blocks]
        self.outputs = [[s.hook_out.name for s in sublayers.values()] for sublayers in blocks]
        """For each block, what each of its sublayers adds to the stream."""
        self.writes = [block.hook_write.name for block in model.blocks]
        self._starts = {
            b.hook_write.name: self.place[b.hook_resid_pre.name] + 1 for b in model.blocks
        }
        for name, place in self.place.items():
            stage, number, *within = name.split(".")
            if stage == "unembed":
                self.layer[name] = len(blocks)
            elif stage == "blocks":
                self.layer[name] = int(number)
                if (sublayer := blocks[int(number)].get(within[0])) is not None:
                    self.sublayer[name] = sublayer
                    self._starts.setdefault(sublayer.hook_out.name, place)

    def first_layer(self, names: Iterable[str]) -> int:
        return min((self.layer[name] for name in names), default=len(self.writes))

    def is_output(self, name: str) -> bool:
        """Whether it is a `hook_out` or a `hook_write` in `blocks`."""
        return name in self._starts

    def makes(self, output: str, names: Collection[str]) -> bool:
        """Whether any of the points is this output, or is on the way to it within its module."""
        return any(self._starts[output] <= self.place[n] <= self.place[output] for n in names)
