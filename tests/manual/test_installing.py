"""What the package tells a user about its own installation."""

import sys
from pathlib import Path

import hooked_tabular

ROOT = Path(__file__).parents[2]


def test_the_version_is_the_same_everywhere(command, capsys):
    version = hooked_tabular.__version__
    assert command("--version") == 0
    assert capsys.readouterr().out == f"hooked-tabular {version}\n"
    assert f"\nversion: {version}\n" in (ROOT / "CITATION.cff").read_text(encoding="utf-8")
    assert f"\n## {version}\n" in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")


def test_a_missing_extra_can_be_installed_without_a_clone(command, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "distributed", None)
    message = command("looking-glass", "--workers", 1, "--out", tmp_path)
    assert message.endswith('pip install "dask[distributed]"')
