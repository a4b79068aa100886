"""The tuned lens: a copy of the head for each depth, trained to predict from that depth."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from copy import deepcopy
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from hooked_tabular.components.unembed import context_classes
from hooked_tabular.data import prior
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.table import Table
from hooked_tabular.errors import CheckpointError, DroppedColumnsWarning, InputError
from hooked_tabular.lens.logit import Outputs, streams_for_head
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.runs import progress_bar
from hooked_tabular.storage import replacing

FORMAT = {"format": "hooked_tabular.tuned_lens", "format_version": "1"}
N_CONTEXT, N_TEST, MOST_COLUMNS = 100, 60, 12
BATCH, RATE = 512, 1e-3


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
        if model.hooked:
            raise InputError(
                "The model has hooks attached. A lens is fitted to the model as it is."
            )
        if min(n_tables, steps) < 1:
            raise InputError(f"n_tables and steps must be at least 1, not {n_tables} and {steps}.")
        lens, reads, targets, counts = cls(model), [], [], []
        with progress_bar(n_tables + len(model.blocks), "tuning the lens", progress) as bar:
            for inputs in islice(_prior_tables(model, seed), n_tables):
                assert inputs.y_test is not None
                with torch.no_grad():
                    streams, layout = streams_for_head(model, inputs)
                    reads.append(torch.cat([model.unembed.read(s, layout) for s in streams[:-1]]))
                targets.append(inputs.y_test[0])
                counts.append(
                    torch.full_like(targets[-1], layout.n_classes[0] if layout.n_classes else 0)
                )
                bar.update()
            generator = torch.Generator().manual_seed(seed)
            for decoder, x in zip(lens.decoders, torch.cat(reads, dim=1).float(), strict=True):
                _train(
                    decoder,
                    model.unembed.readout,
                    x,
                    torch.cat(targets),
                    torch.cat(counts),
                    steps,
                    generator,
                )
                bar.update()
        return lens

    @torch.no_grad()
    def __call__(self, model: HookedTabularTransformer, table: Table | Inputs) -> Outputs:
        self._check(model, "This lens")
        streams, layout = streams_for_head(model, table)
        outputs = [
            context_classes(
                decoder.to(model.device)(model.unembed.read(stream, layout).float()), layout
            )
            for decoder, stream in zip(self.decoders, streams[:-1], strict=True)
        ]
        return torch.stack([*outputs, model.unembed.decode(streams[-1], layout).float()])

    def save(self, path: str | Path) -> None:
        """One safetensors file, with the hash of the model in its header."""
        tensors = {name: x.cpu().contiguous() for name, x in self.decoders.state_dict().items()}
        with replacing(Path(path)) as unfinished:
            save_file(tensors, unfinished, FORMAT | {"model": self.model_hash})

    @classmethod
    def load(cls, path: str | Path, model: HookedTabularTransformer) -> TunedLens:
        lens = cls(model)
        try:
            with safe_open(path, "pt") as file:
                header = file.metadata() or {}
                if not FORMAT.items() <= header.items():
                    raise CheckpointError(
                        f"{path} is not a tuned lens in format version 1: {header}."
                    )
                lens.model_hash = header["model"]
                lens._check(model, f"The lens in {path}")
                lens.decoders.load_state_dict({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"Cannot read the lens in {path}: {error}") from None
        return lens

    def _check(self, model: HookedTabularTransformer, what: str) -> None:
        if (given := _identity(model)) != self.model_hash:
            raise CheckpointError(
                f"{what} was fitted to another model: {self.model_hash}, not {given}."
            )


def _identity(model: HookedTabularTransformer) -> str:
    return f"sha256:{model.weights_hash()} seed:{model.cfg.seed}"


def _prior_tables(model: HookedTabularTransformer, seed: int) -> Iterator[Inputs]:
    rng = np.random.default_rng(seed)
    classify = model.cfg.task == "classification"
    sample = prior.sample_classification if classify else prior.sample_regression
    while True:
        table = sample(rng, N_CONTEXT + N_TEST, int(rng.integers(2, MOST_COLUMNS + 1)))
        x, y = table.x, table.y
        try:
            with warnings.catch_warnings(action="ignore", category=DroppedColumnsWarning):
                inputs = model.encode(
                    Table(x[:N_CONTEXT], y[:N_CONTEXT], x[N_CONTEXT:], y[N_CONTEXT:])
                )
        except InputError:  # a class that the context lacks, or no usable column
            continue
        yield inputs


@torch.enable_grad()
def _train(
    decoder: nn.Module,
    readout: nn.Module | None,
    x: Float[Tensor, "row d_model"],
    y: Float[Tensor, " row"],
    n_classes: Float[Tensor, " row"],
    steps: int,
    generator: torch.Generator,
) -> None:
    optimiser = torch.optim.Adam(decoder.parameters(), RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, steps)
    for _ in range(steps):
        rows = torch.randint(len(x), (BATCH,), generator=generator).to(x.device)
        output = decoder(x[rows])
        if readout is None:
            absent = torch.arange(output.shape[-1], device=x.device) >= n_classes[rows, None]
            loss = F.cross_entropy(output.masked_fill(absent, -torch.inf), y[rows])
        else:
            loss = F.huber_loss(readout(output), y[rows], delta=2.0)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
