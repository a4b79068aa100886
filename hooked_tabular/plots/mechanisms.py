"""A circuit as a graph, and its faithfulness over sizes."""

from collections.abc import Hashable
from textwrap import fill
from typing import Any

import networkx as nx
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch
from matplotlib.ticker import FuncFormatter

from hooked_tabular.circuits import Circuit
from hooked_tabular.circuits.circuit import check_circuit
from hooked_tabular.circuits.edges import EMBEDDING, LABELS, OUTPUT
from hooked_tabular.core.selection import UNITS
from hooked_tabular.errors import InputError
from hooked_tabular.plots.style import (
    GREY,
    LIGHT_GREY,
    PALETTE,
    Picture,
    finish,
    grid,
    legend,
    shortened,
)

MOST_NODES, MOST_LANE, MOST_LINES = 500, 32, 3000
"""What one figure can show: nodes, nodes side by side at one token, and lines."""
ROLES = ("thinking", "context", "test", None)
INPUTS = {
    "q": ("to a query", PALETTE[1], 0.22),
    "k": ("to a key", PALETTE[2], -0.16),
    "v": ("to a value", PALETTE[0], 0.08),
    "in": ("to an MLP or the output", GREY, -0.1),
    LABELS: ("the labels, to the output", PALETTE[3], 0.1),
}
"""Each kind of edge's name, colour and bend."""
STEP, LEAST_WIDTH, ROLE_GAP = 0.36, 4, 1
"""Inches between neighbours; and in such steps, a token's least width and the gap between roles."""

Lane = tuple[str | None, int | None, str | None]
"""A role, a token, and that token's name, which differs between stages."""
Lanes = dict[Lane, tuple[float, float]]
Places = dict[Hashable, tuple[float, float]]


def circuit(result: Circuit) -> Figure:
    """A circuit's nodes, and its edges if it has them, with the layers running upward.

    Each role has a panel, with a lane for each token that is used. A circle is a head, with its
    number, and a square is an MLP. Darker nodes and thicker lines rank higher.
    """
    check_circuit(result)
    if not 0 < len(result.nodes) <= MOST_NODES:
        raise InputError(
            f"A figure shows 1 to {MOST_NODES} nodes, and this circuit has {len(result.nodes)}. "
            "Draw part of it, with resized or with_nodes."
        )
    graph = result.to_networkx()
    if graph.number_of_edges() > MOST_LINES:
        raise InputError(f"A figure shows up to {MOST_LINES} edges. Draw fewer, with resized.")
    levels = _levels(graph)
    places, lanes = _places(graph, levels)
    right, height = max(stop for _, stop in lanes.values()), len(levels)
    figure = Picture(figsize=(max(STEP * right + 2, 6), 0.44 * height + 1.7), layout="constrained")
    ax = figure.subplots()
    _draw_lanes(ax, lanes)
    _draw_edges(figure, ax, graph, places, result)
    _draw_nodes(ax, graph, places, list(result.nodes.index))
    ax.set(xlim=(0, right), ylim=(-0.7, height - 0.3))
    ax.set_yticks(range(height), levels, fontsize=8)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    return figure


def faithfulness(result: xr.Dataset) -> Figure:
    """`circuits.curve`: the circuit, its complement and random circuits, with their intervals."""
    if not isinstance(result, xr.Dataset) or "cpr" not in result:
        raise InputError("Expected the result of circuits.curve.")
    figure, [ax] = grid(1, (4.8, 3.3))
    shares, lines = result["share"].to_numpy(), []
    names = {"faithfulness": "circuit", "complement": "complement", "random": "random circuits"}
    for name, colour, dashes in zip(names, PALETTE, ("-", "--", ":"), strict=False):
        lines += ax.plot(shares, result[name], dashes, color=colour, marker="o", markersize=3)
        low, high = result["interval"].sel(of=name).to_numpy()
        ax.fill_between(shares, low, high, color=colour, alpha=0.15, lw=0)
    ax.axhline(1, color=LIGHT_GREY, linewidth=0.8, zorder=0.5)
    if shares.min() > 0:
        ax.set_xscale("log")
    ax.xaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:g}%"))
    ax.set(xlabel=f"share of the {result.attrs['parts']} in the circuit", ylabel="faithfulness")
    finish(ax, f"CPR {float(result['cpr']):.2f}, CMD {float(result['cmd']):.2f}")
    legend(figure, lines, list(names.values()), "right upper")
    return figure


def _level(node: dict[str, Any]) -> str:
    layer = node.get("layer")
    return node["sublayer"] if layer is None else f"{layer} {node['sublayer']}"


def _levels(graph: nx.MultiDiGraph) -> list[str]:
    """Nodes are numbered in running order."""
    numbered = sorted(node for node in graph if isinstance(node, int))
    inner = dict.fromkeys(_level(graph.nodes[node]) for node in numbered)
    used = {_level(node) for node in graph.nodes.values()}
    return [level for level in (EMBEDDING, *inner, OUTPUT) if level in used]


def _places(graph: nx.MultiDiGraph, levels: list[str]) -> tuple[Places, Lanes]:
    """Where each node is, and where each lane starts and stops."""
    members: dict[Lane, dict[int, list[Hashable]]] = {}
    for name in sorted(graph, key=lambda name: name if isinstance(name, int) else -1):
        node = graph.nodes[name]
        lane = members.setdefault((node["role"], node["token"], node["token_label"]), {})
        lane.setdefault(levels.index(_level(node)), []).append(name)
    places: Places = {}
    lanes: Lanes = {}
    start, previous = 0.0, None
    for at in sorted(members, key=lambda at: (ROLES.index(at[0]), at[2] == "<label>", at[1] or 0)):
        role, rows = at[0], members[at]
        if (widest := max(map(len, rows.values()))) > MOST_LANE:
            raise InputError(
                f"A figure shows up to {MOST_LANE} nodes of one site side by side, not {widest}. "
                "Draw part of the circuit, with resized or with_nodes."
            )
        start += ROLE_GAP if lanes and role != previous else 0
        width, inside = max(widest + 1, LEAST_WIDTH), [n for row in rows.values() for n in row]
        across = nx.multipartite_layout(graph.subgraph(inside), rows, align="horizontal")
        scale = (width - 2) / 2 / (max(abs(x) for x, _ in across.values()) or 1)
        for level, row in rows.items():
            places |= {name: (start + width / 2 + scale * across[name][0], level) for name in row}
        lanes[at], start, previous = (start, start + width), start + width, role
    return places, lanes


def _draw_lanes(ax: Axes, lanes: Lanes) -> None:
    for start, stop in lanes.values():
        ax.axvspan(start + 0.08, stop - 0.08, color="#f1f3f5", lw=0, zorder=0)
    names = (shortened("all tokens" if name is None else name) for *_, name in lanes)
    middles = np.mean(list(lanes.values()), axis=1)
    ax.set_xticks(middles, [fill(name, 22) for name in names], fontsize=8, parse_math=False)
    for role in dict.fromkeys(role for role, *_ in lanes):
        middle = np.ravel([span for (its, *_), span in lanes.items() if its == role])[
            [0, -1]
        ].mean()
        style: dict[str, Any] = {"ha": "center", "va": "bottom", "fontsize": 10, "weight": "bold"}
        ax.text(middle, 1.005, f"{role or 'all'} rows", transform=ax.get_xaxis_transform(), **style)


def _draw_edges(
    figure: Figure, ax: Axes, graph: nx.MultiDiGraph, places: Places, result: Circuit
) -> None:
    if not graph.number_of_edges():
        return
    strength = dict(zip(result.edges.index, np.linspace(1, 0, len(result.edges)), strict=True))
    for sender, receiver, number, kind in graph.edges(keys=True, data="input"):
        _, colour, bend = INPUTS[kind]
        length = np.hypot(*np.subtract(places[sender], places[receiver]))
        line = FancyArrowPatch(
            places[sender],
            places[receiver],
            arrowstyle="-",
            connectionstyle=f"arc3,rad={bend * min(1, 5 / length)}",
            color=colour,
            linewidth=0.5 + 1.3 * strength[number] ** 2,
            alpha=0.3 + 0.5 * strength[number],
        )
        ax.add_artist(line).set_in_layout(False)
    used = [style for kind, style in INPUTS.items() if kind in set(result.edges["input"])]
    handles = [Line2D([], [], color=colour) for _, colour, _ in used]
    legend(figure, handles, [name for name, *_ in used], "upper center")


def _draw_nodes(ax: Axes, graph: nx.MultiDiGraph, places: Places, ranked: list[int]) -> None:
    shades = dict(zip(ranked, np.linspace(0.1, 0.5, len(ranked)), strict=True))
    for name, node in graph.nodes.items():
        unit = next((str(node[d]) for d in UNITS if node.get(d) is not None), "")
        marker, size = ("o", 14 + 2 * len(unit)) if unit else ("s", 12)
        if name not in shades:
            marker, size = "D", 8
        colour = str(shades.get(name, 0))
        ax.plot(*places[name], marker, color=colour, markersize=size, markeredgecolor="white")
        ax.text(*places[name], unit, color="white", ha="center", va="center_baseline", fontsize=8)
