"""The stages in front of `blocks`, and their layouts."""

import pytest
import torch
from helpers import assert_same, make_table

from hooked_tabular import Table
from hooked_tabular.errors import InputError

STAGED = ["tabicl-v1", "tabicl-v2", "tabfm"]


@pytest.mark.parametrize(
    ("family", "first_token"),
    [("tabicl-v1", "c0"), ("tabicl-v2", "c1 + c2 + c4"), ("tabfm", "c0 + c1 + c3")],
)
def test_each_stage_has_its_own_layout(tiny, family, first_token):
    model = tiny(family)
    _, cache = model.run_with_cache(make_table(n_columns=5))
    columns, rows = cache.layout_of("column_blocks"), cache.layout_of("row_blocks.0.hook_write")
    assert columns.token_labels[0] == rows.token_labels[model.cfg.n_cls] == first_token
    assert rows.token_labels[0] == "<cls 0>"
    assert rows.tokens_of("c1") == [token + model.cfg.n_cls for token in columns.tokens_of("c1")]
    stream = cache["resid_pre", 0, "row_blocks"]
    assert stream[:, :, rows.feature_tokens].shape[2] == 5
    assert torch.equal(stream[0, 7, rows.cls_tokens], model.embed.cls)
    assert (cache.layout.token_labels, cache.layout.dropped_columns) == (["<label>"], ())
    with pytest.raises(InputError, match="no label token"):
        stream[:, :, rows.label_token]


@pytest.mark.parametrize("family", STAGED)
def test_inducing_points_stand_between_context_and_cells(tiny, family, table):
    _, cache = tiny(family).run_with_cache(table)
    gather = cache["pattern", 0, "inducing_attn", "column_blocks"]
    read = cache["pattern", 0, "sample_attn", "column_blocks"]
    assert (gather.shape, read.shape) == ((1, 3, 2, 6, 20), (1, 3, 2, 25, 6))


@pytest.mark.parametrize("family", STAGED)
def test_run_blocks_follows_the_layouts_stage(tiny, family, table):
    model = tiny(family)
    _, cache = model.run_with_cache(table)
    start, layout = cache["resid_pre", 0, "row_blocks"], cache.layout_of("row_blocks")
    assert_same(model.run_blocks(start, layout, [0, 1]), cache["resid_post", -1, "row_blocks"])


def test_tabfm_is_told_which_columns_are_categories(tiny, table):
    x, x_test = ((frame * 2).round().clip(-1, 1) + 1 for frame in (table.X_context, table.X_test))
    model = tiny("tabfm")
    numbers = model.encode(Table(x, table.y_context, x_test))
    categories = model.encode(Table(x, table.y_context, x_test, categorical=["c1"]))
    assert torch.equal(numbers.x, categories.x)
    assert not torch.allclose(model(numbers), model(categories), atol=0.01)
