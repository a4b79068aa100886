"""Attention summaries against the whole patterns."""

import numpy as np
import pytest
import torch
from helpers import assert_same, has_cell_tokens, make_table, table_for

from hooked_tabular import Table, attention, interventions
from hooked_tabular.errors import InputError, TooLargeError
from hooked_tabular.system import memory


@pytest.fixture
def named():
    table = make_table()
    ids = [f"id{i}" for i in range(25)]
    labels = np.array(["low", "mid", "top"])[table.y_context.astype(int)]
    return Table(table.X_context.set_axis(ids[:20]), labels, table.X_test.set_axis(ids[20:]))


@pytest.mark.parametrize("edited", [False, True])
def test_summaries_equal_the_patterns(model, named, edited):
    hook = interventions.noise(1.0) if edited else interventions.scale(1.0)
    names = (lambda name: name.endswith("attn_scores")) if edited else "embed.hook_features"
    with model.hooks([(names, hook)]):
        _, cache = model.run_with_cache(named)
        rows, vote = attention.attended_rows(model, named), attention.label_vote(model, named)
        columns = attention.column_attention(model, named) if has_cell_tokens(model) else None
        entropy = attention.entropy(model, named, rows=None)

    pattern = cache["pattern", 1, "sample_attn"][0]
    on_context = pattern[-1, :, -5:, -20:]
    assert_same(rows.sel(layer=1), on_context, 1e-6)
    on_mid = on_context[..., (named.y_context == "mid").to_numpy().copy()]
    assert_same(vote.sel(layer=1, label="mid"), on_mid.sum(-1) / on_context.sum(-1), 1e-6)
    expected = -(pattern * pattern.log()).sum(-1).mean(dim=(0, 2))
    assert_same(entropy.sel(layer=1, sublayer="sample_attn"), expected, 1e-5)
    assert entropy["uniform"].sel(sublayer="sample_attn") == pytest.approx(
        np.log(cache.layout.n_keys)
    )

    if columns is None:
        with pytest.raises(InputError, match="no attention within a row"):
            attention.column_attention(model, named)
        return
    layout = cache.layout_of(columns.stage)
    queries = layout.token_indices("label" if layout.has_label else "cls")
    pattern = cache["pattern", -1, "feature_attn", columns.stage][0, -5:, :, queries].mean(dim=2)
    assert_same(columns.sel(sublayer="feature_attn")[-1], pattern.transpose(0, 1), 1e-6)
    assert list(columns["token"]) == layout.token_labels


def test_top_rows_are_named_by_id_and_label(model, named):
    weights = torch.ones(20).index_fill(0, torch.tensor([7]), 5.0)
    weights = torch.cat([torch.zeros(model.layouts(named)["blocks"].n_thinking), weights])
    with model.hooks([("blocks.2.sample_attn.hook_pattern", interventions.force_pattern(weights))]):
        rows = attention.attended_rows(model, named, layers=[2])
    top = attention.top_rows(rows, k=2)
    assert list(top["row"].unique()) == list(named.X_test.index)
    assert top.iloc[2].tolist() == ["id21", "id7", named.y_context["id7"], pytest.approx(5 / 24)]
    assert len(attention.top_rows(rows.sel(row="id22", head=0))) == 5


def test_a_regressors_vote_is_in_the_targets_units(regressor):
    table = table_for("regression")
    vote = attention.label_vote(regressor, table)
    weights = attention.attended_rows(regressor, table).values
    assert_same(vote, weights @ table.y_context.to_numpy() / weights.sum(-1))


def test_summaries_work_where_one_pattern_would_not_fit(tiny, monkeypatch):
    model, table = tiny(), make_table(1000, 500, n_columns=10)
    monkeypatch.setattr(memory, "available_bytes", lambda device: 10**8)
    with pytest.raises(TooLargeError):
        model.run_with_cache(table, "blocks.0.sample_attn.hook_pattern")
    assert_same(attention.label_vote(model, table).sum("label"), np.ones((3, 3, 500)))
    assert attention.attended_rows(model, table).shape == (3, 3, 500, 1000)
    entropy = attention.entropy(model, table)
    assert ((entropy > 0) & (entropy < entropy["uniform"])).all()
