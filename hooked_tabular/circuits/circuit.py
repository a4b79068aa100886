"""`Circuit`: the chosen nodes and edges, and all that they were chosen from."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import networkx as nx
import numpy as np
import pandas as pd
import torch

from hooked_tabular import metrics
from hooked_tabular.circuits import graph
from hooked_tabular.circuits.nodes import Nodes
from hooked_tabular.circuits.routing import EdgeTrial
from hooked_tabular.circuits.sizes import count_of
from hooked_tabular.circuits.trials import Keep, MakeTrial, NodeTrial, Pairs
from hooked_tabular.core.run import HookList
from hooked_tabular.errors import InputError, naming, some
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.sweeps.pair import Pair, Side
from hooked_tabular.system import labels
from hooked_tabular.system.formats import Format

FORMAT = Format("hooked_tabular.circuit", 1, "a circuit")


class Ranking(NamedTuple):
    """Scored parts, of which the first `size` in `order` are kept."""

    scores: np.ndarray
    order: np.ndarray
    size: int
    method: str

    def keep(self, size: int | None = None) -> Keep:
        return torch.from_numpy(self.order.argsort() < (self.size if size is None else size))

    def ranked(self, frame: pd.DataFrame) -> pd.DataFrame:
        return frame.assign(score=self.scores).iloc[self.order]

    def keeping(self, chosen: pd.DataFrame | Iterable[int], part: str) -> Ranking:
        if isinstance(chosen, pd.DataFrame) and chosen.index.name != part:
            raise InputError(f"Expected lines of `all_{part}s`, with their index of numbers.")
        numbers = list(chosen.index if isinstance(chosen, pd.DataFrame) else chosen)
        valid = range(len(self.order))
        if odd := [n for n in numbers if isinstance(n, bool | np.bool_) or n not in valid]:
            raise InputError(f"There is no {part} {some(odd)}: they are 0 to {len(valid) - 1}.")
        kept = np.isin(self.order, numbers)
        return self._replace(order=np.r_[self.order[kept], self.order[~kept]], size=int(kept.sum()))


@dataclass(frozen=True, eq=False, repr=False)
class Circuit:
    """What `find` and `find_edges` return. It never changes: each method gives a new circuit."""

    _nodes: Nodes
    _of_nodes: Ranking
    weights_hash: str
    """That of the model which it is a circuit of."""
    _edges: pd.DataFrame | None = None
    _of_edges: Ranking | None = None

    @property
    def nodes(self) -> pd.DataFrame:
        """The kept nodes, the most important first: `layer`, `sublayer`, `head`, `token`, `role`,
        `token_label`, `hook` and `score`. What a node is not split by is missing."""
        return self.all_nodes.head(self._of_nodes.size)

    @property
    def all_nodes(self) -> pd.DataFrame:
        """The same for every node, kept or not."""
        return self._of_nodes.ranked(self._nodes.frame)

    @property
    def has_edges(self) -> bool:
        """Whether `find_edges` has chosen among the edges. Until then, all of them are kept."""
        return self._of_edges is not None

    @property
    def edges(self) -> pd.DataFrame:
        """The kept edges, the most important first.

        The sender writes at `token` and `role`, and the receiver's `input` reads there. Where
        `receiver_token` is missing, the input serves all of that head's tokens.
        """
        return self.all_edges.head(self.ranking.size)

    @property
    def all_edges(self) -> pd.DataFrame:
        """The same for every edge among the kept nodes."""
        if self._edges is None:
            raise InputError("This circuit has no edges yet. Choose them with find_edges.")
        tokens = dict(enumerate(self._nodes.tokens.get("blocks", [])))
        labels = self._edges["token"].map(tokens)
        named = self._edges.assign(token_label=labels.astype("str").mask(labels.isna()))
        return self.ranking.ranked(named).rename_axis("edge")

    def resized(self, size: float) -> Circuit:
        """With more or fewer of its edges, or if it has none of its nodes, in the same order."""
        ranking = self.ranking._replace(size=count_of(size, len(self.ranking.order), self.parts))
        return replace(self, **{f"_of_{self.parts}": ranking})  # type: ignore[arg-type]

    def with_nodes(self, nodes: pd.DataFrame | Iterable[int]) -> Circuit:
        """With these lines of `all_nodes`, or these numbers of its index, and no chosen edges."""
        return Circuit(self._nodes, self._of_nodes.keeping(nodes, "node"), self.weights_hash)

    def with_edges(self, edges: pd.DataFrame | Iterable[int]) -> Circuit:
        """With these lines of `all_edges`, or these numbers of its index."""
        _ = self.all_edges  # which refuses a circuit that has none
        return replace(self, _of_edges=self.ranking.keeping(edges, "edge"))

    def for_model(self, model: HookedTabularTransformer) -> Circuit:
        """The same places in a model of the same shape, such as another checkpoint."""
        return replace(self, weights_hash=model.weights_hash())

    def hooks(self, model: HookedTabularTransformer, table: Side, corrupt: Side) -> HookList:
        """The `fwd_hooks` with which a run of `table` is a run of the circuit alone.

        They hold the corrupt table's values. With edges, receivers read streams of their own, so
        a further hook reaches them only if it changes a node and comes before these in the list.
        """
        pair = Pair.of(model, table, corrupt)
        trial = self.trials(model, {0: pair})(model, pair)
        return [*pair.clean.fwd_hooks, *trial.hooks(self.ranking.keep())]

    def to_networkx(self) -> nx.MultiDiGraph:
        """The kept nodes under their numbers, and any edges, with their columns as attributes."""
        return graph.build(self.nodes, self.edges if self.has_edges else None)

    def save(self, path: str | Path) -> None:
        """Write a JSON file, with every score and no weights or rows."""
        fields: dict[str, Any] = {"weights_hash": self.weights_hash, "nodes": self._nodes.to_json()}
        fields["of_nodes"] = _to_json(self._of_nodes)
        if self._edges is not None:
            fields |= {
                "edges": labels.frame_to_json(self._edges),
                "of_edges": _to_json(self.ranking),
            }
        FORMAT.write_json(Path(path), fields)

    @classmethod
    def load(cls, path: str | Path) -> Circuit:
        """Read what `save` wrote."""
        fields = FORMAT.read_json(Path(path))
        circuit = cls(
            Nodes.from_json(fields["nodes"]), _from_json(fields["of_nodes"]), fields["weights_hash"]
        )
        if "edges" not in fields:
            return circuit
        edges = labels.frame_from_json(fields["edges"])
        return replace(circuit, _edges=edges, _of_edges=_from_json(fields["of_edges"]))

    def __repr__(self) -> str:
        rankings = {"nodes": self._of_nodes, "edges": self._of_edges}
        counts = (f"{r.size} of {len(r.order)} {k} ({r.method})" for k, r in rankings.items() if r)
        return f"Circuit: {', '.join(counts)}"

    @property
    def parts(self) -> str:
        """What its size counts, and what faithfulness keeps or leaves out: "nodes" or "edges"."""
        return "edges" if self.has_edges else "nodes"

    @property
    def ranking(self) -> Ranking:
        return self._of_edges or self._of_nodes

    def trials(
        self,
        model: HookedTabularTransformer,
        pairs: Pairs,
        metric: metrics.Metric | None = None,
        of_edges: bool = False,
    ) -> MakeTrial:
        if model.weights_hash() != self.weights_hash:
            raise InputError(
                "This circuit was found in a model with other weights. To try the same places in "
                "this one, use circuit.for_model(model)."
            )
        shared(self._nodes, model, pairs)
        if of_edges or self.has_edges:
            return partial(EdgeTrial, self._nodes, self.nodes, metric)
        return partial(NodeTrial, self._nodes, metric)


def check_circuit(circuit: object) -> None:
    if not isinstance(circuit, Circuit):
        raise InputError(
            f"The first argument must be a Circuit, from circuits.find, not a "
            f"{type(circuit).__name__}."
        )


def shared(nodes: Nodes, model: HookedTabularTransformer, pairs: Pairs) -> Nodes:
    """The nodes, if every table has them."""
    for name, pair in pairs.items():
        with naming(f"Table {name!r}"):
            nodes = nodes.shared_with(model, model.layouts(pair.clean.table))
    return nodes


def _to_json(ranking: Ranking) -> dict[str, Any]:
    arrays = {key: labels.array_to_json(getattr(ranking, key)) for key in ("scores", "order")}
    return ranking._asdict() | arrays


def _from_json(fields: dict[str, Any]) -> Ranking:
    scores, order = (labels.array_from_json(fields[key]) for key in ("scores", "order"))
    return Ranking(scores, order, fields["size"], fields["method"])
