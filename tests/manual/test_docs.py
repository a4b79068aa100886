"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = {
    path: path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
}
EXAMPLES = {
    path.name: re.findall(r"```python\n(.*?)```", text, re.DOTALL) for path, text in PAGES.items()
}


@pytest.mark.parametrize("page", [name for name, blocks in EXAMPLES.items() if blocks])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(EXAMPLES[page]), names)
    assert "model" not in names or not names["model"].hooked


def test_links_lead_somewhere():
    for path, text in PAGES.items():
        for file, heading in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", text):
            assert (path.parent / file).exists(), f"{path.name}: {file}"
            if heading:
                titles = re.findall(r"(?m)^#+ (.*)", PAGES[path.parent / file].lower())
                assert heading in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles]
