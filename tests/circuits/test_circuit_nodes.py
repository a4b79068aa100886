"""Nodes and faithfulness, against plain hooks that share no code with them."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import CLEARLY, assert_same, disk_full_at, gap, make_table, table_for
from scipy.stats import ttest_1samp

from hooked_tabular import Table, circuits, corruptions, metrics, patching, sae
from hooked_tabular.circuits import Circuit, evaluation, search
from hooked_tabular.errors import HookError, InputError
from hooked_tabular.model import footprint

TABLES = [make_table(n_context=12 + i, n_test=4, seed=i) for i in range(3)]
CORRUPT = [make_table(n_context=12 + i, n_test=4, seed=10 + i) for i in range(3)]


def quick(model, tables=TABLES[0], corrupt=CORRUPT[0], **options):
    return circuits.find(model, tables, corrupt, **{"method": "attribution", "size": 0.5} | options)


def by_hand(model, table, corrupt, nodes, hooks):
    """The output with only these lines of a frame of nodes kept."""
    inputs = model.encode(table)
    _, donor = model.run_with_cache(model.encode(corrupt, like=inputs), hooks)

    def hook(x, hook):
        out = donor[hook.name].clone()
        for node in nodes[nodes["hook"] == hook.name].itertuples():
            rows = slice(None) if pd.isna(node.role) else hook.layout.row_roles[node.role]
            rest = (slice(None) if pd.isna(i) else i for i in (node.token, node.head))
            at = (slice(None), rows, *rest)
            out[at] = x[at]
        return out

    return model.run_with_hooks(inputs, [(hooks, hook)])


def every_hook(circuit):
    return list(circuit.all_nodes["hook"].unique())


def test_a_circuit_s_hooks_are_plain_hooks_in_every_family(model):
    circuit = quick(model)
    expected = by_hand(model, TABLES[1], CORRUPT[1], circuit.nodes, every_hook(circuit))
    hooks = circuit.hooks(model, TABLES[1], CORRUPT[1])
    assert_same(model.run_with_hooks(TABLES[1], hooks), expected)
    assert gap(expected, model(TABLES[1])) > 1e-5
    assert set(circuit.all_nodes["role"]) == set(model.layouts(TABLES[0])["blocks"].row_roles)


@pytest.mark.parametrize(
    ("family", "by"),
    [("tabpfn-v2", ("head", "token", "role")), ("tabpfn-v2.5", "role"), ("mitra", ("head",))],
)
def test_faithfulness_is_what_plain_hooks_give(tiny, family, by):
    model = tiny(family)
    circuit = quick(model, by=by)
    every, hooks = circuit.all_nodes, every_hook(circuit)
    choices = every, every[:0], circuit.nodes, every.drop(circuit.nodes.index)
    scores, kls, deviations = [], [], []
    for table, corrupt in zip(TABLES, CORRUPT, strict=True):
        outputs = [by_hand(model, table, corrupt, nodes, hooks) for nodes in choices]
        target = torch.tensor(table.y_test.to_numpy(int))[None]
        rows = [metrics.true_logit(output, target) for output in outputs]
        scores.append([float(row.mean()) for row in rows])
        whole, part = (torch.distributions.Categorical(logits=outputs[i]) for i in (0, 2))
        kls.append(torch.distributions.kl_divergence(whole, part).mean())
        deviations.append((rows[2] - rows[0]).abs().mean())
    full, empty, kept, rest = np.mean(scores, axis=0)

    result = circuits.faithfulness(circuit, model, TABLES, CORRUPT, metrics.true_logit, n_random=1)
    assert_same(result["faithfulness"], (kept - empty) / (full - empty))
    assert_same(result["complement"], (rest - empty) / (full - empty))
    assert_same(result["score"].T, np.array(scores)[:, [0, 2, 1]])
    assert_same(result["kl"], np.mean(kls), 1e-6)
    assert_same(result["deviation"], np.mean(deviations))
    assert min(abs(kept - empty), abs(kept - full)) > CLEARLY


def test_the_interval_s_ends_are_where_student_s_test_just_rejects():
    rng = np.random.default_rng(0)
    gaps = rng.normal(3, 1, (6, 1))
    gains = gaps * [0.8, -0.1] + rng.normal(0, 0.3, (6, 2))
    for end in evaluation._fieller(gains, gaps, 0.9):
        assert_same(ttest_1samp(gains - end * gaps, 0).pvalue, [0.1, 0.1], 1e-9)
    assert np.isinf(evaluation._fieller(gains, gaps - gaps.mean() + 0.1, 0.9)).all()
    assert np.isnan(evaluation._fieller(gains[:1], gaps[:1], 0.9)).all()


def test_the_curve_runs_from_none_to_all_and_has_its_areas(tiny):
    model = tiny()
    circuit = quick(model)
    arguments = model, TABLES[:2], CORRUPT[:2]
    curve = circuits.curve(circuit, *arguments, sizes=[1.0, 0, 0.25], n_random=3)
    for name, ends in {"faithfulness": [0, 1], "random": [0, 1], "complement": [1, 0]}.items():
        assert_same(curve[name][[0, 2]], ends)
    one = circuits.faithfulness(circuit.resized(0.25), *arguments, n_random=3)
    for name in ("faithfulness", "random", "best_random", "interval"):
        assert_same(curve[name].sel(share=0.25), one[name])
    middle = float(one["faithfulness"])
    assert one["best_random"] > one["random"]
    assert_same(curve["cpr"], middle / 8 + 0.375 * (middle + 1))
    assert_same(curve["cmd"], 0.125 + abs(1 - middle) / 2)


@pytest.mark.parametrize("method", ["exact", "attribution"])
def test_scores_are_those_of_patching(tiny, method):
    model, site = tiny(), "sample_attn.hook_z"
    nodes = quick(model, TABLES[:2], CORRUPT[:2], method=method, sites=site).all_nodes
    patch = patching.activation_patch if method == "exact" else patching.attribution_patch
    by = "layer", "head", "token", "role"
    expected = -patch(model, TABLES[:2], CORRUPT[:2], site, by, direction="corrupt").mean("table")
    assert_same(nodes.sort_index()["score"], expected.to_numpy().ravel(), 1e-5)
    assert nodes["score"].abs().is_monotonic_decreasing
    assert nodes["score"].abs().max() > CLEARLY


def test_integrated_scores_sum_to_the_gap(tiny):
    model = tiny()
    circuit = quick(model, method="integrated", steps=16, metric=metrics.true_logit)
    empty = by_hand(model, TABLES[0], CORRUPT[0], circuit.nodes[:0], every_hook(circuit))
    score = metrics.scorer(model, model.encode(TABLES[0]), metrics.true_logit)
    total = float((score(model(TABLES[0])) - score(empty)).mean())
    assert circuit.all_nodes["score"].sum() == pytest.approx(total, rel=0.03)
    assert abs(total) > CLEARLY


def test_the_number_of_runs_does_not_grow_with_the_nodes(tiny):
    model, runs, counts, sizes = tiny(), [], [], []
    for options in ({"by": ()}, {"sites": "mlp.hook_post"}):
        with model.hooks([("unembed.hook_out", lambda x, hook: runs.append(len(x)))]):
            sizes.append(len(quick(model, method="mask", steps=3, **options).all_nodes))
        counts.append(sum(runs))
        runs.clear()
    assert counts[0] == counts[1] == 5  # the clean run, the corrupt one, and three steps
    assert sizes[1] > 20 * sizes[0]


def test_a_graph_that_would_not_fit_is_built_one_block_at_a_time(tiny, monkeypatch):
    model, passes = tiny(), []
    expected = quick(model).all_nodes.sort_index()["score"]

    def run_bytes(model, layouts, run, grad=False):
        return 2**60 if grad and not run.recomputes else 0

    monkeypatch.setattr(footprint, "run_bytes", run_bytes)
    with model.blocks[0].register_forward_pre_hook(lambda *_: passes.append(1)):
        assert_same(quick(model).all_nodes.sort_index()["score"], expected, 1e-6)
    assert len(passes) == 3  # the corrupt run, the clean one, and again on the way back


def test_a_mask_is_seeded_and_needs_neither_spare_memory_nor_autograd_left_on(tiny, monkeypatch):
    model, options = tiny(), {"method": "mask", "steps": 2}
    first = quick(model, TABLES, CORRUPT, **options).all_nodes
    assert not first.equals(quick(model, TABLES, CORRUPT, seed=1, **options).all_nodes)
    monkeypatch.setattr(search, "memory", type("Full", (), {"fits": lambda *_: False}))
    with torch.no_grad():
        assert first.equals(quick(model, TABLES, CORRUPT, **options).all_nodes)
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize(("family", "has_kl"), [("tabpfn-v2", True), ("tabicl-v2", False)])
def test_a_regressor_has_a_kl_only_if_it_gives_a_distribution(tiny, family, has_kl):
    model = tiny(family, "regression")
    tables = table_for("regression"), table_for("regression", seed=1)
    circuit = quick(model, *tables, method="mask", steps=2)
    own = metrics.scorer(model, model.encode(tables[0]), lambda y, _: y)(model(tables[0]))
    result = circuits.faithfulness(circuit, model, *tables, lambda y, _: -1e3 * abs(y - own))
    assert np.isfinite(result["faithfulness"])
    assert np.isfinite(result["kl"]) == has_kl


def test_nodes_can_be_in_an_earlier_stage(tiny):
    model = tiny("tabicl-v2")
    circuit = quick(model, sites=["row_blocks.feature_attn.hook_z", "mlp.hook_out"])
    assert set(circuit.all_nodes["sublayer"]) == {"row_blocks.feature_attn", "mlp"}
    assert circuit.nodes["token_label"].str.contains("c0").any()
    expected = by_hand(model, TABLES[0], CORRUPT[0], circuit.nodes, every_hook(circuit))
    assert_same(
        model.run_with_hooks(TABLES[0], circuit.hooks(model, TABLES[0], CORRUPT[0])), expected
    )


def test_latents_are_nodes_only_where_their_dictionary_is(tiny):
    def dictionary(seed):
        W_enc = torch.randn(model.cfg.d_model, 6, generator=torch.Generator().manual_seed(seed))
        home = sae.Home("blocks.1.hook_resid_post", "test", "label")
        return sae.Dictionary(W_enc, torch.ones(6), W_enc.T / 5, 0 * W_enc[:, 0], home=home)

    model, name = tiny(), "blocks.1.hook_resid_post.hook_latents"
    with model.saes(dictionary(0)):
        circuit = quick(model, sites=name, method="mask", steps=4)
        actual = model.run_with_hooks(TABLES[0], circuit.hooks(model, TABLES[0], CORRUPT[0]))
        as_heads = circuit.nodes.assign(head=circuit.nodes["latent"])
        assert_same(actual, by_hand(model, TABLES[0], CORRUPT[0], as_heads, name))
    assert gap(actual, model(TABLES[0])) > CLEARLY
    every = circuit.all_nodes.sort_index()[["latent", "token_label", "role"]]
    assert every.to_numpy().tolist() == [[i, "<label>", "test"] for i in range(6)]
    with model.saes(dictionary(1)), pytest.raises(InputError, match="another dictionary"):
        circuit.hooks(model, TABLES[0], CORRUPT[0])


def test_workers_give_the_same_results(tiny):
    from distributed import Client

    def everything(**where):
        arguments = model, TABLES[:2], CORRUPT[:2]
        nodes = circuits.find(*arguments, size=0.3, steps=1, **where)
        edges = circuits.find_edges(nodes, *arguments, method="attribution", **where)
        return edges.all_edges, circuits.faithfulness(edges, *arguments, n_random=1, **where)

    model = tiny()
    with Client(n_workers=1, processes=False, dashboard_address=None) as client:
        here, there = everything(), everything(client=client)
    assert here[0].equals(there[0])
    assert here[1].equals(there[1])


def test_a_metric_without_a_gradient_is_sent_to_exact_patching(tiny):
    def rounded(logits, target):
        return (1000 * metrics.logit_margin(logits, target)).long().float()

    model = tiny()
    for metric in (rounded, lambda *both: metrics.logit_margin(*both).sign()):
        with pytest.raises(InputError, match='method="exact"'):
            quick(model, metric=metric, method="mask", steps=1)
    assert quick(model, metric=rounded, method="exact", by=()).nodes["score"].any()


def test_tables_must_put_their_columns_in_the_same_tokens(tiny):
    def rearranged(change):
        one = TABLES[0]
        return Table(change(one.X_context), one.y_context, change(one.X_test), one.y_test)

    model, shuffle = tiny(), corruptions.shuffle_labels
    circuit, wide = quick(model), make_table(n_columns=7)
    with pytest.raises(InputError, match="Table 0: Its 5 tokens.*pass it in drop="):
        circuits.faithfulness(circuit, model, wide, shuffle)
    with pytest.raises(InputError, match="'c0', 'c2' are in other tokens"):
        circuits.faithfulness(circuit, model, rearranged(lambda x: x.iloc[:, ::-1]), shuffle)
    renamed = rearranged(lambda x: x.rename(columns={"c0": "other"}))
    labels = quick(model, [TABLES[0], renamed], shuffle).all_nodes["token_label"]
    assert set(labels) == {"<token 0>", "c2", "<label>"}
    assert quick(model, [TABLES[0], wide], shuffle, by=("head", "role")).nodes["token"].isna().all()
    with pytest.raises(HookError, match="was given"):
        model.run_with_hooks(TABLES[1], circuit.hooks(model, TABLES[0], CORRUPT[0]))


def test_a_circuit_belongs_to_its_weights(tiny):
    model, other = tiny(), tiny()
    circuit = quick(model)
    other.blocks[0].mlp.W_in.data += 0.1
    with pytest.raises(InputError, match="other weights"):
        circuit.hooks(other, TABLES[0], CORRUPT[0])
    assert circuit.for_model(other).hooks(other, TABLES[0], CORRUPT[0])


def test_nodes_can_be_chosen_by_hand(tiny):
    circuit = quick(tiny(), size=7)
    assert len(circuit.nodes) == 7
    assert circuit.resized(3).nodes.equals(circuit.nodes.head(3))
    chosen = circuit.all_nodes.query("sublayer == 'mlp' and layer == 1")
    assert circuit.with_nodes(chosen).nodes.equals(chosen)
    assert circuit.with_nodes([]).nodes.empty
    for bad in ([10**6], circuit.nodes["layer"] == 0, chosen.reset_index()):
        with pytest.raises(InputError, match="no node|index of numbers"):
            circuit.with_nodes(bad)


def test_a_saved_circuit_comes_back_whole_or_is_refused(tiny, tmp_path):
    model, path = tiny(), tmp_path / "circuit.json"
    nodes_only = quick(model, size=9)
    with_edges = circuits.find_edges(nodes_only, model, TABLES[0], CORRUPT[0], steps=2)
    for circuit in (nodes_only, with_edges):
        circuit.save(path)
        loaded = Circuit.load(path)
        assert repr(loaded) == repr(circuit)
        pd.testing.assert_frame_equal(loaded.all_nodes, circuit.all_nodes)
        hooks = (one.hooks(model, TABLES[1], CORRUPT[1]) for one in (loaded, circuit))
        assert torch.equal(*(model.run_with_hooks(TABLES[1], one) for one in hooks))
    with disk_full_at(100), pytest.raises(InputError, match="Cannot write"):
        nodes_only.save(path)
    pd.testing.assert_frame_equal(Circuit.load(path).all_edges, with_edges.all_edges)
    text = path.read_text()
    path.write_text(json.dumps(json.loads(text), indent=2, sort_keys=True), "utf-8-sig")
    pd.testing.assert_frame_equal(Circuit.load(path).all_nodes, with_edges.all_nodes)
    damages = {
        "cut short": text[:-50],
        "checksum": text.replace('"size": 9', '"size": 8'),
        "Upgrade": text.replace('"format_version": 1', '"format_version": 2'),
    }
    for message, damaged in damages.items():
        path.write_text(damaged)
        with pytest.raises(InputError, match=message):
            Circuit.load(path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 1.5}, "size must be"),
        ({"size": 10**6}, "size must be"),
        ({"size": True}, "size must be"),
        ({"method": "acdc"}, "method must be"),
        ({"steps": 3}, "takes no steps"),
        ({"method": "mask", "steps": 0}, "steps must be"),
        ({"by": "row"}, "Each of by"),
        ({"reduce": None}, "reduce cannot be None"),
        ({"corrupt": TABLES[0]}, "No part changes"),
        ({"corrupt": TABLES[0], "method": "mask", "steps": 1}, "No part changes"),
        ({"metric": lambda x, y: x[..., 0] * torch.nan}, "NaN"),
    ],
)
def test_bad_requests_name_their_cause(tiny, options, message):
    with pytest.raises(InputError, match=message):
        quick(tiny(), **options)


def test_faithfulness_refuses_what_would_mean_nothing(tiny):
    model = tiny()
    circuit = quick(model)
    with pytest.raises(InputError, match="too close"):
        circuits.faithfulness(circuit, model, TABLES, TABLES, n_random=1)
    with pytest.raises(InputError, match="must be a Circuit"):
        circuits.faithfulness(model, circuit, TABLES, CORRUPT)
    with pytest.raises(InputError, match="level must be"):
        circuits.faithfulness(circuit, model, TABLES, CORRUPT, level=95)
