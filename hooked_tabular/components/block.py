"""A block: a named list of sublayers."""

from hooked_tabular.components.sublayer import Frozen, Sublayer
from hooked_tabular.hooks import RESID_AXES, HookedModule, HookPoint
from hooked_tabular.layout import WHOLE, Crop, Layout, Resid


class Block(HookedModule):
    def __init__(self, d_model: int, **sublayers: Sublayer) -> None:
        super().__init__()
        self.hook_resid_pre = HookPoint(RESID_AXES, d_model=d_model)
        self.hook_write = HookPoint(RESID_AXES, d_model=d_model)
        self.hook_resid_post = HookPoint(RESID_AXES, d_model=d_model)
        for name, sublayer in sublayers.items():
            self.add_module(name, sublayer)

    @property
    def sublayers(self) -> dict[str, Sublayer]:
        """The sublayers by name, in the order that they run."""
        return {name: child for name, child in self.named_children() if isinstance(child, Sublayer)}

    def crops(self, keep: Crop, frozen: Frozen) -> list[Crop]:
        """What must be computed of the input and after each sublayer, to have `keep` at the end.

        A hook sees whole activations, so a block with one is computed in full.
        """
        hooked = self.hooked
        crops = [WHOLE if hooked else keep]
        for sublayer in reversed(self.sublayers.values()):
            skipped = self.hook_write in frozen or sublayer.hook_out in frozen
            crops.insert(0, crops[0] if skipped else sublayer.needs(crops[0]))
        return crops

    def forward(
        self, x: Resid, layout: Layout, keep: Crop = WHOLE, frozen: Frozen | None = None
    ) -> Resid:
        frozen = frozen or {}
        _, *crops = self.crops(keep, frozen)
        x = start = self.hook_resid_pre(x, layout)
        if self.hook_write in frozen:
            x = crops[-1](start) + crops[-1](frozen[self.hook_write])
        else:
            for sublayer, crop in zip(self.sublayers.values(), crops, strict=True):
                x = sublayer(x, layout, crop, frozen)
            if self.hook_write.active:
                x = start + self.hook_write(x - start, layout)
        return self.hook_resid_post(x, layout)
