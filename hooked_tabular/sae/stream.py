"""From tables to the vectors at a site, one table at a time."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from copy import copy
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from hooked_tabular.core.hooks import HookPoint
from hooked_tabular.core.run import Run
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.errors import HookError, InputError, naming
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.sae.sites import Site
from hooked_tabular.sae.synthetic import PriorTables
from hooked_tabular.sweeps.order import FRONT, Order
from hooked_tabular.sweeps.tables import Tables, encode_all
from hooked_tabular.system import checksums, cluster

if TYPE_CHECKING:
    from distributed import Client

Result = TypeVar("Result")
Vectors = Float[Tensor, "*position width"]


class Encoded:
    """Named tables, checked at once; but those of the prior are made only as they are needed."""

    def __init__(self, model: HookedTabularTransformer, tables: Tables) -> None:
        self.model, self.prior = model, tables if isinstance(tables, PriorTables) else None
        self._inputs: Any = self.prior or encode_all(model, tables)
        self.names: Sequence[Hashable] = range(len(self.prior)) if self.prior else [*self._inputs]

    def __getitem__(self, name: Hashable) -> Inputs:
        return self.model.encode(self._inputs[name])

    def for_model(self, model: HookedTabularTransformer) -> Encoded:
        """The same tables, for another model of the same configuration."""
        other = copy(self)
        other.model = model
        return other

    def each(
        self,
        work: Callable[[HookedTabularTransformer, Any], Result],
        client: Client | None,
        names: Sequence[Hashable] | None = None,
        extra: Callable[[Hashable, Inputs], Any] = lambda name, inputs: inputs,
    ) -> Iterator[Result]:
        """What `work` makes of each table, or of what `extra` makes of it here, in order."""
        chosen = self.names if names is None else names
        items = ((name, _named(extra, name, (name, self[name]))) for name in chosen)
        return cluster.spread(partial(_named, work), self.model, items, client)


def _named(work: Callable[..., Result], first: Any, item: tuple[Hashable, Any]) -> Result:
    with naming(f"Table {item[0]!r}"):
        return work(first, item[1])


def fingerprint(inputs: Inputs, site: Site | None = None) -> str:
    """The same for the same table; at a site that is not only test rows, for the same context."""
    whole = site is None or site.region.roles.get("row") == "test"
    x = inputs.x if whole else inputs.x[:, : inputs.n_context]
    return checksums.of_content(None, {"x": x, "y": inputs.y_context})[:16]


def recording(site: Site, run: Run) -> tuple[Run, dict[str, Vectors]]:
    """A run, and a dictionary that it fills with the vectors that are read and written."""
    found: dict[str, Vectors] = {}

    def keep(before: Tensor, after: Tensor, point: HookPoint) -> None:
        vectors = site.region.vectors(after, point.layout).to(torch.float32, copy=True)
        if not vectors.isfinite().all():
            raise InputError(f"{point.name!r} holds NaN or infinity.")
        found[point.name] = vectors

    return run.with_recorder({site.reads, site.name}, keep), found


def check_reached(site: Site, found: Mapping[str, Tensor]) -> None:
    if site.name not in found:
        raise HookError(f"The run never reached {site.name!r}: no module calls it.")


@torch.no_grad()
def lines_of(
    site: Site, model: HookedTabularTransformer, inputs: Inputs
) -> tuple[str, Float[Tensor, "sample width"]]:
    """The table's fingerprint, and its lines for a `Pool`. No block after the site's runs."""
    inputs, run = model.start(inputs)
    (run, found), layer = recording(site, run), Order(model).layer[site.name]
    stream = model.embedded(inputs, run)
    if layer == len(model.blocks):
        model.finish(stream, run, 0)
    elif layer != FRONT:
        model.advance(stream, run, range(layer + 1))
    check_reached(site, found)
    parts = [found[name] for name in dict.fromkeys([site.reads, site.name])]
    return fingerprint(inputs, site), torch.cat(parts, dim=-1).flatten(0, -2).cpu()
