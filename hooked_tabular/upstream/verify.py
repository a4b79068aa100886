"""Comparing a model with its publisher's code, on the same checkpoint and table."""

from dataclasses import dataclass

import numpy as np
import torch

from hooked_tabular.components import kernels
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.table import Table
from hooked_tabular.errors import CheckpointError, InputError, MissingPackageError
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.model.loading import read, saved
from hooked_tabular.upstream.export import exported
from hooked_tabular.upstream.kumo import KumoReference
from hooked_tabular.upstream.limix import LimiXReference
from hooked_tabular.upstream.mitra import MitraReference
from hooked_tabular.upstream.reference import Reference
from hooked_tabular.upstream.tabdpt import TabDPTReference
from hooked_tabular.upstream.tabfm import TabFMReference
from hooked_tabular.upstream.tabicl import TabICLReference
from hooked_tabular.upstream.tabpfn import TabPFNReference, TabPFNv3Reference
from hooked_tabular.upstream.tabpfn_v1 import TabPFNv1Reference

TOLERANCE = 1e-4
LARGE_VALUE = 10
"""Float32 keeps about seven digits, so the tolerance of a block with larger values grows."""
OUTPUT = "output"
AS_LARGE = "output in tiles"
"""The output by way of the tiles and kernels that a large table takes."""

REFERENCES: dict[str, type[Reference]] = {
    "tabpfn-v1": TabPFNv1Reference,
    "tabpfn-v2": TabPFNReference,
    "tabpfn-v2.5": TabPFNReference,
    "tabpfn-v3": TabPFNv3Reference,
    "limix": LimiXReference,
    "mitra": MitraReference,
    "tabicl": TabICLReference,
    "tabfm": TabFMReference,
    "tabdpt": TabDPTReference,
    "kumo": KumoReference,
}


@dataclass(frozen=True)
class Verification:
    against: str
    """The publisher's package and its version."""
    errors: dict[str, float]
    """The largest absolute difference in each block's output, and in the head's."""
    sizes: dict[str, float]
    """The largest absolute value in each, as the publisher's code computes it."""

    def within_tolerance(self, name: str) -> bool:
        growth = 1 if name in (OUTPUT, AS_LARGE) else max(1, self.sizes[name] / LARGE_VALUE)
        return self.errors[name] <= TOLERANCE * growth

    @property
    def passed(self) -> bool:
        return all(map(self.within_tolerance, self.errors))


def reference_for(model: HookedTabularTransformer) -> Reference:
    """The model's checkpoint in its publisher's module. One of ours is rewritten in its layout."""
    if model.cfg.family not in REFERENCES:
        raise CheckpointError(
            f"There is no publisher's package to verify a {model.cfg.family} model against. "
            "custom.check(model, reference=module) compares it with a module that you give."
        )
    path, reference = model.checkpoint, REFERENCES[model.cfg.family]
    if path is None or saved.is_ours(read.read(path).config):
        path = exported(model)
    try:
        return reference(path, model.cfg)
    except ImportError as error:
        raise MissingPackageError(
            f"The publisher's code cannot be imported ({error}). Install it with:\n"
            f"    {reference.install_for(model.cfg)}"
        ) from None


def verify(model: HookedTabularTransformer, table: Table | Inputs | None = None) -> Verification:
    """Run both on a table: by default a seeded one with numbers, categories and missing cells."""
    if model.dtype != torch.float32:
        raise InputError(f"Parity is defined in float32, and the model is in {model.dtype}.")
    reference = reference_for(model)
    inputs = model.encode(sample_table(model) if table is None else table)
    errors, sizes = compare(model, reference, inputs, as_large=True)
    return Verification(f"{reference.package} {reference.release_for(model.cfg)}", errors, sizes)


def compare(
    model: HookedTabularTransformer, reference: Reference, inputs: Inputs, as_large: bool = False
) -> tuple[dict[str, float], dict[str, float]]:
    """The largest error and the largest value, for each block and for the output."""
    expected, blocks = reference.run(inputs.to("cpu"))
    names = [name for name in model.hook_dict if name.endswith(".hook_resid_post")]
    _, cache = model.run_with_cache(inputs, [*names, "unembed.hook_out"], device="cpu")
    pairs = {}
    for name in names:
        block = name.rpartition(".")[0]
        # Of its last row block, a publisher may compute only the leading CLS tokens.
        pairs[block] = cache[name][:, :, : blocks[block].shape[2]], blocks[block]
    # The head's whole output, and what a run with all its shortcuts returns.
    plain = model(inputs).cpu()
    ours = torch.cat([cache["unembed.hook_out"], plain], dim=-1)
    pairs[OUTPUT] = ours, torch.cat([expected, expected[..., : plain.shape[-1]]], dim=-1)
    if as_large:
        with kernels.scaled_down():
            pairs[AS_LARGE] = model(inputs).cpu(), expected[..., : plain.shape[-1]]
    errors = {name: (a - b).abs().max().item() for name, (a, b) in pairs.items()}
    return errors, {name: theirs.abs().max().item() for name, (_, theirs) in pairs.items()}


def sample_table(model: HookedTabularTransformer, n_context: int = 90, n_test: int = 30) -> Table:
    """Numbers, categories and missing cells, in as many columns and classes as the model takes."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n_context + n_test, 7))
    y = x[:, 0] * x[:, 1] + x[:, 2] + 0.3 * rng.normal(size=len(x))
    if model.cfg.task == "classification":
        y = np.digitize(y, [-0.5, 0.5][: model.cfg.d_out - 1]).astype(float)
    x[:, 3] = np.digitize(x[:, 3], [-1, 0, 1])
    x[:, 4:][rng.random((len(x), 3)) < 0.05] = np.nan
    x = x[:, : model.embed.max_columns]
    parts = x[:n_context], y[:n_context], x[n_context:], y[n_context:]
    return Table(*parts, categorical=[3] if x.shape[1] > 3 else [])
