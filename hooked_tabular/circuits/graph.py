"""A circuit as a NetworkX graph."""

from typing import Any

import networkx as nx
import pandas as pd

from hooked_tabular.circuits.edges import AND, EMBEDDING, OUTPUT


def build(nodes: pd.DataFrame, edges: pd.DataFrame | None) -> nx.MultiDiGraph:
    """The embedding is a node ("embed", token, role) wherever it is read, and the head "output".

    An edge into keys or values that several nodes share is drawn to each of them.
    """
    graph = nx.MultiDiGraph()
    graph.add_nodes_from(_lines(nodes).items())
    at = ("layer", "sublayer", "head", "token", "role")
    numbers = {tuple(node[key] for key in at): number for number, node in graph.nodes.items()}
    for number, edge in ({} if edges is None else _lines(edges)).items():
        position = {key: edge[key] for key in ("token", "role", "token_label")}
        sender: Any = EMBEDDING, edge["token"], edge["role"]
        if edge["sender_sublayer"] == EMBEDDING:
            graph.add_node(sender, sublayer=EMBEDDING, **position)
        else:
            sender = numbers[(*(edge[f"sender_{key}"] for key in at[:3]), *sender[1:])]
        *unit, token, role = (edge[f"receiver_{key}"] for key in at)
        receivers = [
            node
            for (*its_unit, its_token, its_role), node in numbers.items()
            if its_unit == unit
            and token in (None, its_token)
            and (role is None or its_role in role.split(AND))
        ]
        if edge["receiver_sublayer"] == OUTPUT:
            graph.add_node(OUTPUT, sublayer=OUTPUT, **position | {"role": role})
            receivers = [OUTPUT]
        graph.add_edges_from((sender, receiver, number, edge) for receiver in receivers)
    return graph


def _lines(frame: pd.DataFrame) -> dict[Any, dict[Any, Any]]:
    return frame.astype(object).where(frame.notna(), None).to_dict("index")
