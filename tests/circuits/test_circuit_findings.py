"""What is found where the answer is known, and the tasks and head scores that help to read it."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
import wired
from helpers import assert_same, bundled, make_table, table_for
from sklearn.linear_model import LogisticRegression

from hooked_tabular import Table, circuits
from hooked_tabular.circuits import tasks
from hooked_tabular.errors import InputError


def wired_pairs(seeds):
    """The corrupt table is another draw, so every input of the circuit differs."""
    return [[wired.wired_table(s + shift, 0.5, 30, 10) for s in seeds] for shift in (0, 100)]


FOUND_ON, HELD_OUT = wired_pairs(range(3)), wired_pairs(range(3, 6))


def unit(layer, sublayer, head):
    return sublayer if pd.isna(layer) else (layer, sublayer, None if pd.isna(head) else head)


@cache
def wired_circuit(backup, method):
    steps = 15 if method == "mask" else None
    size = len(wired.nodes(backup))
    return circuits.find(wired.wired(backup), *FOUND_ON, size, method, steps=steps)


@pytest.mark.parametrize("method", ["mask", "integrated", "attribution", "exact"])
@pytest.mark.parametrize("backup", [True, False])
def test_the_nodes_found_are_the_wired_ones(backup, method):
    nodes = wired_circuit(backup, method).nodes.itertuples()
    found = {(unit(n.layer, n.sublayer, n.head), n.token, n.role) for n in nodes}
    assert found == wired.nodes(backup)


def test_a_smaller_mask_gives_up_the_backup_which_a_clean_run_hardly_uses():
    nodes = circuits.find(wired.wired(), *FOUND_ON, size=4, steps=15).nodes.itertuples()
    assert {(unit(n.layer, n.sublayer, n.head), n.token, n.role) for n in nodes} == wired.nodes(
        False
    )


@pytest.mark.parametrize(("backup", "method"), [(True, "mask"), (False, "exact")])
def test_the_edges_found_are_the_wired_ones_and_are_the_whole_mechanism(backup, method):
    model, steps = wired.wired(backup), 15 if method == "mask" else None
    size = len(wired.edges(backup)) + 1  # the gatherer reads the embedding in both roles
    nodes = wired_circuit(backup, "mask")
    circuit = circuits.find_edges(nodes, model, *FOUND_ON, size, method, steps=steps)
    found = {
        (
            unit(e.sender_layer, e.sender_sublayer, e.sender_head),
            unit(e.receiver_layer, e.receiver_sublayer, e.receiver_head),
            e.input,
        )
        for e in circuit.edges.itertuples()
    }
    assert found == wired.edges(backup)
    for one in (nodes, circuit):
        result = circuits.faithfulness(one, model, *HELD_OUT, n_random=3)
        assert_same(result["faithfulness"], 1)
        assert_same(result["complement"], 0)
        assert result["kl"] < 1e-6 < 0.1 < result["empty_kl"]
        assert abs(result["random"]) < 0.2


def test_a_tenth_of_a_trained_model_keeps_a_task_and_attribution_does_not_find_it():
    model = bundled("mini-classifier")
    found_on, held_out = (tasks.threshold(4, seed, n_context=40, n_test=20) for seed in (0, 1))
    learned, plain = (
        circuits.faithfulness(
            circuits.find(model, *found_on, **options), model, *held_out, n_random=2
        )
        for options in ({"steps": 20}, {"method": "attribution"})
    )
    assert abs(learned["faithfulness"] - 1) < 0.2
    assert max(abs(learned["random"]), abs(learned["complement"])) < 0.1
    assert plain["faithfulness"] < learned["faithfulness"] - 0.2


def test_head_scores_tell_the_wired_voter_from_an_even_head():
    model = wired.wired(backup=False)
    model.blocks[0].sample_attn.W_Q.data[1] = 0
    scores = circuits.head_scores(model, [wired.wired_table(seed) for seed in range(3)]).mean(
        "table"
    )
    voter = scores.sel(layer=wired.VOTER.layer, head=wired.VOTER.head, token=wired.LABEL_TOKEN)
    assert voter["vote"] == 1
    for name, lead in {"same_label": 0.1, "near": 0.04, "vote": 0.3}.items():
        assert voter[name] > voter[f"{name}_chance"] + lead
        even = scores.sel(layer=0, head=1)
        assert_same(even[name], even[f"{name}_chance"], 1e-6)
    assert_same(even["even"], [1, 1])
    assert voter["even"] < 0.9


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_head_scores_are_their_definitions_on_the_cached_pattern(tiny, task):
    model, table = tiny("tabpfn-v2.5", task), table_for(task)  # it has thinking rows
    model.blocks[1].sample_attn.W_Q.data *= 10
    scores = circuits.head_scores(model, table, tokens=0, layers=[1], columns="c1").squeeze()
    output, cache = model.run_with_cache(table)
    inputs, layout = model.encode(table), cache.layout
    pattern = cache["blocks.1.sample_attn.hook_pattern"][0, 0, 0]
    weights = pattern[layout.test_rows, layout.context_rows].double()
    weights /= weights.sum(dim=1, keepdim=True)
    x, y = inputs.x[0, :, 1], inputs.y_context[0]

    def two_nearest(test, context):
        return (test[:, None] - context).abs().argsort().argsort() < 2

    related = {"near": two_nearest(x[20:], x[:20]), "same_label": inputs.y_test[0, :, None] == y}
    if task == "regression":
        related["same_label"] = two_nearest(inputs.y_test[0], y)
        vote = np.corrcoef(weights @ y.double(), model.unembed.readout(output[0]))[0, 1], 0
    else:
        votes = torch.stack([weights[:, y == c].sum(dim=1) for c in range(3)]).argmax(dim=0)
        agree = (votes[:, None] == output[0].argmax(dim=1)).double()
        vote = agree.diag().mean(), agree.mean()
    each_on_each = {name: weights @ rows.double().T for name, rows in related.items()}
    expected = {name: (x.diag().mean(), x.mean()) for name, x in each_on_each.items()}
    drawn = torch.tensor(np.random.default_rng(0).dirichlet(np.ones(20), 10**5))
    even = [(-(w * w.log()).sum(dim=1).mean()).exp() / 20 for w in (weights, drawn)]
    for name, (score, chance) in (expected | {"vote": vote, "even": even}).items():
        assert_same(scores[name][0], score)
        assert_same(scores[f"{name}_chance"][0], chance, 1e-3)


def test_head_scores_of_all_tokens_take_no_more_passes_than_one_s(tiny):
    model, table, calls = tiny(), make_table(n_columns=6), []
    model.blocks[0].register_forward_hook(lambda *_: calls.append(1))
    every = circuits.head_scores(model, table)
    n_passes = len(calls)
    one = circuits.head_scores(model, table, tokens=2)
    assert len(calls) == 2 * n_passes
    assert every["near"].dims == ("layer", "head", "token")
    assert every.sel(token=[2]).identical(one)


def test_head_scores_take_every_family_and_untidy_tables(model):
    table = make_table()
    for frame in (table.X_context, table.X_test):
        frame["c1"] = np.where(frame["c1"] > 0, "high", "low")
        frame.loc[frame.index[::3], "c2"] = np.nan
    unlabelled = Table(table.X_context, table.y_context, table.X_test)
    scores = circuits.head_scores(model, unlabelled, tokens=-1, layers=[0])
    assert scores["same_label"].isnull().all()
    assert ((scores["near"] > 0) & (scores["near"] < 1)).all()
    with pytest.raises(InputError, match="not 'c9'"):
        circuits.head_scores(model, table, columns=["c9"])


@pytest.mark.parametrize("corrupt", ["labels", "cells", "both"])
def test_a_task_s_corrupt_table_differs_only_where_it_says(corrupt):
    for clean, other in zip(*tasks.xor(2, corrupt=corrupt), strict=True):
        for frames in ((clean.X_context, other.X_context), (clean.X_test, other.X_test)):
            differ = (frames[0] != frames[1]).any()
            assert list(differ.index[differ]) == ([] if corrupt == "labels" else ["a", "b"])
        assert clean.y_context.equals(other.y_context) == (corrupt == "cells")
        assert clean.y_context.sum() == other.y_context.sum()
        assert clean.y_test.equals(other.y_test)


def test_tasks_follow_their_rules_and_their_seeds():
    for task, columns in ((tasks.threshold, ["a"]), (tasks.nearest_cluster, ["a", "b"])):
        [table], _ = task(1)
        x = table.X_context[columns]
        assert LogisticRegression(C=1e5).fit(x, table.y_context).score(x, table.y_context) > 0.98
    assert table.y_context.nunique() == 3
    for task, rule in ((tasks.xor, lambda x: x > 0), (tasks.product, lambda x: x)):
        signs = [t.y_context.corr(rule(t.X_context.eval("a * b"))) for t in task().tables]
        assert set(np.round(signs, 6)) == {-1, 1}
    first, again, other = (tasks.xor(2, seed).tables[1].X_test for seed in (0, 0, 1))
    assert first.equals(again)
    assert not np.isin(first, other).any()
    with pytest.raises(InputError, match="n_columns"):
        tasks.xor(n_columns=1)
    with pytest.raises(InputError, match="one label for each row"):
        tasks.from_rule(lambda x, rng: x)
