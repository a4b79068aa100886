"""The interactive page: its numbers, its size, and what it does in a browser."""

import json
import os
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same, make_table
from playwright.sync_api import expect, sync_playwright

from hooked_tabular import Table, attention, inspect, interventions
from hooked_tabular.errors import InputError, TooLargeError
from hooked_tabular.inspection import page as pages

SCRIPT = "</script><script>ran=1</script><img src=x onerror=ran=1>"
ROUNDING = 2e-4
QUIET = "gpu", "quic", "background-networking", "component-update", "sync"


def data_of(html):
    return json.loads(re.search(r"const DATA = (.*);\n", html)[1])


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium")
    if path is None:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path,
            args=[f"--disable-{part}" for part in QUIET],
            chromium_sandbox=os.getuid() != 0,
        )


@pytest.fixture
def tab(browser):
    """It fails the test on a script's error, or a request for anything but the page."""
    page, faults = browser.new_page(viewport={"width": 1300, "height": 1000}), []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", lambda r: r.url.startswith(("file:", "data:")) or faults.append(r.url))
    yield page
    page.close()
    assert not faults


def test_the_page_holds_the_model_s_own_numbers(model, table):
    rows = data_of(inspect(model, table).html)["rows"]
    weights = attention.attended_rows(model, table)
    for place, (row, chances) in enumerate(zip(rows, model.predict_proba(table), strict=True)):
        assert row["id"] == str(table.X_test.index[place])
        assert_same([line[-1] for line in row["lens"]], chances[row["classes"]], ROUNDING)
        index, shown = (row["attends"][part][1][0] for part in ("index", "weight"))
        assert_same(shown, weights[1, 0, place].to_numpy()[index], ROUNDING)
        assert_same(shown, np.sort(weights[1, 0, place])[::-1][:10], ROUNDING)


def test_a_regressor_s_page_with_chosen_rows_and_no_labels(regressor):
    full = make_table(n_classes=0)
    table = Table(full.X_context, full.y_context, full.X_test)
    rows = data_of(inspect(regressor, table, rows=[23, 21]).html)["rows"]
    assert [(row["id"], row["label"]) for row in rows] == [("23", None), ("21", None)]
    assert_same([row["lens"][0][-1] for row in rows], regressor.predict(table)[[3, 1]])


def test_hooks_apply(tiny, table):
    model = tiny()
    with model.hooks([("blocks.0.sample_attn.hook_pattern", interventions.force_pattern())]):
        row = data_of(inspect(model, table).html)["rows"][0]
    assert set(row["attends"]["weight"][0][0]) == {0.05}


def test_a_page_that_would_be_too_large_offers_fewer_rows(tiny, monkeypatch):
    model, table = tiny(), make_table(n_test=60)
    limit = len(inspect(model, table, rows=range(20, 40)).html.encode())
    monkeypatch.setattr(pages, "MOST_BYTES", limit)
    html = inspect(model, table).html
    assert len(html.encode()) <= limit < 10**7
    assert 10 < len(data_of(html)["rows"]) <= 20
    with pytest.raises(TooLargeError, match="60 test rows"):
        inspect(model, table, rows=table.X_test.index)


def test_the_command_replaces_only_its_own_page(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = np.random.default_rng(0).normal(size=(60, 2))
    pd.DataFrame({"Rich": x[:, 0] > 0, "a": x[:, 0], "b": x[:, 1]}).to_csv("t.csv", index=False)
    assert not command("inspect", "t.csv", "--target", "rich")
    assert not command("inspect", "t.csv")
    assert data_of((tmp_path / "t.html").read_text(encoding="utf-8"))["classes"] is None
    assert not command("inspect", "t.csv", "--target", "rich", "--out", "pages")
    assert data_of((tmp_path / "pages/report.html").read_text(encoding="utf-8"))["target"] == "Rich"
    (tmp_path / "mine.html").write_text("mine")
    assert "not a page of this kind" in command("inspect", "t.csv", "--out", "mine.html")
    assert (tmp_path / "mine.html").read_text() == "mine"
    assert "none.csv" in command("inspect", "none.csv")


def test_bad_arguments(tiny, table):
    with pytest.raises(InputError, match="must name one test row"):
        inspect(tiny(), table, rows=[0])
    with pytest.raises(InputError, match="needs a Table"):
        inspect(tiny(), tiny().encode(table))


@pytest.mark.parametrize("family", ["tabpfn-v2.5", "tabicl-v2"])
def test_clicks_choose_the_row_the_layer_and_the_head(model, table, tab, tmp_path):
    weights = attention.attended_rows(model, table)
    n_layers, n_heads = weights.shape[:2]
    tab.goto(inspect(model, table).save(tmp_path / "page.html").as_uri())
    expect(tab.locator("#layer")).to_have_value(str(n_layers - 1))
    tab.click("#next")
    box = tab.locator("#votes .nsewdrag").bounding_box()
    x, y = box["width"] * 0.5 / n_layers, box["height"] * 1.5 / (n_heads + 1)
    tab.mouse.move(box["x"] + x, box["y"] + y)
    expect(tab.locator("#votes .hovertext")).to_contain_text("layer 0, head 1")
    tab.mouse.click(box["x"] + x, box["y"] + y)
    expect(tab.locator("#layer")).to_have_value("0")
    expect(tab.locator("#head")).to_have_value("1")

    top = weights[0, 1, 1].to_series().nlargest(10)
    shown = [line.split("\t") for line in tab.locator("#attended tr").all_inner_texts()]
    assert shown[1][1] == str(table.X_test.index[1])
    assert [int(line[1]) for line in shown[2:]] == top.index.tolist()
    assert [float(line[2]) for line in shown[2:]] == table.y_context[top.index].tolist()
    assert_same([float(line[0].strip("%")) / 100 for line in shown[2:]], top, ROUNDING)


def test_text_stays_text_also_in_a_notebook(tiny, tab, tmp_path):
    words = [SCRIPT, '<b>"bold" &amp;</b>']
    frame = pd.DataFrame({SCRIPT: words * 15, "<i>x</i>": range(30), "<u>y</u>": words * 15})
    inspection = inspect(tiny("mitra"), Table.from_frame(frame), title=SCRIPT)
    notebook = tmp_path / "notebook.html"
    notebook.write_text('<meta charset="utf-8">' + inspection._repr_html_(), encoding="utf-8")
    tab.goto(notebook.as_uri())
    page = tab.frames[1]
    expect(page.locator("h1")).to_have_text(SCRIPT)
    expect(page.locator("#attended th").nth(3)).to_have_text(SCRIPT)
    expect(page.locator("#columns .ytick", has_text="<i>x</i>")).to_have_count(1)
    assert set(page.locator("#lens .legendtext").all_text_contents()) == set(words)
    assert page.evaluate("window.ran") is None
