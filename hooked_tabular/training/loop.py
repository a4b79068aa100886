"""Train a small model from scratch on the synthetic prior."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from hooked_tabular.components.attention import Attention, SampleAttention
from hooked_tabular.components.mlp import MLP
from hooked_tabular.components.readouts import BarDistribution
from hooked_tabular.core.config import ModelConfig, Task
from hooked_tabular.data import prior
from hooked_tabular.errors import InputError
from hooked_tabular.families import BundledConfig
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.system.devices import Device, choose_device
from hooked_tabular.system.storage import replacing
from hooked_tabular.training import batches
from hooked_tabular.training.muon import Muon

BUNDLED_STEPS = {"classification": 10_000, "regression": 8_000}
N_BUCKETS = 128
MUON_RATE, ADAM_RATE = 0.005, 0.002
WARM_UP_STEPS = 50
CHECKPOINT_EVERY = 100


def mini_config(task: Task, n_layers: int = 6, d_model: int = 64, n_heads: int = 4) -> ModelConfig:
    """The bundled models' architecture, at their size by default."""
    if d_model % n_heads:
        raise InputError(f"The width, {d_model}, must be a multiple of the {n_heads} heads.")
    return BundledConfig(
        task=task,
        n_layers=n_layers,
        d_model=d_model,
        n_heads=n_heads,
        d_head=d_model // n_heads,
        d_mlp=4 * d_model,
        d_out=prior.MAX_CLASSES if task == "classification" else N_BUCKETS,
    )


@torch.no_grad()
def initial_model(cfg: ModelConfig, seed: int) -> HookedTabularTransformer:
    """Random weights under which rows already attend to rows like them, which starts learning."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = HookedTabularTransformer(cfg)
        std = cfg.d_model**-0.5
        for name, weight in model.embed.named_parameters():
            weight.normal_(0, 0.15 if name.startswith("position") else 0.6)
        for module in model.modules():
            if isinstance(module, MLP):
                module.W_in.normal_(0, std)
                module.W_out.normal_(0, std / 8)
            elif isinstance(module, Attention):
                for weight in (module.W_Q, module.W_K, module.W_V):
                    weight.normal_(0, std)
                module.W_O.normal_(0, std / 3)
            elif isinstance(module, BarDistribution):
                module.borders.copy_(torch.linspace(-2.2, 2.2, cfg.d_out + 1).sinh() * 1.35)
            if isinstance(module, SampleAttention):
                # Test rows read head 0, so every head starts near it.
                module.W_K.copy_(0.9 * module.W_K[0] + 0.3 * module.W_K.roll(1, dims=1))
                module.W_V.copy_(0.9 * module.W_V[0] + 0.3 * module.W_V.roll(1, dims=1))
                module.W_Q.copy_(0.9 * module.W_K[0] + 0.4 * module.W_Q)
    return model


def train(
    cfg: ModelConfig,
    steps: int | None = None,
    seed: int = 0,
    out: str | Path | None = None,
    device: Device = None,
    progress: bool = True,
) -> HookedTabularTransformer:
    """Train on `steps` fresh batches, by default as many as the bundled model saw.

    With `out`, progress and the finished model are saved in that folder, and the same call resumes
    after a stop.
    """
    steps = BUNDLED_STEPS[cfg.task] if steps is None else steps
    device = choose_device(device)
    model = initial_model(cfg, seed).to(device)
    in_blocks = [weight for block in model.blocks for weight in block.parameters()]
    outside = [*model.embed.parameters(), *model.unembed.parameters()]
    optimisers = {
        MUON_RATE: Muon(in_blocks, MUON_RATE, weight_decay=0.03),
        ADAM_RATE: torch.optim.AdamW(outside, ADAM_RATE, betas=(0.9, 0.98), weight_decay=0),
    }
    parts: list[Any] = [model, *optimisers.values()]
    settings = {"cfg": asdict(cfg), "steps": steps, "seed": seed}
    start = 0
    checkpoint = None if out is None else _checkpoint_in(Path(out))
    if checkpoint is not None and checkpoint.exists():
        saved = torch.load(checkpoint, map_location=device, weights_only=True)
        if saved["settings"] != settings:
            raise InputError(f"{checkpoint} is from a run with other settings: {saved['settings']}")
        start = saved["step"]
        for part, state in zip(parts, saved["states"], strict=True):
            part.load_state_dict(state)

    classify = cfg.task == "classification"
    draw_loss = batches.classification_loss if classify else batches.regression_loss
    bar = tqdm(range(start, steps), "training", steps, initial=start, disable=not progress)
    for step in bar:
        done = step / steps
        loss = draw_loss(model, np.random.default_rng([seed, step]), done)
        model.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
        for rate, optimiser in optimisers.items():
            optimiser.param_groups[0]["lr"] = rate * min((step + 1) / WARM_UP_STEPS, 1 - done)
            optimiser.step()
        bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
        if checkpoint is not None and ((step + 1) % CHECKPOINT_EVERY == 0 or step + 1 == steps):
            states = [part.state_dict() for part in parts]
            with replacing(checkpoint) as path:
                torch.save({"settings": settings, "step": step + 1, "states": states}, path)
    model.zero_grad()
    if out is not None:
        model.save_pretrained(out)
    return model


def _checkpoint_in(folder: Path) -> Path:
    checkpoint = folder / "training.pt"
    folder.mkdir(parents=True, exist_ok=True)
    if not checkpoint.exists() and any(folder.glob("[!.]*")):
        raise InputError(f"{folder} holds other files. Choose an empty folder.")
    return checkpoint
