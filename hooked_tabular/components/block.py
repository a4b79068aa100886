"""A block: a named list of sublayers."""

from functools import cached_property

import torch
from einops import repeat
from torch import nn

from hooked_tabular.components.sublayer import Frozen, Sublayer
from hooked_tabular.core.hooks import RESID_AXES, HookedModule, HookPoint
from hooked_tabular.core.layout import WHOLE, Crop, Layout, Resid


class Block(HookedModule):
    def __init__(self, d_model: int, **sublayers: Sublayer) -> None:
        super().__init__()
        self.hook_resid_pre = HookPoint(RESID_AXES, d_model=d_model)
        self.hook_write = HookPoint(RESID_AXES, d_model=d_model)
        self.hook_resid_post = HookPoint(RESID_AXES, d_model=d_model)
        for name, sublayer in sublayers.items():
            self.add_module(name, sublayer)

    @cached_property
    def sublayers(self) -> dict[str, Sublayer]:
        """The sublayers by name, in the order that they run."""
        return {name: child for name, child in self.named_children() if isinstance(child, Sublayer)}

    def crops(self, keep: Crop, frozen: Frozen) -> list[Crop]:
        """What must be computed of the input and after each sublayer, to have `keep` at the end.

        A hook sees whole activations, so a block with one inside it is computed in full.
        """
        hooked = any(p.active for p in self.points.values() if p is not self.hook_resid_pre)
        crops = [WHOLE if hooked else keep]
        for sublayer in reversed(self.sublayers.values()):
            skipped = self.hook_write in frozen or sublayer.hook_out in frozen
            crops.insert(0, crops[0] if skipped else sublayer.needs(crops[0]))
        return [WHOLE, *crops[1:]] if self.hook_resid_pre.active else crops

    def forward(
        self,
        x: Resid,
        layout: Layout,
        keep: Crop = WHOLE,
        frozen: Frozen | None = None,
        reuse: bool = False,
    ) -> Resid:
        """With `reuse`, nothing else holds `x`, so it may be overwritten."""
        frozen = frozen or {}
        reuse = reuse and not (self.hook_resid_pre.active or self.hook_write.active)
        _, *crops = self.crops(keep, frozen)
        x = start = self.hook_resid_pre(x, layout)
        if self.hook_write in frozen:
            x = crops[-1](start) + crops[-1](frozen[self.hook_write])
        else:
            x = self.run_sublayers(x, layout, crops, frozen, reuse)
            if self.hook_write.active:
                write = x - start
                edited = self.hook_write(write, layout)
                x = x if edited is write else start + edited
        return self.hook_resid_post(x, layout)

    def run_sublayers(
        self, x: Resid, layout: Layout, crops: list[Crop], frozen: Frozen, reuse: bool
    ) -> Resid:
        for sublayer, crop in zip(self.sublayers.values(), crops, strict=True):
            x = sublayer(x, layout, crop, frozen, reuse=reuse)
            reuse = not sublayer.hook_resid.active
        return x


class ColumnBlock(Block):
    """In each column, learned points gather from the context cells, and all cells read them."""

    def __init__(self, d_model: int, n_inducing: int, **sublayers: Sublayer) -> None:
        super().__init__(d_model, **sublayers)
        self.inducing = nn.Parameter(torch.empty(n_inducing, d_model))

    def crops(self, keep: Crop, frozen: Frozen) -> list[Crop]:
        return [WHOLE, WHOLE]

    def run_sublayers(
        self, x: Resid, layout: Layout, crops: list[Crop], frozen: Frozen, reuse: bool
    ) -> Resid:
        gather, inducing_mlp, read, mlp = self.sublayers.values()
        points = repeat(
            self.inducing, "point d -> batch point token d", batch=len(x), token=x.shape[2]
        )
        points = gather(points, layout, WHOLE, frozen, x[:, : layout.n_keys])
        points = inducing_mlp(points, layout, WHOLE, frozen)
        x = read(x, layout, WHOLE, frozen, points, reuse=reuse and not gather.hooked)
        return mlp(x, layout, WHOLE, frozen, reuse=not read.hook_resid.active)
