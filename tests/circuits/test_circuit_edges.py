"""Edges, against whole runs and path patching."""

import pandas as pd
import pytest
import torch
from helpers import assert_same, disturb, gap, labels_every_layer, make_table

from hooked_tabular import circuits, corruptions, metrics, patching
from hooked_tabular.circuits import routing
from hooked_tabular.components.mlp import MLP
from hooked_tabular.components.sublayer import Style
from hooked_tabular.errors import HookError, InputError, TooLargeError

CLEAN, CORRUPT = (make_table(n_context=10, n_test=3, seed=seed) for seed in (0, 1))
QUICK = {"method": "attribution"}


def with_edges(model, size=1.0, corrupt=CORRUPT, **options):
    nodes = circuits.find(model, CLEAN, corrupt, size, **QUICK, **options)
    return circuits.find_edges(nodes, model, CLEAN, corrupt, 1.0, **QUICK)


def output_of(circuit, model, corrupt=CORRUPT):
    return model.run_with_hooks(CLEAN, circuit.hooks(model, CLEAN, corrupt))


def corrupt_output(model):
    return model(model.encode(CORRUPT, like=model.encode(CLEAN)))


def test_all_edges_give_the_model_and_none_the_corrupt_run(model):
    if labels_every_layer(model):
        with pytest.raises(InputError, match="its edges are not known"):
            with_edges(model)
        return
    circuit = with_edges(model)
    assert_same(output_of(circuit, model), model(CLEAN), 1e-5)
    assert_same(output_of(circuit.resized(0), model), corrupt_output(model), 1e-5)
    assert gap(model(CLEAN), corrupt_output(model)) > 1e-3


@pytest.mark.parametrize(
    ("family", "by"),
    [("tabpfn-v2.5", ("head", "token", "role")), ("tabfm", "head"), ("limix-2m", "token")],
)
def test_all_edges_among_some_nodes_are_the_circuit_of_those_nodes(tiny, family, by):
    model = tiny(family)
    circuit = with_edges(model, 0.5, by=by)
    expected = output_of(circuit.with_nodes(circuit.nodes), model)
    assert_same(output_of(circuit, model), expected, 1e-5)
    assert min(gap(expected, model(CLEAN)), gap(expected, corrupt_output(model))) > 1e-4
    assert {key for *_, key in circuit.to_networkx().edges} == set(circuit.edges.index)


def path_patched(model, edge):
    """The change in each test row's score, with the corrupt sender seen by one receiver."""
    clean, where = CLEAN, {}
    if edge.receiver_sublayer == "output":
        receiver = "unembed.hook_in"
    else:
        receiver = f"blocks.{edge.receiver_layer}.{edge.receiver_sublayer}.hook_{edge.input}"
        where = {} if edge.input == "in" else {"receiver_head": edge.receiver_head}
        if edge.receiver_sublayer == "sample_attn" and edge.input != "q":
            if edge.receiver_role == "test":
                receiver += "_test"
            else:  # test rows' keys are made from these, and are the end of another edge
                held = model.run_with_cache(CLEAN, f"{receiver}_test")[1][f"{receiver}_test"]
                clean = corruptions.Hooked(CLEAN, [(f"{receiver}_test", lambda x, hook: held)])
    if edge.sender_sublayer == "embed":
        sender, by = "blocks.0.hook_resid_pre", ()
    elif pd.isna(edge.sender_head):
        sender, by = f"blocks.{edge.sender_layer}.{edge.sender_sublayer}.hook_out", ()
    else:
        sender, by = f"blocks.{edge.sender_layer}.{edge.sender_sublayer}.hook_z", "head"
    options = {"rows": edge.role, "tokens": edge.token, "direction": "corrupt", "reduce": None}
    result = patching.path_patch(model, clean, CORRUPT, sender, receiver, by, **options, **where)
    return result.sel(head=edge.sender_head) if by else result


@pytest.mark.parametrize(
    "family",
    # Post-norm with shared keys, pre-norm, a norm on the output, and a head that attends.
    ["tabpfn-v2", "mitra", "tabfm", "tabpfn-v3"],
)
def test_removing_one_edge_is_path_patching(tiny, family):
    model = tiny(family)
    circuit, score = with_edges(model), metrics.scorer(model, model.encode(CLEAN))
    edges = circuit.edges.query("input != 'labels' and score != 0")
    kinds = ["receiver_sublayer", "input", "receiver_role"]
    largest = [edges.query(f"sender_sublayer {test} 'embed'") for test in ("!=", "==")]
    chosen = pd.concat([largest[0].drop_duplicates(kinds), largest[1].head(2)])
    assert set(chosen["input"]) == {"q", "k", "v", "in"}
    for edge in chosen.itertuples():
        without = circuit.with_edges(circuit.edges.drop(edge.Index))
        change = (score(output_of(without, model)) - score(model(CLEAN)))[0]
        assert change.abs().max() > 3e-5, edge
        assert_same(change, path_patched(model, edge), 1e-5)


def test_exact_scores_and_faithfulness_are_those_of_the_hooks(tiny):
    model = tiny()
    score = metrics.scorer(model, model.encode(CLEAN))
    nodes = circuits.find(model, CLEAN, CORRUPT, 4, **QUICK)
    circuit = circuits.find_edges(nodes, model, CLEAN, CORRUPT, 0.7, "exact")
    every, [first, *_] = circuit.all_edges, circuit.edges.index
    choices = every, every.drop(first), circuit.edges
    whole, without, kept = (score(output_of(circuit.with_edges(e), model)).mean() for e in choices)
    assert_same(every["score"][first], whole - without, 1e-6)
    full, empty = score(model(CLEAN)).mean(), score(corrupt_output(model)).mean()
    result = circuits.faithfulness(circuit, model, CLEAN, CORRUPT, n_random=1)
    assert_same(result["faithfulness"], (kept - empty) / (full - empty))
    assert result.attrs["parts"] == "edges"


def test_noise_in_the_embedding_is_a_corruption_and_hooks_in_blocks_are_refused(tiny):
    model = tiny()
    noisy = corruptions.add_noise(CLEAN)
    none = with_edges(model, 8, noisy).resized(0)
    assert_same(output_of(none, model, noisy), model.run_with_hooks(CLEAN, noisy.fwd_hooks), 1e-5)
    with pytest.raises(InputError, match="cannot heed"):
        output_of(none, model, corruptions.add_noise(CLEAN, "blocks.1.hook_resid_pre"))
    with model.hooks([("mlp.hook_out", disturb)]), pytest.raises(InputError, match="cannot heed"):
        output_of(none, model)


def test_the_hooks_of_edges_serve_a_cache_and_refuse_a_sweep(tiny):
    model = tiny()
    hooks = with_edges(model, 0.3).resized(0.5).hooks(model, CLEAN, CORRUPT)
    output, cache = model.run_with_cache(CLEAN, fwd_hooks=hooks)
    assert_same(output, model.run_with_hooks(CLEAN, hooks), 1e-6)
    assert_same(cache["unembed.hook_out"][..., :3], output, 1e-6)
    with pytest.raises(HookError, match="one whole run"):
        patching.activation_patch(model, CORRUPT, corruptions.Hooked(CLEAN, hooks), "mlp.hook_out")


def test_what_has_no_edges_is_refused(tiny, monkeypatch):
    class Pooling(MLP):
        def branch(self, x, run, keep):
            return super().branch(x.mean(dim=1, keepdim=True).expand_as(x), run, keep)

    model = tiny()
    with pytest.raises(InputError, match="without `sites`"):
        with_edges(model, sites="mlp.hook_out")
    with pytest.raises(InputError, match="find_edges"):
        _ = circuits.find(model, CLEAN, CORRUPT, **QUICK).edges
    circuit = with_edges(model, 4)
    with monkeypatch.context() as patch:
        patch.setattr(routing.EdgeTrial, "_run_bytes", lambda *_, **__: 2**50)
        with pytest.raises(TooLargeError, match="Keep fewer nodes"):
            circuits.faithfulness(circuit, model, CLEAN, CORRUPT)
    with torch.random.fork_rng():
        model.blocks[0].mlp = Pooling(Style(model.cfg.d_model), 4)
    with pytest.raises(InputError, match="blocks.0.mlp is a Pooling"):
        with_edges(model, 4)
