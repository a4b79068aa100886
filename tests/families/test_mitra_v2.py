"""Mitra v2's regressor, which takes and predicts bins. Its classifier has v1's architecture."""

import numpy as np
import pytest
import torch
from helpers import CLEARLY, assert_parity, assert_same, assert_sensitive, gap, make_table
from standins import mitra

from hooked_tabular import HookedTabularTransformer, Inputs, corruptions, lens, patching
from hooked_tabular.upstream.verify import reference_for, verify


@pytest.fixture(scope="module")
def binned(tmp_path_factory):
    path = mitra.write(tmp_path_factory.mktemp("mitra-v2"), "regression", mitra.TINY | mitra.BINS)
    return HookedTabularTransformer.from_pretrained(path, device="cpu")


def test_parity_with_targets_on_borders_and_beyond_the_bins(binned):
    assert verify(binned).passed
    y = torch.cat([torch.arange(11) / 10, torch.tensor([-0.5, 1.5, -3, 3])])
    inputs = Inputs(torch.randn(1, 20, 3, generator=torch.Generator().manual_seed(0)), y[None])
    assert_parity(binned, reference_for(binned), inputs)
    assert_sensitive(binned, inputs)


def test_the_prediction_is_the_mean_of_the_bins_centres(binned, tmp_path):
    table = make_table(n_classes=0)
    shares = reference_for(binned).run(binned.encode(table))[0][0].softmax(dim=-1).numpy()
    scaled = shares @ (-0.499 + 0.002 * np.arange(1000))
    expected = table.y_context.min() + np.ptp(table.y_context) * scaled
    assert np.ptp(expected) > CLEARLY
    binned.save_pretrained(tmp_path)
    saved = HookedTabularTransformer.from_pretrained(tmp_path, device="cpu")
    assert_same(saved.predict(table), expected)
    assert_same(binned.with_context(table).predict(table.X_test), expected)


def test_patching_the_binned_labels_undoes_their_corruption(binned):
    clean = make_table(n_classes=0)
    corrupt = corruptions.shuffle_labels(clean)
    result = patching.activation_patch(binned, clean, corrupt, "embed.hook_label")
    assert gap(result.source_score, result.base_score) > 1e-5
    assert_same(result.squeeze(), result.source_score - result.base_score, 1e-6)
    assert_same(lens.logit_lens(binned, corrupt)[-1], binned(corrupt))
