"""The training loop, which can be stopped and resumed."""

import io
import zipfile
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm
from xxhash import xxh3_64_hexdigest

from hooked_tabular.core.config import ModelConfig
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.table import Table
from hooked_tabular.errors import InputError, naming
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.system.devices import Device, choose_device
from hooked_tabular.system.storage import replacing
from hooked_tabular.training import batches, losses
from hooked_tabular.training.initial import initial_model
from hooked_tabular.training.muon import Muon

STEPS = {"classification": 10_000, "regression": 8_000}
RATE, MUON_FACTOR = 0.002, 2.5
FINE_TUNING_STEPS, FINE_TUNING_RATE = 200, 1e-4
WARM_UP_STEPS = 50
CHECKPOINT_EVERY = 100
LEAST_ROWS = 8

OwnTables = Table | Iterable[Table] | Mapping[str, Table]


def train(
    cfg: ModelConfig | HookedTabularTransformer,
    steps: int | None = None,
    seed: int = 0,
    out: str | Path | None = None,
    device: Device = None,
    progress: bool = True,
    tables: OwnTables | None = None,
    learning_rate: float | None = None,
) -> HookedTabularTransformer:
    """Train a model of any family's config from scratch, or fine-tune a copy of a model.

    Args:
        cfg: The config, or the model.
        steps: Batches. By default 10,000 for a classifier, 8,000 for a regressor, and 200 to
            fine-tune.
        out: A folder for the progress and the finished model. The same call resumes after a stop.
        tables: Train on random splits of these tables' context rows, and not on the prior. Their
            test rows are never used.
        learning_rate: AdamW's peak, by default 0.002, or 0.0001 to fine-tune. From scratch, the
            blocks' matrices go to Muon at 2.5 times that.
    """
    source = cfg if isinstance(cfg, HookedTabularTransformer) else None
    model = _starting_model(cfg, seed).to(device := choose_device(device))
    if steps is None:
        steps = STEPS[model.cfg.task] if source is None else FINE_TUNING_STEPS
    rate = learning_rate
    if rate is None:
        rate = RATE if source is None else FINE_TUNING_RATE
    if steps < 1 or not rate > 0:
        raise InputError(f"steps and learning_rate must be positive, not {steps} and {rate}.")
    encoded = None if tables is None else _encoded(model, tables)
    optimisers = _optimisers(model, rate, from_scratch=source is None)
    parts: list[Any] = [model, *optimisers.values()]
    settings = {
        "cfg": asdict(model.cfg),
        "steps": steps,
        "seed": seed,
        "learning_rate": learning_rate,
        "weights": None if source is None else source.weights_hash(),
        "tables": None if encoded is None else list(map(_context_hash, encoded)),
    }
    checkpoint = None if out is None else _checkpoint_in(Path(out))
    start = 0 if checkpoint is None else _resume(checkpoint, settings, parts, device)

    bar = tqdm(range(start, steps), "training", steps, initial=start, disable=not progress)
    for step in bar:
        done, rng = step / steps, np.random.default_rng([seed, step])
        if encoded is None:
            batch = batches.from_prior(model, rng, done if source is None else 1.0)
        else:
            batch = batches.from_tables(encoded, model.cfg.task == "classification", rng)
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(rng.integers(2**63))  # for a family with dropout
            loss = losses.loss(model, batch)
        model.zero_grad()
        loss.backward()
        if not torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            raise InputError(f"The gradient of step {step} is not finite. Lower the learning rate.")
        for peak, optimiser in optimisers.items():
            optimiser.param_groups[0]["lr"] = peak * min((step + 1) / WARM_UP_STEPS, 1 - done)
            optimiser.step()
        bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
        if checkpoint is not None and ((step + 1) % CHECKPOINT_EVERY == 0 or step + 1 == steps):
            states = [part.state_dict() for part in parts]
            content = io.BytesIO()  # torch's own writer does not say when the disk is full
            torch.save({"settings": settings, "step": step + 1, "states": states}, content)
            with replacing(checkpoint) as path:
                path.write_bytes(content.getbuffer())
    model.eval().zero_grad()
    if out is not None:
        model.save_pretrained(out)
    return model


def _starting_model(
    start: ModelConfig | HookedTabularTransformer, seed: int
) -> HookedTabularTransformer:
    if isinstance(start, ModelConfig):
        model = initial_model(start, seed)
    elif not isinstance(start, HookedTabularTransformer):
        raise InputError(f"train takes a config or a model, not {start!r}.")
    elif start.hooked:
        raise InputError("The model has hooks attached, which the saved result would not have.")
    else:
        model = deepcopy(start).float()
        model.checkpoint = None
    if model.cfg.task == "classification" and model.cfg.d_out < 2:
        raise InputError("A classifier needs a d_out of at least 2.")
    if not any(weight.requires_grad for weight in model.parameters()):
        raise InputError("Every weight of the model is frozen.")
    return model.train()


def _optimisers(
    model: HookedTabularTransformer, rate: float, from_scratch: bool
) -> dict[float, torch.optim.Optimizer]:
    """Each under its peak rate."""
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    optimisers: dict[float, torch.optim.Optimizer] = {}
    if from_scratch and (matrices := [weights.pop(n) for n in list(weights) if ".W_" in n]):
        optimisers[MUON_FACTOR * rate] = Muon(matrices, MUON_FACTOR * rate, weight_decay=0.03)
    optimisers[rate] = torch.optim.AdamW(weights.values(), rate, (0.9, 0.98), weight_decay=0)
    return optimisers


def _encoded(model: HookedTabularTransformer, tables: OwnTables) -> list[Inputs]:
    if not isinstance(tables, Mapping):
        listed = [tables] if isinstance(tables, Table) else tables
        tables = {f"Table {i}": table for i, table in enumerate(listed)}
    encoded = []
    for name, table in tables.items():
        with naming(name):
            inputs = model.encode(table).single()
            model.layouts(inputs)  # refuses what the model cannot take
            if inputs.n_context < LEAST_ROWS:
                raise InputError(f"Training needs at least {LEAST_ROWS} context rows to split.")
            encoded.append(inputs.to("cpu"))
    if not encoded:
        raise InputError("tables is empty.")
    return encoded


def _context_hash(table: Inputs) -> str:
    parts = table.x[:, : table.n_context], table.y_context
    return xxh3_64_hexdigest(b"".join(part.numpy().tobytes() for part in parts))


def _checkpoint_in(folder: Path) -> Path:
    checkpoint = folder / "training.pt"
    if folder.is_file() or (not checkpoint.exists() and any(folder.glob("[!.]*"))):
        raise InputError(f"{folder} holds other files. Choose an empty folder.")
    folder.mkdir(parents=True, exist_ok=True)
    return checkpoint


def _resume(
    checkpoint: Path, settings: dict[str, Any], parts: list[Any], device: torch.device
) -> int:
    """Restore the model and its optimisers, and give the number of steps done."""
    if not checkpoint.exists():
        return 0
    try:
        with zipfile.ZipFile(checkpoint) as archive:  # torch.load ignores the checksums
            if archive.testzip():
                raise zipfile.BadZipFile
    except (OSError, zipfile.BadZipFile):
        raise InputError(f"{checkpoint} is damaged. Delete it to start the run again.") from None
    saved = torch.load(checkpoint, map_location=device, weights_only=True)
    stored = saved["settings"]
    if other := {name: stored.get(name) for name in settings if stored.get(name) != settings[name]}:
        raise InputError(f"{checkpoint} is from a run with other settings: {other}")
    for part, state in zip(parts, saved["states"], strict=True):
        part.load_state_dict(state)
    return saved["step"]
