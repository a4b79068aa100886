"""The interactive page: its numbers, its size, and what it does in a browser."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_same, bundled, has_cell_tokens, make_table
from playwright.sync_api import expect

from hooked_tabular import (
    Table,
    attach,
    attention,
    estimator_for,
    influence,
    inspect,
    interventions,
    lens,
    metrics,
)
from hooked_tabular.errors import InputError, TooLargeError
from hooked_tabular.influence.ensemble import Ensemble
from hooked_tabular.inspection import page as pages
from hooked_tabular.inspection.inside import Inside

SCRIPT = "</script><script>ran=1</script><img src=x onerror=ran=1>"
ROUNDING = 2e-4


def data_of(html):
    return json.loads(re.search(r"const DATA = (.*);\n", html)[1])


def lines_of(tab, table):
    """The text of each cell, line by line."""
    read = "lines => lines.map(line => [...line.cells].map(cell => cell.innerText))"
    return tab.locator(f"#{table} tr").evaluate_all(read)


def number(text):
    return float(text.split()[0].replace("−", "-"))


def test_the_page_holds_the_model_s_own_numbers(model):
    table = make_table(n_context=12, n_test=2)
    data = data_of(inspect(model, table, rows=[13, 12]).html)
    weights, votes = attention.attended_rows(model, table), attention.label_vote(model, table)
    reads = attention.column_attention(model, table) if has_cell_tokens(model) else None
    by_depth = model.decode(lens.logit_lens(model, table), table)[:, 0]
    for place, row in zip([1, 0], data["rows"], strict=True):
        assert row["id"] == str(table.X_test.index[place])
        assert_same(row["chances"], model.predict_proba(table)[place, row["classes"]])
        assert_same(row["lens"], by_depth[:, place, row["classes"]].T, ROUNDING)
        index, shown = (row["attends"][part][1][0] for part in ("index", "weight"))
        assert_same(shown, weights[1, 0, place].to_numpy()[index], ROUNDING)
        assert_same(shown, np.sort(weights[1, 0, place])[::-1][:10], ROUNDING)
        assert_same(np.array(row["votes"])[:, :-1], votes[..., place, row["prediction"]], ROUNDING)
        if reads is None:
            assert not row["reads"]["index"]
            continue
        index, shown = (row["reads"][part][-1][-1] for part in ("index", "weight"))
        assert_same(shown, reads[-1, -1, :, place].mean("head")[index], ROUNDING)


@pytest.mark.parametrize(("large", "k"), [(20, 3), (19, 1)])
def test_the_causes_are_those_of_the_prediction_and_the_top_rows_are_exact(
    tiny, table, large, k, monkeypatch
):
    monkeypatch.setattr("hooked_tabular.inspection.causes.LARGE_CONTEXT", large)
    model, options = tiny(), {"reduce": None, "of": "prediction"}
    estimate, exact = (influence.rows(model, table, m, **options) for m in ("gradient", "drop"))
    columns = influence.columns(model, table, **options)
    for row in data_of(inspect(model, table).html)["rows"]:
        pushes, shares, own = row["pushes"], row["shares"], {"row": int(row["id"])}
        guess, truth = (x.sel(own).to_numpy() for x in (estimate, exact))
        assert_same(
            pushes["value"],
            np.where(pushes["exact"], truth[pushes["index"]], guess[pushes["index"]]),
        )
        confirmed = np.array(pushes["index"])[pushes["exact"]]
        assert set(confirmed) == {*guess.argsort()[:k], *guess.argsort()[-k:]}
        assert_same(shares["value"], columns.sel(own)[shares["index"]])


def test_the_second_view_takes_one_pass(tiny, table):
    model, passes = tiny("tabpfn-v3"), []
    with model.hooks([("embed.hook_features", lambda x, hook: passes.append(1))]):
        Inside(Ensemble(model, table))
    assert len(passes) == 1


def test_the_most_confidently_wrong_rows_come_first(tiny, monkeypatch):
    monkeypatch.setattr(pages, "DEFAULT_ROWS", 3)
    model, table = tiny(), make_table(n_test=30)
    wrong = pd.Series(model.predict_proba(table).max(axis=1), table.X_test.index)
    wrong = wrong[model.predict(table) != table.y_test].nlargest(3)
    assert [int(r["id"]) for r in data_of(inspect(model, table).html)["rows"]] == list(wrong.index)
    model, table = tiny(task="regression"), make_table(n_test=30, n_classes=0)
    worst = (table.y_test - model.predict(table)).abs().nlargest(3)
    assert [int(r["id"]) for r in data_of(inspect(model, table).html)["rows"]] == list(worst.index)


def test_a_regressor_s_page_with_chosen_rows_and_no_labels(regressor):
    regressor.double()  # predictions in the hundreds have only four decimals in float32
    full = make_table(n_context=8, n_classes=0)
    table = Table(full.X_context, full.y_context, full.X_test)
    rows = data_of(inspect(regressor, table, rows=[11, 9]).html)["rows"]
    assert [(row["id"], row["label"]) for row in rows] == [("11", None), ("9", None)]
    for shown in ([r["lens"][0][-1] for r in rows], [r["shares"]["to"] for r in rows]):
        assert_same(shown, regressor.predict(table)[[3, 1]])
    votes = attention.label_vote(regressor, table)[..., 3]
    assert_same(np.array(rows[0]["votes"])[:, :-1], votes, 1e-3)


def test_an_attached_estimator_s_page_explains_its_own_prediction():
    table = make_table(n_context=30, n_test=2)
    options = {"device": "cpu", "inference_precision": torch.float32}
    estimator = estimator_for("mini-classifier", n_estimators=2, **options)
    with attach(estimator.fit(table.X_context, table.y_context)) as model:
        [row] = data_of(inspect(model, table, rows=[31]).html)["rows"]
        member = model.members(table.X_test)[0]
    assert_same(row["chances"], estimator.predict_proba(table.X_test)[1, row["classes"]])
    first = model.predict_proba(member)[1, member.encoding.classes.argsort()]
    assert_same([line[-1] for line in row["lens"]], first[row["classes"]], ROUNDING)


def test_hooks_apply(tiny, table):
    model = tiny()
    with model.hooks([("blocks.0.sample_attn.hook_pattern", interventions.force_pattern())]):
        row = data_of(inspect(model, table, [20]).html)["rows"][0]
    assert set(row["attends"]["weight"][0][0]) == {0.05}


def test_a_page_that_would_be_too_large_offers_fewer_rows(tiny, monkeypatch):
    model, table = tiny(), make_table(n_test=12)
    limit = len(inspect(model, table, rows=range(20, 26)).html.encode())
    monkeypatch.setattr(pages, "MOST_BYTES", limit)
    html = inspect(model, table).html
    assert len(html.encode()) <= limit < 10**7
    assert 3 <= len(data_of(html)["rows"]) <= 6
    with pytest.raises(TooLargeError, match="12 test rows"):
        inspect(model, table, rows=table.X_test.index)


def test_cells_from_python_are_neither_rounded_nor_cut(tiny):
    cells = {
        "price": (1097.82, "1097.82"),
        "latitude": (52.5194321, "52.5194321"),
        "id": (123456789012.0, "123456789012"),
        "single": (np.float32(0.1), "0.1"),
        "day": (pd.Timestamp("2024-03-04", tz="UTC"), "2024-03-04"),
        "time": (pd.Timestamp("2024-03-04 05:06:07"), "2024-03-04 05:06:07"),
        "gap": (np.nan, ""),
        "words": ("a  long text " * 40, "a  long text " * 40),
    }
    full = make_table(n_context=6, n_test=1, n_columns=1, n_classes=2)
    X, X_test = (
        x.assign(**{n: c[0] for n, c in cells.items()}) for x in (full.X_context, full.X_test)
    )
    data = data_of(inspect(tiny(), Table(X, full.y_context, X_test)).html)
    assert data["rows"][0]["cells"][1:] == [text for _, text in cells.values()]
    assert data["dropped"] == list(range(1, 9))


@pytest.fixture
def shop(tmp_path, monkeypatch):
    """A file with a title and decimal commas, whose one wrong label is on line 12."""
    monkeypatch.chdir(tmp_path)
    lines = ["Sales;;;;", "=zip;price;day;note;Größe"]
    for i in range(60):
        label = "groß" if (i % 30 >= 15) != (i == 9) else "klein"
        note = ["=1+1", "-2", "@x"][i % 3]
        lines.append(f"0410{i % 2};{1000 + 10 * (i % 30)},50;{13 + i % 2}.03.2024;{note};{label}")
    (tmp_path / "shop.csv").write_text("\n".join(lines), encoding="utf-8")
    return lines


def test_the_command_shows_any_row_as_the_file_has_it(command, shop, tmp_path):
    assert not command("inspect", "shop.csv", "--rows", "9,0", "--rows", "59", "--n-test", "2")
    data = data_of((tmp_path / "shop.html").read_text(encoding="utf-8"))
    assert [row["id"] for row in data["rows"]] == ["9", "0", "59"]
    assert not {"9", "0", "59"} & {row["id"] for row in data["context"].values()}
    for row in [*data["rows"], *data["context"].values()]:
        assert ";".join([*row["cells"], row["label"]]) == shop[row["line"] - 1]
    assert "--rows names '60'" in command("inspect", "shop.csv", "--rows", "60")


def test_the_influence_command_puts_a_wrong_label_first(command, shop, tmp_path, capsys):
    assert not command("influence", "shop.csv", "--confirm", "3", "--seed", "2")
    found = pd.read_csv("shop.influence.csv", dtype=str, encoding="utf-8-sig")
    assert list(found)[2:] == ["row", "line", "Größe", "'=zip", "price", "day", "note"]
    assert list(found.iloc[0, 1:8]) == ["True", "9", "12", "groß", "04101", "1090,50", "14.03.2024"]
    assert set(found["note"]) == {"'=1+1", "-2", "'@x"}
    table, model = Table.from_file("shop.csv", seed=2), bundled("mini-classifier")
    expected = influence.rows(model, table, metric=metrics.probability, confirm=3)
    assert_same(found.iloc[:, 0].astype(float), np.sort(expected))
    assert "40 context rows, of the file's 60" in capsys.readouterr().out
    assert not command("influence", "shop.csv", "--confirm", "0")
    assert "not a list of influences" in command("influence", "shop.csv", "--out", "shop.csv")
    assert (tmp_path / "shop.csv").read_text(encoding="utf-8") == "\n".join(shop)


def test_the_command_replaces_only_its_own_page(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = np.random.default_rng(0).normal(size=(30, 2))
    pd.DataFrame({"Rich": x[:, 0] > 0, "a": x[:, 0], "b": x[:, 1]}).to_csv("t.csv", index=False)
    assert not command("inspect", "t.csv", "--target", "rich", "--n-test", "1")
    assert not command("inspect", "t.csv", "--rows", "1")
    assert data_of((tmp_path / "t.html").read_text(encoding="utf-8"))["classes"] is None
    assert not command("inspect", "t.csv", "--target", "rich", "--out", "pages", "--rows", "1")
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
def test_clicks_keys_and_back_move_the_whole_view(model, table, tab, tmp_path):
    weights = attention.attended_rows(model, table)
    n_layers, n_heads = weights.shape[:2]
    page = inspect(model, table, rows=[20, 21, 22])
    tab.goto(page.save(tmp_path / "page.html").as_uri())
    tab.click("#next")
    pushes, why = data_of(page.html)["rows"][1]["pushes"], lines_of(tab, "pushes")
    assert [line[1] for line in why[1:]] == ["21", *map(str, pushes["index"])]
    assert [number(line[0]) for line in why[2:]] == pytest.approx(pushes["value"], rel=0.01)
    assert [line[0].endswith("✓") for line in why[2:]] == pushes["exact"]
    expect(tab.locator("#verdict")).to_contain_text(f"{model.predict_proba(table)[1].max():.1%}")

    tab.click("#show-inside")
    expect(tab.locator("#layer")).to_have_value(str(n_layers - 1))
    box = tab.locator("#votes .nsewdrag").bounding_box()
    x, y = box["width"] * 0.5 / n_layers, box["height"] * 1.5 / (n_heads + 1)
    tab.mouse.move(box["x"] + x, box["y"] + y)
    expect(tab.locator("#votes .hovertext")).to_contain_text("layer 0, head 1")
    tab.mouse.click(box["x"] + x, box["y"] + y)

    def assert_shown(place):
        expect(tab.locator("#layer")).to_have_value("0")
        expect(tab.locator("#head")).to_have_value("1")
        expect(tab.locator("#row")).to_have_value(str(place))
        top, shown = weights[0, 1, place].to_series().nlargest(10), lines_of(tab, "attended")
        assert [int(line[1]) for line in shown[1:]] == [20 + place, *top.index]
        assert [float(line[2]) for line in shown[2:]] == table.y_context[top.index].tolist()
        assert_same([float(line[0].strip("%")) / 100 for line in shown[2:]], top, ROUNDING)
        drawn = tab.evaluate("document.getElementById('lens').data[0].y.at(-1)")
        assert_same(drawn, model.predict_proba(table)[place].max(), ROUNDING)

    assert_shown(1)
    address = tab.url
    tab.keyboard.press("ArrowRight")
    assert_shown(2)
    tab.go_back()
    assert_shown(1)
    tab.goto("about:blank")
    tab.go_back()
    assert_shown(1)
    tab.go_back()
    tab.go_back()
    expect(tab.locator("#pushes")).to_be_visible()
    assert lines_of(tab, "pushes") == why
    tab.goto("about:blank")
    tab.goto(address)
    assert_shown(1)
    tab.focus("#row")
    tab.keyboard.press("ArrowUp")
    assert_shown(0)
    tab.focus("#show-why")
    tab.keyboard.press("Enter")
    expect(tab.locator("#shares")).to_be_visible()


def test_a_wide_table_with_ten_named_classes_can_be_read_in_full(tiny, tab, tmp_path):
    names = [
        f"com.example.launcher.permission.READ_AND_WRITE_SETTINGS_OF_GROUP_{j}" for j in range(40)
    ]
    classes = [f"a class with the long name of number {k}" for k in range(10)]
    frame = pd.DataFrame(np.random.default_rng(0).integers(2, size=(31, 40)), columns=names)
    frame = frame.assign(story=(story := "word " * 50 + "end"), kind=[*classes * 3, classes[4]])
    X, y, model = frame.iloc[:, :-1], frame["kind"], tiny()
    table = Table(X[:30], y[:30], X[30:], y[30:])
    tab.goto(inspect(model, table).save(tmp_path / "page.html").as_uri())
    assert model.predict(table) != classes[4]
    expect(tab.locator("#row option")).to_contain_text("✗")
    expect(tab.locator("#verdict")).to_contain_text(f"Wrong: it is {classes[4]}")
    expect(tab.locator("#chances .true")).to_contain_text(classes[4])
    assert {text.split(":")[0] for text in tab.locator("#chances li").all_inner_texts()} == {
        *classes
    }
    assert lines_of(tab, "pushes")[0][3:] == [*names, "story\ndropped"]
    assert len(lines_of(tab, "shares")) == 11
    tab.click("#more")
    assert {line[1] for line in lines_of(tab, "shares")[1:]} == {*names}

    tab.click("#pushes .test summary")  # in the last column, so the table scrolls
    assert lines_of(tab, "pushes")[1][-1].strip() == story
    assert tab.locator(".why .scroll").evaluate("box => box.scrollLeft") > 1000
    for cell in tab.locator("#pushes .test td").all()[:3]:
        expect(cell).to_be_in_viewport(ratio=0.99)

    tab.click("#show-inside")
    expect(tab.locator("#lens .scatter")).to_have_count(10)
    assert (
        len(set(tab.evaluate("document.getElementById('lens').data.map(t => t.line.color)"))) == 10
    )
    read = [name for line in lines_of(tab, "reads")[1:] for name in line[1].split("\n")]
    assert sorted(read) == sorted([*names, "<label>"])
    cut = "cells => cells.filter(cell => cell.scrollWidth > cell.clientWidth + 1).length"
    assert tab.locator(".text, #chances li").evaluate_all(cut) == 0


def test_a_part_that_the_model_cannot_give_is_left_out_with_its_reason(tiny, tab, tmp_path):
    model = tiny(task="regression")
    model.blocks[0].mlp.mixes = ("context",)
    tab.goto(inspect(model, make_table(n_classes=0), [20]).save(tmp_path / "page.html").as_uri())
    expect(tab.locator("#reasons")).to_contain_text("blocks.0.mlp")
    expect(tab.locator("#pushes")).to_be_hidden()
    assert len(lines_of(tab, "shares")) == 4


def test_text_stays_text_also_in_a_notebook(tiny, tab, tmp_path):
    words = [SCRIPT, '<b>"bold" &amp;</b>']
    frame = pd.DataFrame({SCRIPT: words * 15, "<i>x</i>": range(30), "<u>y</u>": words * 15})
    inspection = inspect(tiny("mitra"), Table.from_frame(frame, n_test=2), title=SCRIPT)
    notebook = tmp_path / "notebook.html"
    notebook.write_text('<meta charset="utf-8">' + inspection._repr_html_(), encoding="utf-8")
    tab.goto(notebook.as_uri())
    page = tab.frames[1]
    expect(page.locator("h1")).to_have_text(SCRIPT)
    expect(page.locator("#pushes th").nth(3)).to_have_text(SCRIPT)
    assert {line[1] for line in lines_of(page, "shares")[1:]} == {SCRIPT, "<i>x</i>"}
    page.click("#show-inside")
    expect(page.locator("#reads td", has_text="<i>x</i>")).to_have_count(1)
    assert {text.rsplit(":", 1)[0] for text in page.locator("#chances li").all_inner_texts()} == {
        *words
    }
    assert page.evaluate("window.ran") is None
