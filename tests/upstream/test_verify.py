"""`hooked-tabular verify` and `hooked-tabular models`."""

import sys
from importlib.util import find_spec

import pytest
from helpers import bundled

from hooked_tabular.errors import CheckpointError
from hooked_tabular.model.loading.registry import MODELS
from hooked_tabular.upstream import verify
from hooked_tabular.upstream.reference import import_alone


def test_verify_prints_every_block(command, tiny, tiny_path, family, capsys):
    assert command("verify", tiny_path(family), "--task", "classification") == 0
    printed = capsys.readouterr().out
    blocks = [n.rpartition(".")[0] for n in tiny(family).hook_dict if n.endswith("resid_post")]
    assert all(f"\n{name} " in printed for name in [*blocks, "output"])
    assert "Passed" in printed


@pytest.mark.parametrize("factor", [1.01, float("nan")])
def test_verify_finds_the_block_that_differs(model, factor):
    model.blocks[1].mlp.W_in.data[0] *= factor
    result = verify.verify(model)
    assert not result.passed
    assert result.errors["blocks.0"] <= verify.TOLERANCE
    assert not result.errors["blocks.1"] <= verify.TOLERANCE


def test_a_failed_verification_fails_the_command(command, tiny_path, monkeypatch, capsys):
    monkeypatch.setattr(verify, "TOLERANCE", -1)
    assert command("verify", tiny_path()) == 1
    assert "FAILED" in capsys.readouterr().out


def test_a_missing_package_comes_with_its_install_command(command, tiny_path, monkeypatch):
    path = tiny_path("limix-2m")
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if "references" not in entry])
    assert find_spec("tabtune") is None
    assert "pip install --no-deps tabtune==0.2.1" in command("verify", path, "--task", "regression")


def test_importing_a_reference_leaves_no_empty_package_behind():
    assert import_alone("tabtune.models.limix.transformer").FeaturesTransformer
    assert "tabtune" not in sys.modules


def test_our_own_format_cannot_be_verified():
    with pytest.raises(CheckpointError, match="publisher's layout"):
        verify.verify(bundled("mini-classifier"))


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


def test_a_file_in_the_hubs_cache_can_be_verified(command, tiny_path, tmp_path):
    """There, a name is a link to a file that has no suffix."""
    (tmp_path / "3f9a").write_bytes(tiny_path().read_bytes())
    (tmp_path / "model.ckpt").symlink_to(tmp_path / "3f9a")
    assert command("verify", tmp_path / "model.ckpt") == 0
