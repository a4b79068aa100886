"""`hooked-tabular verify` and `hooked-tabular models`."""

import hashlib
import sys
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
from helpers import assert_same, bundled

from hooked_tabular import CustomConfig, HookedTabularTransformer, estimator_for
from hooked_tabular.components import avx512, kernels
from hooked_tabular.core.config import TASKS
from hooked_tabular.custom import checking
from hooked_tabular.custom.trial import Comparison
from hooked_tabular.errors import CheckpointError, InputError
from hooked_tabular.model.loading.registry import MODELS
from hooked_tabular.studies.tables import sample_tables
from hooked_tabular.upstream import verify
from hooked_tabular.upstream.reference import import_alone


def test_verify_prints_every_block(command, tiny, tiny_path, family, capsys, monkeypatch):
    monkeypatch.setattr(checking, "PROMISES", {})  # the check has its own tests for each family
    assert command("verify", tiny_path(family), "--task", "classification") == 0
    printed = capsys.readouterr().out
    blocks = [n.rpartition(".")[0] for n in tiny(family).hook_dict if n.endswith("resid_post")]
    assert all(f"\n{name} " in printed for name in [*blocks, "output", "output in tiles"])
    assert "Passed" in printed


@pytest.mark.parametrize("factor", [1.01, float("nan")])
def test_verify_finds_the_block_that_differs(model, factor):
    model.blocks[1].mlp.W_in.data[0] *= factor
    result = verify.verify(model)
    assert not result.passed
    assert result.errors["blocks.0"] <= verify.TOLERANCE
    assert not result.errors["blocks.1"] <= verify.TOLERANCE


def test_a_failed_verification_fails_the_command(command, tiny_path, monkeypatch, capsys):
    monkeypatch.setattr(checking, "PROMISES", {"sweeps": lambda _: [Comparison("Wrong", False)]})
    assert command("verify", tiny_path()) == 1
    assert "The check failed: sweeps" in capsys.readouterr().out
    monkeypatch.setattr(checking, "PROMISES", {})
    monkeypatch.setattr(verify, "TOLERANCE", -1)
    assert command("verify", tiny_path()) == 1
    assert "FAILED" in capsys.readouterr().out


@pytest.mark.parametrize("shortcut", ["tiles", "product", "long attention", "grid"])
def test_verify_finds_a_fault_that_only_large_tables_would_meet(tiny, shortcut, monkeypatch):
    if shortcut in ("product", "long attention") and not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    monkeypatch.setattr(avx512, "is_faster", lambda: shortcut != "grid")
    model = tiny()
    assert verify.verify(model).passed
    product, fused, split = avx512.product, avx512._fused, torch.Tensor.split
    if shortcut == "product":
        monkeypatch.setattr(avx512, "product", lambda *args: product(*args) + 1)
    elif shortcut == "long attention":
        monkeypatch.setattr(avx512, "_fused", lambda *args: -fused(*args))
    else:  # each part comes out backwards
        caller = {"tiles": "tiled", "grid": "_attend_in_torch"}[shortcut]

        def reversed_split(x, *args, **options):
            parts, code = split(x, *args, **options), sys._getframe(1).f_code
            wrong = code.co_qualname == f"{caller}.<locals>.<genexpr>"
            return tuple(part.flip(args[1]) for part in parts) if wrong else parts

        monkeypatch.setattr(torch.Tensor, "split", reversed_split)
    result = verify.verify(model)
    assert [name for name in result.errors if not result.within_tolerance(name)] == [
        verify.AS_LARGE
    ]
    assert kernels.SCALED_DOWN["CPU_TILE"] < kernels.CPU_TILE


def test_a_missing_package_comes_with_its_install_command(command, tiny_path, monkeypatch):
    path = tiny_path("limix-2m")
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if "references" not in entry])
    assert find_spec("tabtune") is None
    assert "pip install --no-deps tabtune==0.2.1" in command("verify", path, "--task", "regression")


def test_importing_a_reference_leaves_no_empty_package_behind():
    assert import_alone("tabtune.models.limix.transformer").FeaturesTransformer
    assert "tabtune" not in sys.modules


@pytest.mark.parametrize("name", ["mini-staged-classifier", "mini-classifier", "mini-regressor"])
def test_trained_weights_give_the_same_in_the_publishers_module(name):
    result = verify.verify(bundled(name))
    assert result.passed
    assert result.sizes["output"] > 1


def test_the_staged_classifier_runs_in_its_publishers_estimator():
    table = sample_tables("classification")["wine"]
    alone = {"norm_methods": "none", "feat_shuffle_method": "none", "class_shuffle_method": "none"}
    exact = {"use_amp": False, "softmax_temperature": 1.0}
    estimator = estimator_for("mini-staged-classifier", n_estimators=1, **alone, **exact)
    theirs = estimator.fit(table.X_context, table.y_context).predict_proba(table.X_test)
    assert_same(bundled("mini-staged-classifier").predict_proba(table), theirs)


@pytest.mark.parametrize(("family", "task"), [("tabicl-v1", TASKS[0]), ("tabicl-v2", TASKS[1])])
def test_a_saved_model_is_verified_in_its_publishers_layout(tiny, family, task, tmp_path):
    tiny(family, task).save_pretrained(tmp_path)
    assert verify.verify(HookedTabularTransformer.from_pretrained(tmp_path)).passed


def test_what_no_publisher_can_run_is_refused(tiny):
    with pytest.raises(InputError, match="does not run in any of"):
        estimator_for("mini-prenorm-classifier")
    sizes = {"n_layers": 1, "d_model": 8, "n_heads": 2, "d_head": 4, "d_mlp": 8, "d_out": 3}
    for cfg, message in (
        (CustomConfig(task="classification", **sizes), "custom.check"),
        (tiny("mitra").cfg, "cannot be written in a publisher's layout"),
        (replace(tiny().cfg, d_mlp=7), "cannot hold this model"),
    ):
        with pytest.raises(CheckpointError, match=message):
            verify.verify(HookedTabularTransformer(cfg))


def test_models_lists_names_sizes_and_terms(command, capsys):
    assert command("models") == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert all(name in printed for name in MODELS)
    for fact in ("6,558 MB", "Non-commercial", "Built with StableAI LimiX", "Built with PriorLabs"):
        assert fact in printed


def test_only_a_blocks_tolerance_grows_with_its_values():
    result = verify.Verification(
        "", {"blocks.0": 5e-4, "output": 5e-4}, {"blocks.0": 100, "output": 100}
    )
    assert [result.within_tolerance(name) for name in result.errors] == [True, False]


def test_a_file_in_the_hubs_cache_gives_a_report_to_paste(command, tiny_path, tmp_path, capsys):
    """There, a name is a link to a file that has no suffix."""
    (tmp_path / "3f9a").write_bytes(tiny_path().read_bytes())
    (tmp_path / "model.ckpt").symlink_to(tmp_path / "3f9a")
    assert command("verify", tmp_path / "model.ckpt") == 0
    printed = capsys.readouterr().out
    digest = hashlib.sha256(tiny_path().read_bytes()).hexdigest()
    for fact in (digest, f"torch {torch.__version__}", "hooked_tabular 0.", "tabpfn 10.", "sweeps"):
        assert fact in printed
    assert str(tmp_path) not in printed
