"""The tuned lens: a copy of the head for each depth, trained to predict from that depth."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from hooked_tabular.components.unembed import Unembed
from hooked_tabular.core.indices import Rows
from hooked_tabular.core.layout import Layout, Resid
from hooked_tabular.core.run import Run, require_gradients
from hooked_tabular.errors import CheckpointError, InputError
from hooked_tabular.lens.logit import Outputs, read_tables, streams_for_head
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.model.synthetic import draw
from hooked_tabular.sweeps.tables import Tables
from hooked_tabular.system import memory
from hooked_tabular.system.formats import Format
from hooked_tabular.system.progress import progress_bar

if TYPE_CHECKING:
    from distributed import Client

FORMAT = Format("hooked_tabular.tuned_lens", 2, "a tuned lens", CheckpointError, checked_since=2)
N_CONTEXT, N_TEST, MOST_COLUMNS = 100, 60, 12
TABLES_PER_STEP, RATE = 8, 1e-3


class TunedLens:
    """Call it like `logit_lens`. The last depth is the model's own head, and so its output.

    Each depth has a scale of its own, so compare runs at one depth, and never two depths.
    """

    def __init__(self, model: HookedTabularTransformer) -> None:
        """An untrained lens, which equals the logit lens."""
        self.model_hash = _identity(model)
        copies = (deepcopy(model.unembed.decoder).float() for _ in model.blocks)
        self.decoders = nn.ModuleList(copies).requires_grad_()

    @classmethod
    def fit(
        cls,
        model: HookedTabularTransformer,
        n_tables: int = 200,
        steps: int = 300,
        seed: int = 0,
        progress: bool = True,
    ) -> TunedLens:
        """Train on the test labels of tables from the synthetic prior, never on the user's data."""
        require_gradients()
        if model.hooked:
            raise InputError(
                "The model has hooks attached. A lens is fitted to the model as it is."
            )
        if min(n_tables, steps) < 1:
            raise InputError(f"n_tables and steps must be at least 1, not {n_tables} and {steps}.")
        drawing = np.random.default_rng(seed)
        tables = [draw(model, drawing, N_CONTEXT, N_TEST, MOST_COLUMNS) for _ in range(n_tables)]
        layouts = [model.layouts(inputs)["blocks"] for inputs in tables]
        head, lens = model.unembed, cls(model)
        shape = (len(model.blocks), n_tables, head.n_rows_read(layouts[0]), model.cfg.d_model)
        memory.require(4 * prod(shape), model.device, "Tuning this lens", "Lower n_tables.")
        reads = torch.empty(shape, dtype=torch.float32, device=model.device)
        with progress_bar(n_tables + len(model.blocks), "tuning the lens", progress) as bar:
            for i, inputs in enumerate(tables):
                with torch.no_grad():
                    streams, run = streams_for_head(model, inputs)
                    reads[:, i] = torch.cat([head.read(s, run) for s in streams[:-1]])
                bar.update()
            targets = torch.cat([inputs.y_test for inputs in tables if inputs.y_test is not None])
            rng = np.random.default_rng(seed)
            for decoder, x in zip(lens.decoders, reads, strict=True):
                _train(head, decoder, x, targets, layouts, steps, rng)
                bar.update()
        return lens

    def __call__(
        self,
        model: HookedTabularTransformer,
        table: Tables,
        rows: Rows = "test",
        progress: bool = True,
        client: Client | None = None,
    ) -> Any:
        self._check(model, "This lens")
        return read_tables(self._decode, model, table, rows, progress, client)

    def _decode(self, head: Unembed, streams: list[Resid], run: Run) -> Outputs:
        outputs = [
            head.read_out(head.read(stream, run).float(), run, decoder.to(stream.device))
            for decoder, stream in zip(self.decoders, streams[:-1], strict=True)
        ]
        return torch.stack([*outputs, head.decode(streams[-1], run).float()])

    def save(self, path: str | Path) -> None:
        """One safetensors file, with a checksum and the hash of the model in its header."""
        FORMAT.write_tensors(Path(path), self.decoders.state_dict(), {"model": self.model_hash})

    @classmethod
    def load(cls, path: str | Path, model: HookedTabularTransformer) -> TunedLens:
        """Open a saved lens. It is refused if it was fitted to another model."""
        lens = cls(model)
        tensors, fields = FORMAT.read_tensors(Path(path))
        lens.model_hash = str(fields.get("model"))
        lens._check(model, f"The lens in {path}")
        try:
            lens.decoders.load_state_dict(dict(tensors))
        except RuntimeError as error:  # a file of version 1 has only its shapes to be checked by
            raise CheckpointError(f"{path} is damaged: {error}") from None
        return lens

    def _check(self, model: HookedTabularTransformer, what: str) -> None:
        if (given := _identity(model)) != self.model_hash:
            raise CheckpointError(
                f"{what} was fitted to another model: {self.model_hash}, not {given}."
            )


def _identity(model: HookedTabularTransformer) -> str:
    return f"sha256:{model.weights_hash()} seed:{model.cfg.seed}"


@torch.enable_grad()
def _train(
    head: Unembed,
    decoder: nn.Module,
    x: Float[Tensor, "table read_row d_model"],
    y: Float[Tensor, "table test_row"],
    layouts: list[Layout],
    steps: int,
    rng: np.random.Generator,
) -> None:
    """On whole tables, because a head may attend to the context rows of its own depth."""
    run = Run(layouts[0], head.points)
    optimiser = torch.optim.Adam(decoder.parameters(), RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, steps)
    for _ in range(steps):
        chosen = rng.integers(len(x), size=TABLES_PER_STEP).tolist()
        output = head.read_out(x[chosen], run.at(_batched([layouts[i] for i in chosen])), decoder)
        if head.readout is None:
            loss = F.cross_entropy(output.flatten(0, 1), y[chosen].flatten())
        else:
            loss = F.huber_loss(head.readout(output), y[chosen], delta=2.0)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()


def _batched(layouts: list[Layout]) -> Layout:
    """As much of a batch's layout as a head reads."""
    classes = [one.context_classes for one in layouts if one.context_classes is not None]
    targets = [one.context_targets for one in layouts if one.context_targets is not None]
    return replace(
        layouts[0],
        n_batch=len(layouts),
        n_classes=tuple(n for one in layouts for n in one.n_classes or ()) or None,
        context_classes=torch.cat(classes) if classes else None,
        context_targets=torch.cat(targets) if targets else None,
    )
