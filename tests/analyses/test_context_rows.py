"""The lens, the votes and probes on context rows."""

import numpy as np
import pytest
from helpers import assert_same, make_table

from hooked_tabular import attention, lens, probes
from hooked_tabular.errors import InputError


def test_the_lens_decodes_a_context_row_as_it_would_a_test_row(model, table):
    _, cache = model.run_with_cache(table)
    layout, outputs = cache.layout, lens.logit_lens(model, table, "context")
    assert outputs.shape[:3] == (4, 1, 20)
    for stream, output in zip(cache.accumulated_resid(), outputs, strict=True):
        stream[:, layout.test_rows] = stream[:, layout.context_rows][:, 5:10].clone()
        assert_same(output[:, 5:10], model.unembed(stream, layout), 1e-5)


def test_a_context_rows_vote_is_its_pattern_on_the_labels(model, table):
    _, cache = model.run_with_cache(table)
    rows = cache.layout.context_rows
    weights = cache["pattern", 1, "sample_attn"][0, -1, :, rows, rows].numpy()
    votes = weights / weights.sum(-1, keepdims=True) @ np.eye(3)[table.y_context.astype(int)]
    found = attention.label_vote(model, table, layers=[1], rows="context")
    assert_same(found[0], votes, 1e-5)
    assert list(found["row"]) == list(table.X_context.index)
    assert list(found["test_label"]) == list(table.y_context)


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_probe_reads_context_rows_but_not_their_label(tiny, task):
    model, table = tiny(task=task), make_table(150, 5, n_classes=3 * (task == "classification"))
    model.cfg.column_transform = None  # so that the embedding is linear in a column
    options = {"sites": "blocks.0.hook_resid_pre", "tokens": None, "rows": "context"}
    result = probes.probe(model, table, table.X_context["c1"], **options)
    assert result["score"].item() > 0.99 > 0.2 > result["answer"].item()
    y = table.y_context
    for disguise in (
        y,
        -np.exp(y / y.max()),
        y > y.median(),
        np.where(y > y.median(), "up", "down"),
    ):
        with pytest.raises(InputError, match="follows from the label"):
            probes.probe(model, table, disguise, **options)
