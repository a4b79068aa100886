"""Finding a circuit's nodes, and then the edges among them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from hooked_tabular import metrics
from hooked_tabular.circuits.circuit import Circuit, Ranking, check_circuit, shared
from hooked_tabular.circuits.edges import Edges
from hooked_tabular.circuits.nodes import BY, Nodes
from hooked_tabular.circuits.search import Method, Search
from hooked_tabular.circuits.sizes import count_of
from hooked_tabular.circuits.trials import NodeTrial, pairs_of
from hooked_tabular.core import names
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.patching.request import Corrupt, Sides

if TYPE_CHECKING:
    from distributed import Client


def find(
    model: HookedTabularTransformer,
    tables: Sides,
    corrupt: Corrupt,
    size: float = 0.1,
    method: Method = "mask",
    sites: names.NamesFilter | None = None,
    by: str | Sequence[str] = BY,
    metric: metrics.Metric | None = None,
    reduce: metrics.Reduce = "mean",
    steps: int | None = None,
    seed: int = 0,
    progress: bool = True,
    client: Client | None = None,
) -> Circuit:
    """The nodes that keep the model's scores when all others take their corrupt values.

    Args:
        tables: One table, or a list or dict of them with the same tokens.
        corrupt: A corrupt table for each, or a function that corrupts a table.
        size: A share of the nodes as a float, or a count as an integer.
        method: "mask" learns which nodes together keep each test row's score, and a node's `score`
            is its logit. The others rank by the size of what the metric loses without one node:
            "exact" patches each in turn, "attribution" estimates that from the gradient, and
            "integrated" averages the gradient on the way from all nodes corrupt to none. Only
            "exact" takes a run for each node, and only it takes a metric that has no gradient.
        sites: Where the nodes are. By default, each attention's `hook_z` and each other sublayer's
            `hook_out` in `blocks`. All else runs freely.
        by: What splits a site into nodes, besides its layer. Leave some out for coarser nodes.
        metric: One score for each test row, as in `metrics`.
        steps: Backward passes for each table. By default "mask" takes 160 over all the tables,
            and "integrated" 5 for each.
        seed: For the noise with which a mask is learned.
        client: A Dask client that shares out the tables. A mask is learned on one worker.
    """
    pairs = pairs_of(model, tables, corrupt)
    [first, *_] = pairs.values()
    nodes = shared(Nodes.of(model, model.layouts(first.clean.table), sites, by), model, pairs)
    count, trials = count_of(size, len(nodes), "nodes"), partial(NodeTrial, nodes, metric)
    search = Search(trials, len(nodes), count, method, reduce, steps, seed, progress)
    return Circuit(
        nodes, Ranking(*search.on(model, pairs, client), count, method), model.weights_hash()
    )


def find_edges(
    circuit: Circuit,
    model: HookedTabularTransformer,
    tables: Sides,
    corrupt: Corrupt,
    size: float = 0.25,
    method: Method = "mask",
    metric: metrics.Metric | None = None,
    reduce: metrics.Reduce = "mean",
    steps: int | None = None,
    seed: int = 0,
    progress: bool = True,
    client: Client | None = None,
) -> Circuit:
    """The same circuit, with only some of the edges among its nodes.

    An edge runs from a node or the embedding to a later head's query, key or value, an MLP's input
    or the output. Along an edge that is left out, the receiver gets the sender's corrupt value.
    `size` is a share or a count of the edges among the kept nodes, and the rest is as in `find`.
    """
    check_circuit(circuit)
    pairs = pairs_of(model, tables, corrupt)
    trials = circuit.trials(model, pairs, metric, of_edges=True)
    [first, *_] = pairs.values()
    layout = model.layouts(first.clean.table)["blocks"]
    edges = Edges(model, layout, circuit._nodes, circuit.nodes).frame()
    count = count_of(size, len(edges), "edges")
    search = Search(trials, len(edges), count, method, reduce, steps, seed, progress)
    ranking = Ranking(*search.on(model, pairs, client), count, method)
    return replace(circuit, _edges=edges, _of_edges=ranking)
