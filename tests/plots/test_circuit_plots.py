import numpy as np
import pytest
from helpers import assert_same, make_table
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.patches import FancyArrowPatch

from hooked_tabular import Table, circuits, corruptions, plots
from hooked_tabular.errors import InputError

BAD_MATHS = r"$\frac{$"
QUICK = {"method": "attribution"}


def pair(seed=0):
    table = make_table(seed=seed)
    x = [x.rename(columns={"c0": BAD_MATHS}) for x in (table.X_context, table.X_test)]
    clean = Table(x[0], table.y_context, x[1], table.y_test)
    return clean, corruptions.shuffle_labels(corruptions.shuffle_column(clean, BAD_MATHS))


def drawn(figure):
    FigureCanvasAgg(figure).draw()
    return figure.axes[0]


def test_each_node_is_at_its_layer_role_and_column_and_edges_run_upward(tiny):
    model = tiny("tabpfn-v2.5")
    nodes = circuits.find(model, *pair(), size=25, **QUICK)
    circuit = circuits.find_edges(nodes, model, *pair(), size=0.5, **QUICK)
    ax = drawn(plots.circuit(circuit))
    levels = [text.get_text() for text in ax.get_yticklabels()]
    lanes = [text.get_text() for text in ax.get_xticklabels()]
    places = [tuple(line.get_xydata()[0]) for line in ax.lines]
    assert len(set(places)) == len(places)
    across = {}
    for node, (x, y) in zip(circuit.nodes.itertuples(), places, strict=False):
        assert levels[int(y)] == f"{node.layer} {node.sublayer}"
        assert lanes[abs(ax.get_xticks() - x).argmin()].replace("\n", " ") == node.token_label
        across.setdefault(node.role, []).append(x)
    assert max(across["context"]) < min(across["test"])
    assert any(BAD_MATHS in lane for lane in lanes)
    lines = [a._posA_posB for a in ax.get_children() if isinstance(a, FancyArrowPatch)]
    assert len(lines) >= len(circuit.edges)
    assert all(start[1] < end[1] for start, end in lines)


@pytest.mark.parametrize(
    ("family", "options"),
    [("tabpfn-v3", {"by": "head"}), ("mitra", {"by": ()}), ("tabicl-v2", {"by": "role"})],
)
def test_coarse_circuits_are_drawn_with_every_edge(tiny, family, options):
    model = tiny(family)
    nodes = circuits.find(model, *pair(), size=1.0, **QUICK, **options)
    circuit = circuits.find_edges(nodes, model, *pair(), size=1.0, **QUICK)
    ax = drawn(plots.circuit(circuit))
    assert sum(isinstance(a, FancyArrowPatch) for a in ax.get_children()) == len(circuit.edges)


def test_the_curve_is_drawn_with_its_controls_and_other_results_are_refused(tiny):
    model, both = tiny(), list(zip(pair(0), pair(1), strict=True))
    circuit = circuits.find(model, *both, **QUICK)
    curve = circuits.curve(circuit, model, *both, sizes=[0.1, 0.5], n_random=1)
    lines = drawn(plots.faithfulness(curve)).lines
    for line, name in zip(lines, ("faithfulness", "complement", "random"), strict=False):
        assert_same(line.get_xydata(), np.c_[[0.1, 0.5], curve[name]])
    with pytest.raises(InputError, match="circuits.curve"):
        plots.faithfulness(curve["faithfulness"])
    with pytest.raises(InputError, match="must be a Circuit"):
        plots.circuit(curve)
    with pytest.raises(InputError, match="has 0"):
        plots.circuit(circuit.resized(0))
