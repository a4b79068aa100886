"""The head, which turns the last stream into one output per test row."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from hooked_tabular.components.norm import Norm, NormStyle, apply_norm
from hooked_tabular.core.config import ModelConfig
from hooked_tabular.core.hooks import RESID_AXES, HookedModule, HookPoint
from hooked_tabular.core.layout import WHOLE, Crop, Layout, Resid
from hooked_tabular.core.run import Run

Output = Float[Tensor, "batch test_row output"]
Read = Float[Tensor, "batch read_row d_model"]


class Unembed(HookedModule):
    """Decodes the label token of each test row.

    `readout` turns a regressor's output into a prediction of the target. A classifier has none.
    """

    def __init__(
        self,
        cfg: ModelConfig,
        decoder: nn.Module,
        readout: nn.Module | None,
        norm: NormStyle | None = None,
    ) -> None:
        super().__init__()
        self.norm = None if norm is None else Norm(cfg.d_model, norm)
        self.decoder = decoder
        self.readout = readout if cfg.task == "regression" else None
        self.hook_in = HookPoint(RESID_AXES, d_model=cfg.d_model)
        self.hook_out = HookPoint("batch test_row output", output=cfg.d_out)

    def n_rows_read(self, layout: Layout) -> int:
        """How many rows the head reads, counted from the last."""
        return layout.n_test

    def needs(self, run: Run) -> Crop:
        """The positions of the last stream that must be computed."""
        if run.sees(self.hook_in) or (self.norm is not None and run.seen_in(self.norm)):
            return WHOLE
        return Crop(rows=slice(-self.n_rows_read(run.layout), None), tokens=slice(-1, None))

    def running_order(self) -> list[str]:
        """The names of its hook points."""
        points = self.points
        first = [*(self.norm.points if self.norm else ()), self.hook_in.name]
        inside = [name for name in points if name not in (*first, self.hook_out.name)]
        return [*first, *inside, self.hook_out.name]

    def forward(self, resid: Resid, layout: Layout, grad: bool = False) -> Output:
        """Decode a whole stream, from any depth."""
        run = Run(layout.whole, self.points)
        self.hook_in.check_shape(resid, layout)
        with run.autograd(grad, resid):
            return self.decode(resid, run)

    def decode(self, resid: Resid, run: Run) -> Output:
        """Decode a stream that covers `needs(run)`."""
        return self.read_out(self.read(resid, run), run)

    def read(self, resid: Resid, run: Run) -> Read:
        """`hook_in` at the label token of each row that the head reads."""
        normed = apply_norm(self.norm, self.needs(run)(resid), run)
        return self.hook_in(normed, run)[:, -self.n_rows_read(run.layout) :, -1]

    def read_out(self, read: Read, run: Run, decoder: nn.Module | None = None) -> Output:
        """The output, through this head's decoder or through a tuned copy of it."""
        output = self.run_decoder(self.decoder if decoder is None else decoder, read, run)
        return _context_classes(self.hook_out(output, run), run.layout)

    def run_decoder(self, decoder: nn.Module, read: Read, run: Run) -> Output:
        return decoder(read)


def _context_classes(logits: Output, layout: Layout) -> Output:
    """One logit per class. A table with fewer classes than others in its batch gets -inf."""
    if (n_classes := layout.n_classes) is None:
        return logits
    logits = logits[..., : max(n_classes)]
    if len(set(n_classes)) == 1:
        return logits
    counts = torch.tensor(n_classes, device=logits.device)[:, None, None]
    absent = torch.arange(logits.shape[-1], device=logits.device) >= counts
    return logits.masked_fill(absent, -torch.inf)
