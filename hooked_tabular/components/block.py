"""A block: a named list of sublayers."""

from einops import repeat

from hooked_tabular.components.sublayer import Sublayer
from hooked_tabular.components.weights import random_weight
from hooked_tabular.core.hooks import RESID_AXES, HookedModule, HookPoint
from hooked_tabular.core.layout import WHOLE, Crop, Resid
from hooked_tabular.core.run import Run
from hooked_tabular.errors import InputError


class Block(HookedModule):
    """Sublayers that run in turn. Each keyword is a name, which its hook points take."""

    def __init__(self, d_model: int, **sublayers: Sublayer) -> None:
        super().__init__()
        self.hook_resid_pre = HookPoint(RESID_AXES, "stream", d_model=d_model)
        self.hook_write = HookPoint(RESID_AXES, "output", d_model=d_model)
        self.hook_resid_post = HookPoint(RESID_AXES, "stream", d_model=d_model)
        for name, sublayer in sublayers.items():
            self.add_module(name, sublayer)

    @property
    def sublayers(self) -> dict[str, Sublayer]:
        """The sublayers by name, in the order that they run."""
        sublayers = {}
        for name, child in self._modules.items():
            if not isinstance(child, Sublayer):
                raise InputError(
                    f"{self.path}.{name} is a {type(child).__name__}, and a block runs only "
                    "Sublayers. Put the module in the branch of one; to silence a sublayer, "
                    "ablate its hook_out."
                )
            sublayers[name] = child
        return sublayers

    def running_order(self) -> list[str]:
        """The names of its hook points."""
        inside = (name for sublayer in self.sublayers.values() for name in sublayer.running_order())
        return [self.hook_resid_pre.name, *inside, self.hook_write.name, self.hook_resid_post.name]

    def crops(self, keep: Crop, run: Run) -> list[Crop]:
        """What must be computed of the input and after each sublayer, to have `keep` at the end.

        A hook sees whole activations, so a block with one inside it is computed in full.
        """
        seen = any(path != "hook_resid_pre" for path in run.seen_in(self))
        crops, written = [WHOLE if seen else keep], run.given(self.hook_write) is not None
        for sublayer in reversed(self.sublayers.values()):
            skipped = written or run.given(sublayer.hook_out) is not None
            crops.insert(0, crops[0] if skipped else sublayer.needs(crops[0]))
        return [WHOLE, *crops[1:]] if run.sees(self.hook_resid_pre) else crops

    def forward(self, x: Resid, run: Run, keep: Crop = WHOLE, reuse: bool = False) -> Resid:
        """With `reuse`, nothing else holds `x`, so it may be overwritten."""
        reuse = reuse and not (run.sees(self.hook_resid_pre) or run.sees(self.hook_write))
        _, *crops = self.crops(keep, run)
        x = start = self.hook_resid_pre(x, run)
        if (given := run.given(self.hook_write)) is not None:
            x = crops[-1](start) + crops[-1](given)
        else:
            x = self.run_sublayers(x, run, crops, reuse)
            if run.sees(self.hook_write):
                write = x - start
                edited = self.hook_write(write, run)
                x = x if edited is write else start + edited
        return self.hook_resid_post(x, run)

    def run_sublayers(self, x: Resid, run: Run, crops: list[Crop], reuse: bool) -> Resid:
        for sublayer, crop in zip(self.sublayers.values(), crops, strict=True):
            x = sublayer(x, run, crop, reuse=reuse)
            reuse = not run.sees(sublayer.hook_resid)
        return x


class ColumnBlock(Block):
    """In each column, learned points gather from the context cells, and all cells read them."""

    def __init__(self, d_model: int, n_inducing: int, **sublayers: Sublayer) -> None:
        super().__init__(d_model, **sublayers)
        self.inducing = random_weight(n_inducing, d_model)

    def crops(self, keep: Crop, run: Run) -> list[Crop]:
        return [WHOLE, WHOLE]

    def run_sublayers(self, x: Resid, run: Run, crops: list[Crop], reuse: bool) -> Resid:
        gather, inducing_mlp, read, mlp = self.sublayers.values()
        if read.path in run.kept:  # it has its keys and values from the points already
            return mlp(read(x, run, WHOLE), run, WHOLE)
        points = repeat(
            self.inducing, "point d -> batch point token d", batch=len(x), token=x.shape[2]
        )
        points = gather(points, run, WHOLE, x[:, : run.layout.n_keys])
        points = inducing_mlp(points, run, WHOLE)
        x = read(x, run, WHOLE, points, reuse=reuse and not run.seen_in(gather))
        return mlp(x, run, WHOLE, reuse=not run.sees(read.hook_resid))
