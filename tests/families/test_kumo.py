"""What is particular to Kumo Tabular: its sizes, its stages and its estimator."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import CLEARLY, assert_same, disturb, gap, table_for
from standins import kumo

from hooked_tabular import HookedTabularTransformer, Table
from hooked_tabular.core.config import TASKS
from hooked_tabular.errors import CheckpointError
from hooked_tabular.families.kumo import SIZES
from hooked_tabular.upstream.verify import reference_for, verify


def test_the_sizes_are_the_publishers():
    from sdm.models.kumo.tabular.model import MODEL_KWARGS

    assert SIZES == MODEL_KWARGS


def test_parity_where_rows_keep_their_width_as_in_the_large_size(tmp_path):
    sizes = kumo.TINY | {"icl_channels": 32, "num_icl_heads": 8, "num_embedding_layers": 3}
    path = kumo.write(tmp_path, "regression", sizes)
    assert verify(HookedTabularTransformer.from_pretrained(path, device="cpu")).passed


def test_weights_of_another_size_need_their_config(tmp_path):
    torch.save(kumo.build("regression", kumo.TINY).state_dict(), tmp_path / "regressor.pt")
    with pytest.raises(CheckpointError, match="none of the published sizes"):
        HookedTabularTransformer.from_pretrained(tmp_path / "regressor.pt")


def test_cls_tokens_pass_a_column_stage_by(tiny, table):
    model = tiny("kumo")
    hooks = [("row_blocks.0.hook_resid_post", disturb), ("column_blocks2.0.hook_write", disturb)]
    _, cache = model.run_with_cache(table, fwd_hooks=hooks)
    before, after = cache["resid_post", 0, "row_blocks"], cache["resid_pre", 0, "row_blocks2"]
    layout = cache.layout_of("row_blocks2")
    assert torch.equal(before[:, :, layout.cls_tokens], after[:, :, layout.cls_tokens])
    assert torch.equal(after[:, :, layout.feature_tokens], cache["resid_post", 0, "column_blocks2"])
    assert cache.layout_of("column_blocks2").token_labels == layout.token_labels[layout.n_cls :]


def test_test_rows_read_two_heads_and_the_folded_weights_give_their_values(tiny, table):
    model = tiny("kumo")
    _, cache = model.run_with_cache(table)
    attention, v = model.blocks[1].sample_attn, cache["v", 1]
    assert torch.equal(cache["v_test", 1], v[..., [0, 0, 1, 1], :])
    assert gap(cache["v_test", 1], v) > CLEARLY
    read, bias = cache["in", 1, "sample_attn"][0, :20, 0], attention.b_V.detach()[[0, 0, 1, 1]]
    written = (cache["v_test", 1][0, :, 0] - bias).transpose(0, 1) @ attention.W_O.detach()
    assert_same(read @ model.OV["sample_attn"]["test"][1], written)


@pytest.mark.parametrize("task", TASKS)
def test_predictions_are_those_of_the_estimators_first_member(tiny, task, monkeypatch):
    import sdm

    table = table_for(task, n_context=150, n_test=30, n_columns=7)
    x = pd.concat([table.X_context, table.X_test])
    x["c1"], x["c3"], x["c4"], x["c5"] = np.exp(3 * x["c1"]), 4.0, 1e-4 * x["c4"], 7.0
    x.loc[::9, ["c5", "c6"]] = np.nan
    x.loc[179, ["c0", "c5"]] = -1e4
    x["kind"] = np.resize(["red", "blue", None, "green", "blue"], 180)
    x.loc[170, "kind"] = "unseen"
    y = table.y_context.astype(int if task == "classification" else float)

    model = tiny("kumo", task)
    with torch.device("meta"):
        estimator = sdm.models.KumoTabular(task, "small", pretrained=False)
    estimator.models[task] = reference_for(model).module
    for shuffle in ("FlipSign", "ShuffleColumns", "ShuffleCategories"):
        monkeypatch.setattr(sdm.processing, shuffle, lambda **_: sdm.processing.Identity())
    kinds = dict.fromkeys(x, "numerical") | {"kind": "categorical"}
    cells = sdm.TableTensor.from_pandas(x, kinds)
    kind = {"y": "categorical" if task == "classification" else "numerical"}
    labels = sdm.TableTensor.from_pandas(y.to_frame("y"), kind)
    with torch.no_grad():
        theirs = estimator(cells[:150], labels, cells[150:], num_estimators=1).numerical

    ours = Table(x[:150], y, x[150:])
    if task == "classification":
        assert_same(model.predict_proba(ours), theirs)
    else:
        assert_same(model.predict(ours), theirs.mean(dim=-1))
    assert np.ptp(theirs.numpy(), axis=0).max() > 0.01
