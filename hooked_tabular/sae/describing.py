"""Joining latents or neurons back to the rows and cells on which they fire."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from hooked_tabular.core import names, selection
from hooked_tabular.core.layout import Layout
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.errors import InputError, some
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.sae import concepts as notions
from hooked_tabular.sae import selectivity, sites, stream
from hooked_tabular.sae.description import Description
from hooked_tabular.sae.dictionary import LATENTS_AT_ONCE, Dictionary
from hooked_tabular.sae.settings import check_counts
from hooked_tabular.sweeps.tables import Tables, by_name
from hooked_tabular.system.progress import progress_bar

if TYPE_CHECKING:
    from distributed import Client


def describe(
    model: HookedTabularTransformer,
    units: Dictionary | names.Name,
    tables: Tables,
    concepts: Mapping[str, notions.Concept] | None = None,
    top: int = 10,
    seed: int = 0,
    progress: bool = True,
    client: Client | None = None,
    **roles: Any,
) -> Description:
    """The rows on which each latent or neuron fires most, and the concepts that it goes with.

    Hooks attached to the model apply.

    Args:
        units: A dictionary, or the name of an MLP's neurons, such as "blocks.3.mlp.hook_post".
        concepts: Your own, by name, beside those that every table has. Each is a function from
            the frame of a table's cells, context rows and then test rows, to a value for each
            row; or a Series by row id.
        top: The rows to keep for each unit.
        seed: For the shuffles that give `chance`.
        roles: `rows` and `tokens`, as in `train`. By default a dictionary's own, and for neurons
            "test" and "label". A dictionary that is for all rows or tokens may be read at some.
    """
    check_counts(1, top=top)
    check_counts(0, seed=seed)
    if not isinstance(concepts, Mapping | None):
        raise InputError(f"concepts is a dict by name, not a {type(concepts).__name__}.")
    reader = _Reader(*_site(model, units, roles), top, seed)
    source: Any = (
        tables if isinstance(tables, stream.PriorTables) else by_name(tables) or {0: tables}
    )
    encoded = stream.Encoded(model, source)

    def with_cells(name: Hashable, inputs: Inputs) -> _Request:
        table = inputs if encoded.prior else source[name]
        cells, labels = notions.cells_of(table), notions.labels_of(table)
        return _Request(inputs, cells, labels, notions.given(concepts or {}, cells))

    best, totals = None, dict[str, selectivity.Sums]()
    columns, fired, n_vectors = dict[str, Hashable](), np.zeros(reader.n_units), 0
    with progress_bar(len(encoded.names), "tables", progress) as bar:
        for number, found in enumerate(encoded.each(reader, client, extra=with_cells)):
            both = pd.concat([best, found.top.assign(number=number)], ignore_index=True)
            best = _strongest(both, top)
            selectivity.add(totals, found.sums)
            columns |= found.columns
            fired, n_vectors = fired + found.fired, n_vectors + found.n_vectors
            bar.update()
    assert best is not None
    best.insert(1, "table", pd.Series([encoded.names[i] for i in best.pop("number")], dtype=object))
    unit = "neuron" if reader.dictionary is None else "latent"
    return Description(
        reader.site,
        unit,
        best.rename(columns={"unit": unit}).infer_objects(),
        selectivity.result(totals, unit, reader.n_units).assign(
            frequency=(unit, fired / n_vectors)
        ),
        n_vectors,
        source,
        columns,
    )


def _site(
    model: HookedTabularTransformer, units: Dictionary | names.Name, roles: dict[str, Any]
) -> tuple[sites.Site, Dictionary | None]:
    if odd := roles.keys() - {"rows", "tokens"}:
        raise InputError(f"describe takes no {some(odd)}.")
    dictionary = None
    if isinstance(units, Dictionary):
        for name, role in roles.items():
            if getattr(units.home, name) not in (None, role):
                raise InputError(
                    f"This dictionary is for {name}={getattr(units.home, name)!r}. To read it "
                    f"elsewhere all the same, pass dictionary.moved({name}={role!r})."
                )
        dictionary = units.moved(**roles) if roles else units
        site = dictionary.site_in(model)
    else:
        site = sites.find(model, units, roles.get("rows", "test"), roles.get("tokens", "label"))
        if selection.find_axis(site.region.point, "neuron") is None:
            raise InputError(
                f"{site.name!r} holds no neurons. Pass a dictionary, or a name such as "
                '"blocks.0.mlp.hook_post".'
            )
    selection.axis_of(site.region.point, "row")  # which refuses inducing points
    return site, dictionary


class _Request(NamedTuple):
    inputs: Inputs
    cells: pd.DataFrame
    labels: list[Any]
    given: dict[str, notions.ByCell]


class _Found(NamedTuple):
    top: pd.DataFrame
    sums: dict[str, selectivity.Sums]
    columns: dict[str, Hashable]
    fired: np.ndarray
    n_vectors: int


@dataclass(frozen=True)
class _Reader:
    """The work on one table."""

    site: sites.Site
    dictionary: Dictionary | None
    top: int
    seed: int

    @property
    def n_units(self) -> int:
        return self.site.region.width if self.dictionary is None else self.dictionary.n_latents

    @torch.no_grad()
    def __call__(self, model: HookedTabularTransformer, request: _Request) -> _Found:
        inputs, run = model.start(request.inputs)
        run, found = stream.recording(self.site, run)
        decoded = model.decode(model.complete(inputs, run), inputs)[0]
        stream.check_reached(self.site, found)
        layout = model.layouts(inputs)[self.site.region.point.stage]
        rows, tokens = self._places(layout, "row"), self._places(layout, "token")
        vectors = found[self.site.reads].reshape(len(rows), max(len(tokens), 1), -1)

        classify = model.cfg.task == "classification"
        outcomes, values = notions.of_outcomes(inputs, request.labels, decoded, classify)
        known, ranks, gaps = notions.of_cells(request.cells, inputs)
        values |= known.values
        if len(tokens):
            values |= notions.of_tokens(inputs, layout, ranks, gaps)
        if taken := request.given.keys() & values.keys():
            raise InputError(f"The concepts {some(taken)} are built in. Give yours other names.")
        places = rows - layout.n_thinking
        chosen = {name: _at(x, places, tokens) for name, x in (request.given | values).items()}

        fired, tops = np.zeros(self.n_units), list[pd.DataFrame]()

        def parts() -> Iterator[tuple[slice, selectivity.Activity]]:
            size = max(1, LATENTS_AT_ONCE // (vectors.shape[1] * self.n_units))
            for start in range(0, len(vectors), size):
                x = vectors[start : start + size]
                x = x if self.dictionary is None else self.dictionary.encode(x)
                fired[:] += (x > 0).sum(dim=(0, 1)).cpu().numpy()
                tops[:] = [_strongest(pd.concat([*tops, self._top(x, start)]), self.top)]
                yield slice(start, start + size), x.cpu().double().numpy()

        sums = selectivity.table_sums(
            chosen, parts(), self.n_units, np.random.default_rng(self.seed)
        )
        top = _labelled(tops[0], layout, rows, tokens, outcomes)
        return _Found(top, sums, known.columns, fired, vectors.shape[:2].numel())

    def _places(self, layout: Layout, dimension: str) -> np.ndarray:
        """The region's rows or tokens, counted as in the layout; none without such an axis."""
        point = self.site.region.point
        if (axis := selection.find_axis(point, dimension)) is None:
            return np.arange(0)
        held = np.arange(point.shape(layout)[axis])[self.site.region.index(layout)[axis]]
        return held + selection.start_of(point, dimension, layout)

    def _top(self, x: Float[Tensor, "row token unit"], first_row: int) -> pd.DataFrame:
        flat = x.flatten(0, 1)
        values, places = (y.T.cpu().numpy() for y in flat.topk(min(self.top, len(flat)), dim=0))
        unit, rank = np.nonzero(values > 0)
        row, token = np.divmod(places[unit, rank], x.shape[1])
        found = {"unit": unit, "activation": values[unit, rank], "row": first_row + row}
        return pd.DataFrame(found | {"token": token})


def _at(values: notions.ByCell, rows: np.ndarray, tokens: np.ndarray) -> notions.ByCell:
    """A thinking row has a negative place, and no concept of rows applies to it."""
    if len(values) > 1:
        values = np.where(rows[:, None] < 0, np.nan, values[rows.clip(0)])
    return values[:, tokens] if values.shape[1] > 1 else values


def _strongest(top: pd.DataFrame, n: int) -> pd.DataFrame:
    ordered = top.sort_values(["unit", "activation"], ascending=[True, False])
    return ordered.groupby("unit").head(n).reset_index(drop=True)


def _labelled(
    top: pd.DataFrame, layout: Layout, rows: np.ndarray, tokens: np.ndarray, outcomes: pd.DataFrame
) -> pd.DataFrame:
    """From places in the region to the table's own terms."""
    row = rows[top["row"]]
    token = tokens[top["token"]].tolist() if len(tokens) else [None] * len(top)
    groups: dict[int | None, tuple] = dict(enumerate(layout.token_columns, layout.n_cls))
    labels: dict[int | None, str] = dict(enumerate(layout.token_labels))
    about = outcomes.reindex(row - layout.n_thinking).reset_index(drop=True)
    return top.assign(
        row=pd.Series(list(layout.row_labels[row]), dtype=object),
        token=pd.Series([labels.get(i) for i in token], dtype=object),
        role=selection.row_roles(layout, row),
        label=about["label"],
        prediction=about["prediction"],
        columns=pd.Series([groups.get(i, ()) for i in token], dtype=object),
        place=row - layout.n_thinking,
    )
