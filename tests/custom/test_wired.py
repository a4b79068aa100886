"""The hand-wired model does what it says, and the analyses find what was put in."""

from itertools import product

import numpy as np
import pytest
import torch
import wired
from helpers import CLEARLY, assert_same, gap, noise_like

from hooked_tabular import effects
from hooked_tabular.studies import self_repair

BOTH = pytest.mark.parametrize("backup", [True, False])


def true_vote(inputs):
    x, y, n = inputs.x[0].double().numpy(), inputs.y_context[0].numpy(), inputs.n_context
    knots = np.arange(-4, 4.5, 0.5)
    squares = np.interp(x[:n], knots, knots**2).sum(axis=1)
    weights = np.exp(wired.SHARPNESS * (2 * x[n:] @ x[:n].T - squares))
    return weights @ (2 * y - 1) / weights.sum(axis=1)


def vote_of(logits):
    return (logits[0, :, 1] - logits[0, :, 0]) / (2 * wired.GAIN)


@BOTH
def test_the_output_has_its_closed_form(backup):
    model, table = wired.wired(backup), wired.wired_table()
    vote = true_vote(model.encode(table))
    gain = wired.BACKUP_GAIN if backup else 0
    added = gain * np.tanh(np.arctanh(vote) - wired.FEEDBACK * vote)
    assert_same(vote_of(model(table)), vote + added, 1e-5)
    assert np.median(abs(added)) < 0.1 * np.median(abs(vote))
    assert (model.predict(table) == table.y_test).mean() >= 0.85

    without_voter = [("blocks.1.sample_attn.hook_out", lambda x, hook: x.zero_())]
    assert_same(vote_of(model.run_with_hooks(table, without_voter)), gain * vote, 1e-5)


@BOTH
def test_exactly_the_listed_nodes_reach_the_output(backup):
    model = wired.wired(backup)
    inputs, live = model.encode(wired.wired_table()), set()
    clean = model(inputs)
    parts = [*product(("feature_attn", "sample_attn"), (0, 1)), ("mlp", None)]
    for layer, part, token, role in product(range(3), parts, (0, 1), ("context", "test")):
        unit = wired.Unit(layer, *part)

        def disturb(x, hook, head=unit.head, token=token, role=role):
            own = x[:, hook.layout.row_roles[role], token, ... if head is None else head]
            own += noise_like(own)

        name = f"blocks.{layer}.{unit.sublayer}.hook_{'post' if unit.head is None else 'z'}"
        if (change := gap(model.run_with_hooks(inputs, [(name, disturb)]), clean)) > 1e-5:
            assert change > CLEARLY
            live.add((unit, token, role))
    assert live == wired.nodes(backup)


@BOTH
def test_exactly_the_listed_edges_join_the_circuits_units(backup):
    """Without norms, an edge carries something if its receiver reads what its sender writes."""
    model = wired.wired(backup)
    units = sorted({unit for unit, _, _ in wired.nodes(backup)})
    writes = {wired.EMBED: torch.cat([model.embed.features.weight, model.embed.label.weight], 1).T}
    reads = {(wired.OUTPUT, "in"): model.unembed.decoder.weight.T}
    for unit in units:
        sublayer = model.blocks[unit.layer].sublayers[unit.sublayer]
        if unit.head is None:
            writes[unit], reads[unit, "in"] = sublayer.W_out, sublayer.W_in
        else:
            writes[unit] = sublayer.W_O[unit.head]
            reads |= {(unit, x): getattr(sublayer, f"W_{x.upper()}")[unit.head] for x in "qkv"}
    order = [wired.EMBED, *units, wired.OUTPUT]
    found = {
        (sender, receiver, into)
        for (sender, write), ((receiver, into), read) in product(writes.items(), reads.items())
        if order.index(sender) < order.index(receiver) and (write @ read).any()
    }
    assert found == wired.edges(backup)


@BOTH
def test_the_compensation_is_the_backups(backup):
    model, table = wired.wired(backup), wired.wired_table()
    result = effects.causal_effects(model, table, unit="head", reduce=None, progress=False)
    voter = result.sel(wired.VOTER._asdict())
    vote = true_vote(model.encode(table))
    to_margin = 2 * wired.GAIN * (2 * np.array(table.y_test) - 1)
    taken_over = vote - np.tanh(np.arctanh(vote) - wired.FEEDBACK * vote)
    assert_same(voter["de"], to_margin * vote)
    assert_same(voter["ce"], to_margin * taken_over * (wired.BACKUP_GAIN if backup else 0))


def test_the_study_says_yes_with_the_backup_and_no_without(tmp_path, no_drawing):
    models = {"wired": wired.wired(), "twin": wired.wired(backup=False)}
    settings = self_repair.Settings(n_resamples=300)
    studies = self_repair.compare(models, wired.wired_tables(), tmp_path, settings, False).studies
    assert studies["wired"].verdict.headline == "Evidence of self-repair."
    assert studies["twin"].verdict.headline == "No evidence of self-repair."
    repaired = studies["wired"].effects.query("region == 'repaired'")
    assert set(repaired["layer"]) == {wired.VOTER.layer}
    assert len(repaired) >= 8
    assert "repaired" not in set(studies["twin"].effects["region"])
