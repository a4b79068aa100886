"""What TabPFN 2.5 and later add: thinking rows, ranks, a head that attends, and a licence gate."""

import hashlib
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import CLEARLY, assert_parity, assert_same, gap, make_table, noise_like, table_for
from standins import tabpfn
from tabpfn import browser_auth, model_loading
from tabpfn.errors import TabPFNLicenseError
from tabpfn.settings import settings

from hooked_tabular import HookedTabularTransformer, corruptions, lens, metrics, patching
from hooked_tabular.attribution import direct_attribution
from hooked_tabular.errors import CheckpointError, InputError
from hooked_tabular.model.loading import hub, prior_labs
from hooked_tabular.model.loading.registry import MODELS
from hooked_tabular.model.synthetic import draw
from hooked_tabular.upstream.verify import reference_for, verify

VOTING = ["tabpfn-v3", "tabpfn-v3.5"]


def load(path, task="classification"):
    return HookedTabularTransformer.from_pretrained(path, task, "cpu")


def test_thinking_rows_come_first_and_are_named(tiny, table):
    model = tiny("tabpfn-v2.5")
    _, cache = model.run_with_cache(table)
    stream = cache["resid_pre", 0][0, cache.layout.thinking_rows]
    assert torch.equal(stream, model.embed.thinking[:, None].expand(-1, 2, -1))
    by_row = patching.activation_patch(
        model, table, corruptions.shuffle_labels(table), "blocks.1.sample_attn.hook_v", "row"
    )
    assert list(by_row["row"].values[3:6]) == [-26, 0, 1]
    assert list(by_row["role"].values[3:6]) == ["thinking", "context", "context"]


def test_a_constant_column_loses_its_token_and_is_not_patched_across(tiny):
    model, table = tiny("tabpfn-v2.5"), make_table(n_columns=5)
    constant = corruptions.replace_column(table, "c1", 0.0)
    layout = model.layouts(model.encode(constant, like=model.encode(table)))["blocks"]
    assert (layout.token_labels[:2], layout.dropped_columns) == (["c0 + c2 + c3", "c4"], ("c1",))
    with pytest.raises(InputError, match="'c1' are constant in one of the two runs"):
        patching.activation_patch(model, table, constant, "hook_write")


def test_the_packaged_column_codes_are_saved_with_the_model(tmp_path, table, monkeypatch):
    sizes = tabpfn.TINY_2_5 | {"emsize": 192, "nlayers": 1}
    model = load(tabpfn.write(tmp_path / "wide.ckpt", "classification", sizes, version="2.5"))
    beyond_the_codes = make_table(6, 2, n_columns=6003, n_classes=2)
    assert verify(model, beyond_the_codes).passed
    model.save_pretrained(tmp_path / "saved")
    monkeypatch.setattr(prior_labs, "PACKAGED", {})
    assert torch.equal(load(tmp_path / "saved")(table), model(table))


def test_ranks_interpolate_beyond_their_edges(tmp_path):
    sizes = tabpfn.TINY_3 | {"cell_ecdf_num_buckets": 8}
    model = load(tabpfn.write(tmp_path / "few.safetensors", "classification", sizes, version="3.5"))
    inputs = model.encode(make_table(60, 30, n_columns=4))
    inputs.x[..., 1].round_()  # few enough values to be ranked exactly
    inputs.x[..., 2].mul_(4).round_()  # too many, with ties
    assert_parity(model, reference_for(model), inputs)


@pytest.mark.parametrize("family", VOTING)
def test_the_head_reads_upstreams_row_embeddings_and_votes_as_it_does(tiny, family, table):
    model = tiny(family)
    inputs = model.encode(table)
    with torch.no_grad():
        theirs = reference_for(model).module(
            inputs.x.transpose(0, 1),
            inputs.y_context.T.float(),
            task_type="multiclass",
            only_return_standard_out=False,
            attention_readout="decoder",
        )
    output, cache = model.run_with_cache(inputs)
    embeddings = torch.cat([theirs["train_embeddings"], theirs["test_embeddings"]])
    assert_same(cache["unembed.hook_in"][0], embeddings)
    pattern = cache["unembed.hook_pattern"][0]
    assert_same(pattern.mean(dim=0), theirs["attention_readout"][:, 0], 1e-5)
    assert_same(cache["unembed.hook_z"][0].transpose(0, 1), pattern @ cache["unembed.hook_v"][0])
    assert output.std(dim=1).min() > 0.02  # it is not uniform


@pytest.mark.parametrize("family", VOTING)
def test_attribution_counts_what_was_written_into_context_rows(tiny, family, table):
    model = tiny(family, dtype=torch.float64)
    inputs = model.encode(table)
    _, cache = model.run_with_cache(inputs)
    parts, names = cache.decompose_resid(apply_ln=True, return_labels=True)
    part, score = parts[names.index("blocks.1.mlp")], metrics.scorer(model, inputs)

    def slope(step):
        hooks = ([("unembed.hook_in", lambda x, hook, e=e: x + e * step)] for e in (1e-6, -1e-6))
        up, down = (score(model.run_with_hooks(inputs, h)) for h in hooks)
        return (up - down)[0] / 2e-6

    assert_same(direct_attribution(model, inputs).sel(component="blocks.1.mlp"), slope(part), 1e-6)
    part[:, cache.layout.context_rows] = 0
    assert (
        gap(
            direct_attribution(model, inputs).sel(component="blocks.1.mlp").values,
            slope(part).numpy(),
        )
        > CLEARLY
    )


def test_a_tuned_lens_trains_the_attending_head_on_its_own_depth(tiny):
    model = tiny("tabpfn-v3")
    # The lens's own first table, as a random model learns nothing general.
    inputs = draw(model, np.random.default_rng(0), 100, 60, 12)
    tuned = lens.TunedLens.fit(model, n_tables=2, steps=30)
    score = metrics.scorer(model, inputs, metrics.log_probability)
    before, after = (f(model, inputs) for f in (lens.logit_lens, tuned))
    assert score(after[1]).mean() > score(before[1]).mean() + 0.02
    context = [("blocks.1.hook_write", lambda x, hook: x + noise_like(x))]
    with model.hooks(context):  # a later depth's rows are not read
        assert torch.equal(tuned(model, inputs)[1], after[1])


@pytest.mark.parametrize(
    ("family", "task"),
    [("tabpfn-v2", "classification"), ("tabpfn-v2.5", "regression"), ("tabpfn-v3.5", "regression")],
)
def test_a_model_that_the_publishers_package_saved_loads(tiny, tiny_path, tmp_path, family, task):
    from tabpfn import TabPFNClassifier, TabPFNRegressor

    kind, table = TabPFNClassifier if task == "classification" else TabPFNRegressor, table_for(task)
    estimator = kind(n_estimators=1, model_path=tiny_path(family, task), device="cpu")
    estimator.fit(table.X_context, table.y_context)
    model_loading.save_tabpfn_model(estimator, tmp_path / "tuned.ckpt")
    assert load(tmp_path / "tuned.ckpt", task).weights_hash() == tiny(family, task).weights_hash()

    estimator.save_fit_state(tmp_path / "fitted.tabpfn_fit")
    with pytest.raises(CheckpointError, match=r"a fitted TabPFN estimator.*attach\(\)"):
        load(tmp_path / "fitted.tabpfn_fit", task)


def test_every_file_that_upstream_lists_has_a_name():
    listed = {
        (source.repo_id, file)
        for name in vars(model_loading.ModelSource)
        if name.startswith("get_")
        for source in [getattr(model_loading.ModelSource, name)()]
        for file in source.filenames
    }
    ours = {name: source for name, source in MODELS.items() if name.startswith("tabpfn")}
    assert {(source.repo, source.weights) for source in ours.values()} == listed
    for source in ours.values():
        version = model_loading.resolve_model_version(source.weights).value
        assert source.gate == (None if version == "v2" else version)


@pytest.fixture
def publisher(tmp_path, monkeypatch, tiny_path):
    """Upstream's own download function, with its licence server and the Hub stood in for."""
    calls, accepted = [], set()

    def gate(hf_repo_id):
        calls.append(f"licence of {hf_repo_id}")
        if hf_repo_id not in accepted:
            raise TabPFNLicenseError("Not accepted.")

    def download(repo_id, filename, local_dir):
        calls.append(filename)
        return shutil.copy(tiny_path("tabpfn-v3.5"), local_dir / filename)

    stand_in = hashlib.sha256(tiny_path("tabpfn-v3.5").read_bytes()).hexdigest()
    for name in ("tabpfn-v3.5-fast-classifier", "tabpfn-v3.5-fast-regressor"):
        monkeypatch.setitem(MODELS, name, replace(MODELS[name], sha256=stand_in))
    monkeypatch.setattr(settings.tabpfn, "model_cache_dir", tmp_path)
    monkeypatch.setattr(browser_auth, "ensure_license_accepted", gate)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    return calls, accepted


def test_gated_weights_come_only_through_the_gate(publisher, tiny, tmp_path):
    calls, accepted = publisher
    gated = [name for name, source in MODELS.items() if source.gate]
    for name in gated:
        with pytest.raises(CheckpointError, match="(?s)Not accepted.*accept it.*TABPFN_TOKEN"):
            load(name, None)
    assert all(call.startswith("licence") for call in calls)
    assert not any(hub.is_cached(MODELS[name]) for name in gated)

    calls.clear()
    accepted.add("tabpfn_3_5")
    assert load("tabpfn-v3.5-fast-classifier").weights_hash() == tiny("tabpfn-v3.5").weights_hash()
    assert load("tabpfn-v3.5-fast-regressor", None).cfg.task == "regression"
    file = "tabpfn-v3.5-fast-20260909.safetensors"
    assert calls == ["licence of tabpfn_3_5", file, "config.json"]
    assert model_loading.resolve_model_path(file, "classifier")[0] == [tmp_path / file]
    with pytest.raises(CheckpointError, match="is not the file that this name stands for"):
        load("tabpfn-v3.5-classifier")
