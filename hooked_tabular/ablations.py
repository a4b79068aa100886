"""What to put in place of an activation.

Roles are never mixed, or context labels would leak into test rows. A role is a kind of row
(thinking, context or test) together with a kind of token (label or feature).
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from itertools import product

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from hooked_tabular.core.indices import Rows
from hooked_tabular.core.layout import Layout
from hooked_tabular.core.selection import row_roles
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.table import Table
from hooked_tabular.errors import InputError

__all__ = ["Ablation", "Mean", "Resample", "Zero", "role_means"]

Vectors = Float[Tensor, "batch row token *width"]


class Ablation(ABC):
    """The base of the ablations that `causal_effects` takes. Subclass it for one of your own."""

    donors: Sequence[Table | Inputs] = ()
    """The tables that replacements come from; if none, they come from the clean run."""

    @abstractmethod
    def replacement(
        self, source: Vectors, source_layout: Layout, layout: Layout, draw: Sequence[int]
    ) -> Vectors:
        """A value for every position of `layout`, from the same activation in the source run.

        `draw` is (donor, layer[, sublayer[, head]]). Equal draws give equal results.
        """

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class Zero(Ablation):
    """Zeros. For a layer's write, this skips the layer."""

    def replacement(
        self, source: Vectors, source_layout: Layout, layout: Layout, draw: Sequence[int]
    ) -> Vectors:
        return torch.zeros_like(source)


class Mean(Ablation):
    """For each token, its mean over the rows of the same role."""

    def replacement(
        self, source: Vectors, source_layout: Layout, layout: Layout, draw: Sequence[int]
    ) -> Vectors:
        return role_means(source, layout)


class Resample(Ablation):
    """Each position takes one of a donor's vectors of the same role, with replacement.

    Args:
        donors: One table or several, which are run to give the replacements.
        seed: Seeds the draws.
    """

    def __init__(self, donors: Iterable[Table | Inputs] | Table | Inputs, seed: int = 0) -> None:
        donors = donors.values() if isinstance(donors, Mapping) else donors
        self.donors = [donors] if isinstance(donors, Table | Inputs) else list(donors)
        self.seed = seed
        if not self.donors:
            raise InputError("Resample needs at least one donor table.")

    def replacement(
        self, source: Vectors, source_layout: Layout, layout: Layout, draw: Sequence[int]
    ) -> Vectors:
        return draw_by_role(source, source_layout, layout, [self.seed, len(draw), *draw])

    def __repr__(self) -> str:
        return f"Resample({len(self.donors)} donors, seed={self.seed})"


def role_means(x: Vectors, layout: Layout, rows: Rows = None) -> Vectors:
    """Each token's mean over the rows of each role. `rows` are those that will be replaced."""
    replaced = row_roles(layout, layout.row_indices(rows).numpy())
    for role, n_rows in (("context", layout.n_context), ("test", layout.n_test)):
        if n_rows == 1 and role in replaced:
            raise InputError(
                f"There is one {role} row, which is its own mean, so nothing would be ablated. "
                f"Give the table more {role} rows, or ablate with zeros or a donor."
            )
    parts = (x[:, span] for span in layout.row_roles.values())
    return torch.cat([part.mean(dim=1, keepdim=True).expand_as(part) for part in parts], dim=1)


def draw_by_role(
    source: Vectors, source_layout: Layout, layout: Layout, seeds: Sequence[int]
) -> Vectors:
    rng = np.random.default_rng(list(seeds))
    positions = np.arange(source.shape[:3].numel()).reshape(source.shape[:3])
    chosen = np.empty((layout.n_batch, layout.n_rows, layout.n_tokens), dtype=np.int64)
    for row_role, token_role in product(layout.row_roles, layout.token_roles):
        pool = positions[
            :, source_layout.row_roles[row_role], source_layout.token_roles[token_role]
        ]
        slots = chosen[:, layout.row_roles[row_role], layout.token_roles[token_role]]
        slots[:] = rng.choice(pool.ravel(), slots.shape)
    index = torch.from_numpy(chosen).to(source.device, non_blocking=True)
    return source.flatten(0, 2).index_select(0, index.flatten()).unflatten(0, index.shape)
