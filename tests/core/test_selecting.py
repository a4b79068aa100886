"""One grammar of names and one selector, for caches, ready-made hooks and analyses."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from helpers import assert_same, disturb, has_cell_tokens, make_table

from hooked_tabular import (
    Ids,
    Positions,
    Table,
    activations,
    attention,
    corruptions,
    interventions,
    lens,
    patching,
)
from hooked_tabular.errors import HookError, InputError

Z = [f"blocks.{i}.sample_attn.hook_z" for i in range(3)]


@pytest.mark.parametrize(
    ("spelling", "meant"),
    [
        (Z[1], Z[1:2]),
        (("z", -2, "sample_attn"), Z[1:2]),
        ("sample_attn.hook_z", Z),
        ("blocks.sample_attn.hook_z", Z),
        ([("z", 0, "sample_attn"), Z[2]], Z[::2]),
        (lambda name: name in Z, Z),
    ],
)
def test_every_spelling_means_the_same_everywhere(tiny, table, spelling, meant):
    model, corrupt = tiny("tabicl-v2"), corruptions.shuffle_labels(table)
    assert list(model.run_with_cache(table, spelling)[1]) == meant
    assert list(activations.collect(model, table, spelling).values) == meant
    outputs = [model.run_with_hooks(table, [(name, disturb)]) for name in (spelling, meant)]
    assert torch.equal(*outputs)
    for sweep in (patching.activation_patch, patching.attribution_patch, patching.path_patch):
        found = sweep(model, table, corrupt, spelling).to_numpy()
        expected = [sweep(model, table, corrupt, name).item() for name in meant]
        assert_same(found[~np.isnan(found)], expected, 1e-5)


def test_a_site_is_not_one_entry(tiny, table):
    with pytest.raises(HookError, match="ambiguous"):
        tiny().run_with_cache(table)[1]["sample_attn.hook_z"]


def with_ids(table, ids):
    x = pd.concat([table.X_context, table.X_test]).set_axis(ids)
    return Table(x[:20], table.y_context.to_numpy(), x[20:], table.y_test.to_numpy())


def users_of_rows(model, table):
    corrupt, name = corruptions.shuffle_labels(table), "blocks.0.hook_write"
    return [
        lambda rows: model.run_with_cache(table, name, rows=rows)[1][name],
        lambda rows: model.run_with_hooks(table, [(name, interventions.ablate(rows=rows))]),
        lambda rows: patching.activation_patch(model, table, corrupt, name, "row", rows=rows),
        lambda rows: patching.path_patch(
            model, table, corrupt, name, "blocks.1.mlp.hook_in", receiver_rows=rows
        ),
        lambda rows: activations.collect(model, table, name, rows)[name],
        lambda rows: attention.label_vote(model, table, rows=rows),
        lambda rows: lens.logit_lens(model, table, rows),
    ]


@pytest.mark.parametrize("family", ["tabpfn-v2", "tabpfn-v2.5"])
def test_an_integer_that_could_be_an_id_or_a_position_is_refused(tiny, table, family):
    model, table = tiny(family), with_ids(table, np.arange(25)[::-1] + 1)
    place = model.layouts(table)["blocks"].n_thinking + 20
    for use in users_of_rows(model, table):
        for bare in (5, [-1, 5], np.array([5]), torch.tensor([5])):
            with pytest.raises(InputError, match=r"5 is ambiguous.*Ids\(…\).*Positions\(…\)"):
                use(bare)
        assert_same(use(Ids(5)), use(Positions([place])), 0)
        assert_same(use(Ids([5])), use([-5]), 0)


@pytest.mark.parametrize(
    "ids",
    [np.arange(25) * 7, [f"r{i}" for i in range(25)], pd.date_range("2020", periods=25)],
    ids=["numbers", "text", "dates"],
)
@pytest.mark.parametrize("family", ["tabpfn-v2", "tabpfn-v2.5"])
def test_a_results_rows_can_be_saved_and_asked_for_again(tiny, table, family, ids, tmp_path):
    model, table = tiny(family), with_ids(table, ids)
    arguments = model, table, corruptions.shuffle_labels(table), "blocks.0.hook_write", "row"
    result = patching.attribution_patch(*arguments)
    result.to_netcdf(tmp_path / "rows.nc")
    assert xr.load_dataarray(tmp_path / "rows.nc").equals(result)
    top = result.idxmax("row")
    assert_same(patching.attribution_patch(*arguments, rows=Ids(top)), [result.max()], 1e-6)
    with pytest.raises(InputError, match="must name one row, and names 0"):
        patching.attribution_patch(*arguments, rows=Ids(["nobody"]))


@pytest.mark.parametrize(
    ("rows", "tokens"),
    [
        ("test", "label"),
        ("context", "features"),
        (Positions([-1, 7, -3, 1]), [-1, 0]),
        (slice(-1, None), None),
    ],
)
def test_a_selected_cache_holds_what_its_layout_says(model, table, rows, tokens):
    if tokens == "features" and not has_cell_tokens(model):
        with pytest.raises(InputError, match="tokens must be one of"):
            model.run_with_cache(table, tokens=tokens)
        return
    _, whole = model.run_with_cache(table)
    stage = "blocks" if tokens != "features" else model.stages[0]
    _, part = model.run_with_cache(table, rows=rows, tokens=tokens)
    full, layout = whole.layout_of(stage), part.layout_of(stage)
    points = {n: p for n, p in model.hook_dict.items() if p.stage == stage and ".1." not in n}
    for name, point in points.items():
        assert part[name].shape == point.shape(layout), name
    stream, kept = (cache["resid_pre", 0, stage] for cache in (whole, part))
    for role, span in layout.row_roles.items():
        labels = layout.row_labels[span].tolist()
        assert set(labels) <= set(full.row_labels[full.row_roles[role]].tolist())
        places = [full.row_labels.tolist().index(label) for label in labels]
        columns = [full.token_labels.index(label) for label in layout.token_labels]
        assert kept[:, span].equal(stream[:, places][:, :, columns])
    assert layout.whole.n_rows == full.n_rows
    if layout.has_label:
        assert layout.token_labels[layout.label_token] == "<label>"
    with pytest.raises(HookError, match="was given"):
        model.run_blocks(kept, layout, [0])


def test_a_selection_reaches_the_embedding_and_the_head(tiny):
    model, table = tiny(), make_table(n_columns=6)
    _, whole = model.run_with_cache(table)
    _, part = model.run_with_cache(table, rows=[-1, 0], tokens=[2, -1])
    assert part["embed.hook_features"].equal(whole["embed.hook_features"][:, [-1, 0], 2:])
    assert part["embed.hook_position"].equal(whole["embed.hook_position"][2:])
    assert_same(part["unembed.hook_out"], whole["unembed.hook_out"][:, -1:], 1e-6)
    assert part.layout.tokens_of("c5") == [0]
    with pytest.raises(InputError, match="select nothing of 'embed.hook_features'"):
        model.run_with_cache(table, "embed.hook_features", tokens="label")
