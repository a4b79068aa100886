"""Lists of sites, roles, integrated gradients, and paths from the embedding or to some rows."""

import numpy as np
import pytest
import torch
from helpers import CLEARLY, assert_same, gap
from plain import Plain

from hooked_tabular import corruptions, metrics, patching
from hooked_tabular.errors import InputError

SWEEPS = [patching.activation_patch, patching.attribution_patch, patching.path_patch]


@pytest.fixture
def pair(table):
    return table, corruptions.shuffle_labels(corruptions.shuffle_column(table, "c0"))


@pytest.mark.parametrize("sweep", SWEEPS)
def test_sites_and_roles_equal_separate_calls(tiny, pair, sweep):
    model, sites = (
        tiny("tabpfn-v2.5"),
        ["sample_attn.hook_z", "sample_attn.hook_v", "mlp.hook_out", "embed.hook_label"],
    )
    result = sweep(model, *pair, sites, by=("layer", "head", "role"))
    assert result.dims == ("site", "layer", "head", "role")
    assert list(result["role"]) == ["thinking", "context", "test"]
    n_values = 0
    for site in sites:
        for role in result["role"].values[: 2 if site.endswith("_v") else 3]:
            by = ("layer", "head") if "attn" in site else "layer"
            alone = sweep(model, *pair, site, by=by, rows=role)
            part = result.sel(site=site, role=role, layer=alone["layer"])
            assert_same(part.sel(head=alone.coords.get("head", -1)), alone, 1e-5)
            n_values += alone.size
    assert result.count() == n_values
    assert abs(result).max() > CLEARLY
    with pytest.raises(InputError, match="both rows and their roles"):
        sweep(model, *pair, sites, by=("row", "role"))


@pytest.mark.parametrize("family", ["tabpfn-v2", "tabicl-v2"])
@pytest.mark.parametrize("site", ["sample_attn.hook_z", "embed.hook_features"])
def test_integrated_slices_sum_to_the_patch_of_them_all(tiny, family, site, table):
    model, errors = tiny(family, dtype=torch.float64), []
    arguments = model, table, corruptions.add_noise(table, std=2), site
    options = {"rows": "test", "metric": metrics.log_probability}
    exact = patching.activation_patch(*arguments, **options)
    for steps in (1, 4, 16):
        estimate = patching.attribution_patch(*arguments, ("layer", "row"), steps=steps, **options)
        errors.append(gap(estimate.sum("row"), exact))
    assert errors[2] < errors[1] / 4 < errors[0] / 16
    assert errors[2] < 0.01 * abs(exact).max()
    with pytest.raises(InputError, match="steps"):
        patching.attribution_patch(*arguments, steps=0)


@pytest.mark.parametrize(
    "receiver", ["blocks.0.sample_attn.hook_q", "blocks.2.mlp.hook_in", "unembed.hook_in"]
)
def test_a_path_from_the_embedding_to_some_rows_and_tokens(model, pair, receiver):
    clean = model.encode(pair[0])
    corrupt = model.encode(pair[1], like=clean)
    plain, score = Plain(model, corrupt), metrics.scorer(model, clean)
    sender, value = "embed.hook_features", Plain(model, clean).base["embed.hook_features"]
    held = [n for n in plain.order if n.startswith("blocks") and n.endswith("hook_out")]
    part = torch.zeros_like(plain.base[receiver], dtype=torch.bool)
    part[:, -2:, -1] = True
    result = patching.path_patch(
        model,
        clean,
        corrupt,
        sender,
        receiver,
        "token",
        reduce=None,
        receiver_rows=[-2, -1],
        receiver_tokens="label",
    )
    for token, found in enumerate(result):
        mask = (torch.arange(value.shape[2]) == token)[:, None]
        output = plain.along({sender: (value, mask)}, held, {receiver: part})
        assert_same(found, (score(output) - score(plain.output))[0], 1e-5)
    assert_same(result[:, :3], np.zeros((len(result), 3)), 1e-5)


def test_the_embedding_reaches_a_receiver_that_reads_its_token(tiny, pair):
    arguments = tiny(), *pair, "embed.hook_features", "blocks.1.feature_attn.hook_v"
    assert abs(patching.path_patch(*arguments, receiver_tokens="features")).item() > CLEARLY
    assert abs(patching.path_patch(*arguments, receiver_tokens="label")).item() < 1e-5


def test_paths_run_in_batches(tiny, pair):
    model, sizes = tiny(), []
    model.unembed.decoder.register_forward_hook(lambda m, args, out: sizes.append(len(out)))
    patching.path_patch(model, *pair, "blocks.0.mlp.hook_post", "blocks.2.mlp.hook_in", "neuron")
    assert sizes == [1, 1, 96]
