"""`train` on a model's tables, and `fit` on vectors that are at hand."""

from __future__ import annotations

from dataclasses import asdict
from functools import partial
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from hooked_tabular.core import names
from hooked_tabular.errors import InputError, some
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.sae import sites, stream
from hooked_tabular.sae.dictionary import Dictionary, Home
from hooked_tabular.sae.settings import (
    BATCH_SIZE,
    BUFFER,
    LEARNING_RATE,
    STEPS,
    Kind,
    Settings,
    check_counts,
)
from hooked_tabular.sae.trainer import Pool, Trainer, check_memory
from hooked_tabular.sweeps.tables import Tables
from hooked_tabular.system import checksums, memory
from hooked_tabular.system.devices import Device, choose_device
from hooked_tabular.system.formats import Format
from hooked_tabular.system.progress import progress_bar

if TYPE_CHECKING:
    from distributed import Client

CHECKPOINT = Format("hooked_tabular.dictionary_training", 1, "a checkpoint of sae.train")
SECONDS_BETWEEN_CHECKPOINTS = 30
FEWEST_MIXED = 8
"""The tables that a full buffer mixes, if there are that many."""


def train(
    model: HookedTabularTransformer,
    tables: Tables,
    site: names.Name,
    n_latents: int = 256,
    k: int = 8,
    rows: sites.RowRole = "test",
    tokens: sites.TokenRole = "label",
    kind: Kind = "topk",
    transcoder: bool = False,
    steps: int = STEPS,
    batch_size: int = BATCH_SIZE,
    learning_rate: float = LEARNING_RATE,
    buffer: int = BUFFER,
    checkpoint: str | Path | None = None,
    seed: int = 0,
    progress: bool = True,
    client: Client | None = None,
) -> Dictionary:
    """Train a dictionary on the vectors at one site. Hooks attached to the model apply.

    Args:
        tables: One table, a list or dict of them, or `PriorTables`. Each is run once.
        k: The latents that each vector uses: at most with "topk", on average with "batchtopk".
        rows: The role of the rows to train on, or None for all. The dictionary is for those alone.
        tokens: The same for tokens.
        transcoder: Predict the site, which is an MLP's `hook_out`, from that MLP's `hook_in`.
        buffer: The most vectors that are held at once. A table gives a random sample of its
            vectors if they would fill more than an eighth of it, or of fewer tables its share.
        checkpoint: A file that keeps the state every 30 seconds. The same call resumes from it.
        client: A Dask client, whose workers run the tables.
    """
    settings = Settings(n_latents, k, kind, steps, batch_size, learning_rate, seed)
    check_counts(FEWEST_MIXED, buffer=buffer)
    found = sites.find(model, site, rows, tokens, transcoder)
    home, encoded = Home(found.name, rows, tokens).on(model), stream.Encoded(model, tables)
    training = Training(encoded, found, settings, int(buffer))
    if checkpoint is not None:
        training.resume(Path(checkpoint).expanduser(), home)
    dictionary = training.complete(progress, client)
    dictionary.home = home
    return dictionary


def fit(
    vectors: Float[Tensor | np.ndarray, "sample width"],
    n_latents: int = 256,
    k: int = 8,
    kind: Kind = "topk",
    steps: int = STEPS,
    batch_size: int = BATCH_SIZE,
    learning_rate: float = LEARNING_RATE,
    seed: int = 0,
    device: Device = "cpu",
    progress: bool = True,
) -> Dictionary:
    """Train an autoencoder on vectors, such as those of `activations.collect`, on disk or not.

    It records no site. To attach it, name one with `moved(model, site=…, rows=…, tokens=…)`.
    """
    settings = Settings(n_latents, k, kind, steps, batch_size, learning_rate, seed)
    pool: Pool = vectors.detach() if isinstance(vectors, Tensor) else np.asarray(vectors)
    if pool.ndim != 2 or 0 in pool.shape or (not torch.is_tensor(pool) and pool.dtype.kind != "f"):
        raise InputError(
            f"Expected [sample, width] floats, not {tuple(pool.shape)} of {pool.dtype}."
        )
    for start in range(0, len(pool), 2**14):
        part = pool[start : start + 2**14]
        if not (part.isfinite() if isinstance(part, Tensor) else np.isfinite(part)).all():
            raise InputError("The vectors hold NaN or infinity.")
    trainer = Trainer(settings, pool, pool.shape[1], choose_device(device))
    with progress_bar(settings.steps, "training", progress) as bar:
        for _ in range(settings.steps):
            trainer.advance(pool)
            bar.update()
    return trainer.dictionary(pool)


class Training:
    """Takes the tables in a random order through a buffer, in which the newest replace the oldest.

    Once the buffer is full, the share of the steps that is done follows that of the tables.
    """

    def __init__(
        self,
        tables: stream.Encoded,
        site: sites.Site,
        settings: Settings,
        size: int,
        at_random: bool = False,
    ) -> None:
        self.tables, self.site, self.settings, self.at_random = tables, site, settings, at_random
        width = site.region.width * len({site.reads, site.name})
        check_memory(settings, width, tables.model.device)
        memory.require(4 * size * width, torch.device("cpu"), "This buffer", "Lower buffer.")
        self.buffer = torch.empty(size, width, dtype=torch.float32, device="cpu")
        self.n_vectors, self.seen = 0, list[str]()
        self.trainer: Trainer | None = None
        self._checkpoint: tuple[Path, dict[str, Any]] | None = None
        self._saved_at = monotonic()

    @property
    def pool(self) -> Tensor:
        return self.buffer[: self.n_vectors]

    def resume(self, path: Path, home: Home) -> None:
        """Keep the state in this file, and go on from what it holds."""
        tables = self.tables
        prints = [] if tables.prior else [stream.fingerprint(tables[n]) for n in tables.names]
        call = asdict(self.settings) | asdict(home)
        call |= {
            "seed": [self.settings.seed, home.seed],
            "transcoder": self.site.reads != self.site.name,
            "buffer": len(self.buffer),
            "tables": repr(tables.prior) if tables.prior else checksums.of_content(prints, {}),
        }
        self._checkpoint = path, call
        if not path.exists():
            self._save()  # so that a path that cannot be written is refused before the work
            return
        state, fields = CHECKPOINT.read_tensors(path)
        if changed := [name for name in call if fields["call"].get(name) != call[name]]:
            raise InputError(
                f"{path} is the checkpoint of a call that differs in {some(changed)}. "
                "Repeat that call, or choose another file."
            )
        self.n_vectors, self.seen = fields["n_vectors"], fields["seen"]
        self.pool.copy_(state["pool"])
        if "step" in state:
            self._started().restore(state)

    def complete(self, progress: bool, client: Client | None) -> Dictionary:
        tables, n_tables = self.tables, len(self.tables.names)
        order = np.random.default_rng(self.settings.seed).permutation(n_tables)
        left = [tables.names[i] for i in order[len(self.seen) :]]
        with progress_bar(n_tables + self.settings.steps, "tables and steps", progress) as bar:
            bar.update(len(self.seen) + (self.trainer.step if self.trainer else 0))
            self._catch_up(bar)
            for mark, lines in tables.each(partial(stream.lines_of, self.site), client, left):
                self._add(lines, len(self.buffer) // min(n_tables, FEWEST_MIXED))
                self.seen.append(mark)
                self._done_one(bar)
                self._catch_up(bar)
        dictionary = self._started().dictionary(self.pool)
        self._save()
        prior = tables.prior and {n: int(x) for n, x in vars(tables.prior).items() if n != "model"}
        dictionary.record |= {
            "buffer": len(self.buffer),
            "n_vectors": self.n_vectors,
            "prior": prior,
            "tables": self.seen,
        }
        return dictionary

    def _add(self, lines: Tensor, most: int) -> None:
        if len(lines) > most:
            rng = np.random.default_rng([self.settings.seed, 0, len(self.seen)])
            lines = lines[rng.choice(len(lines), most, replace=False)]
        places = np.arange(self.n_vectors, self.n_vectors + len(lines)) % len(self.buffer)
        self.buffer[places] = lines
        self.n_vectors += len(lines)

    def _catch_up(self, bar: Any) -> None:
        n_seen, n_tables = len(self.seen), len(self.tables.names)
        if self.n_vectors >= len(self.buffer) or n_seen == n_tables:
            trainer = self._started()
            while trainer.step < self.settings.steps * n_seen // n_tables:
                trainer.advance(self.pool)
                self._done_one(bar)

    def _started(self) -> Trainer:
        if self.trainer is None:
            d_in, device = self.site.region.width, self.tables.model.device
            self.trainer = Trainer(self.settings, self.pool, d_in, device, self.at_random)
        return self.trainer

    def _done_one(self, bar: Any) -> None:
        bar.update()
        if monotonic() - self._saved_at >= SECONDS_BETWEEN_CHECKPOINTS:
            self._save()

    def _save(self) -> None:
        if self._checkpoint is not None:
            path, call = self._checkpoint
            state = {"pool": self.pool} | (self.trainer.state() if self.trainer else {})
            fields = {"call": call, "n_vectors": self.n_vectors, "seen": self.seen}
            CHECKPOINT.write_tensors(path, state, fields)
        self._saved_at = monotonic()
