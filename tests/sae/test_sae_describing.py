"""Latents and neurons, joined back to the rows and cells on which they fire."""

import numpy as np
import pandas as pd
import pytest
from dictionaries import random_dictionary
from helpers import assert_same, make_table, table_for
from playwright.sync_api import expect

from hooked_tabular import Table, activations, sae
from hooked_tabular.errors import InputError
from hooked_tabular.sae import describing

NEURONS = "blocks.0.mlp.hook_post"
SCRIPT = "</script><img src=x onerror=ran=1>"


def untidy(seed=0, n_test=12):
    rng, n = np.random.default_rng(seed), 20 + n_test
    frame = pd.DataFrame(
        {
            "constant": 1,
            "label": rng.normal(size=n),
            SCRIPT: rng.choice(["red", "blue", SCRIPT], n),
            "gappy": np.where(rng.random(n) < 0.3, np.nan, rng.normal(size=n)),
            7: pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.permutation(n), "D"),
        },
        index=[f"r{i}" for i in rng.permutation(n)],
    )
    y = pd.Series(np.where(frame["label"] > 0, "yes", "no"), frame.index)
    return Table(frame[:20], y[:20], frame[20:], y[20:])


@pytest.mark.parametrize("family", ["tabpfn-v2.5", "tabicl-v2"])
def test_top_rows_name_the_cells_that_were_there(tiny, family, monkeypatch):
    monkeypatch.setattr(describing, "LATENTS_AT_ONCE", 200)
    model, tables = tiny(family), {"a": untidy(), ("b", 1): untidy(1, 7)}
    site = f"{model.stages[0]}.0.hook_resid_post"
    dictionary = random_dictionary(model, site, None, None)
    found = sae.describe(model, dictionary, tables, top=40)
    collected = activations.collect(model, tables, site, None, None)
    latents = dictionary.encode(collected[site]).numpy()
    assert_same(found.selectivity["frequency"], (latents > 0).mean(axis=0))
    keys = ["table", "row", "token", "role"]
    places = {key: i for i, key in enumerate(collected.index[keys].itertuples(False, None))}
    predictions = {name: model.predict(table) for name, table in tables.items()}
    for latent in found.top["latent"].unique():
        rows = found.top_rows(latent)
        about, cells = rows["about"], rows["cells"]
        where = [places[key] for key in about[keys].itertuples(False, None)]
        assert_same(about["activation"], latents[where, latent])
        assert_same(about["activation"], np.sort(latents[:, latent])[::-1][: len(where)])
        for i, line in about[about["role"] != "thinking"].iterrows():
            table = tables[line["table"]]
            own = pd.concat([table.X_context, table.X_test]).loc[line["row"]]
            assert cells.loc[i].dropna().to_dict() == own.dropna().to_dict()
            assert line["label"] == ("yes" if own["label"] > 0 else "no")
            if line["role"] == "test":
                place = table.X_test.index.get_loc(line["row"])
                assert line["prediction"] == predictions[line["table"]][place]
        assert cells[about["role"] == "thinking"].isna().all(axis=None)
    assert {"context", "test"} <= set(found.top["role"])


def test_selectivity_is_the_correlation_within_tables(tiny, monkeypatch):
    monkeypatch.setattr(describing, "LATENTS_AT_ONCE", 500)
    model, tables = tiny(), [untidy(), untidy(1, 9)]
    outside = pd.Series(np.arange(25.0) ** 2, [f"r{i}" for i in range(25)])[::-1]
    mine = {"big": lambda cells: cells["label"] > 1, "outside": outside, "hue": lambda c: c[SCRIPT]}
    found = sae.describe(model, NEURONS, tables, mine, tokens="features")
    collected = activations.collect(model, tables, NEURONS, tokens="features")
    lines = []
    for table in tables:
        cells, chances = pd.concat([table.X_context, table.X_test]), model.predict_proba(table)
        ranks = (cells[["label", "gappy", 7]].rank() - 0.5) / cells[["label", "gappy", 7]].count()
        for row, said, p in zip(table.X_test.index, model.predict(table), chances, strict=True):
            cell = cells.loc[row]
            for first, token in (("label", 0), ("gappy", 1)):
                lines.append(
                    {
                        "big": cell["label"] > 1,
                        "outside": outside.get(row, np.nan),
                        "hue = red": cell[SCRIPT] == "red",
                        f"{SCRIPT} = blue": cell[SCRIPT] == "blue",
                        "<class> = yes": table.y_test[row] == "yes",
                        "<wrong>": table.y_test[row] != said,
                        "<confidence>": p.max(),
                        "rank of 7": ranks.loc[row, 7],
                        "rank of gappy": ranks.loc[row, "gappy"],
                        "gap in gappy": np.isnan(cell["gappy"]),
                        "<rank of cell 1>": ranks.loc[row, first],
                        "<gap in the cell>": np.isnan(cell[first]),
                        "<token> = gappy + 7": token,
                    }
                )
    for name, concept in pd.DataFrame(lines).astype(float).items():
        applies = concept.notna()
        both = pd.DataFrame(collected[NEURONS]).assign(concept=concept)[applies].astype(float)
        centred = both - both.groupby(collected.index["table"]).transform("mean")
        result, firing = found.selectivity.sel(concept=name), both.drop(columns="concept") > 0
        assert_same(result["correlation"], centred.corrwith(centred["concept"])[:-1])
        when = firing.mul(both["concept"], axis=0).sum() / firing.sum()
        np.testing.assert_allclose(result["when_firing"], when, atol=1e-5)
        assert_same(result["overall"], concept.mean())
    best = found.summary().loc[3]
    assert best["concept"] == found.concepts_of(3).index[0]
    assert best["correlation"] == found.units_for(best["concept"]).loc[3, "correlation"]


def test_a_planted_neuron_passes_chance_and_noise_rarely_does(tiny):
    model, table = tiny(task="regression"), table_for("regression", n_test=60)
    wanted = model.encode(table).x[0, :, 1]

    def plant(x, hook):
        x[0, :, -1, 5] = wanted

    model.add_hook(NEURONS, plant)
    rng = np.random.default_rng(0)
    noise = {f"noise {i}": pd.Series(rng.normal(size=80)) for i in range(60)}
    found = sae.describe(model, NEURONS, table, noise)
    assert found.summary().loc[5, "concept"] == "rank of c1"
    passes = (
        abs(found.selectivity["correlation"]).max("neuron") > found.selectivity["chance"]
    ).to_series()
    assert passes["rank of c1"]
    assert 0 < passes[list(noise)].mean() < 0.15
    top = found.top_rows(5)["about"]
    assert top["label"].tolist() == table.y_test[top["row"]].tolist()
    assert_same(top["prediction"], model.predict(table)[top["row"] - 20])


def test_one_test_row_and_the_prior_can_be_described(tiny):
    model = tiny()
    alone = sae.describe(model, NEURONS, make_table(n_test=1))
    assert alone.summary()["concept"].isna().all()
    assert "Neurons at" in alone.page().html
    found = sae.describe(model, NEURONS, prior := sae.PriorTables(model, 2, 20, 5))
    [(name, place), *_] = found.top[["table", "place"]].itertuples(False)
    cells = found.top_rows(found.top["neuron"][0])["cells"].iloc[0].dropna()
    assert_same(cells, pd.Series(prior[name].x[0, place]).dropna())


def test_bad_requests_name_their_cause(tiny, table):
    model = tiny()
    dictionary = random_dictionary(model, "blocks.0.hook_resid_post")
    for units, options, message in (
        (dictionary, {"rows": "context"}, "is for rows='test'"),
        ("blocks.0.hook_resid_post", {}, "holds no neurons"),
        (NEURONS, {"row": "test"}, "takes no 'row'"),
        (NEURONS, {"concepts": {"short": lambda cells: [1, 2]}}, "'short': Expected one value"),
        (NEURONS, {"concepts": {"far": pd.Series([1], ["x"])}}, "none of the rows' ids"),
        (NEURONS, {"concepts": {"<wrong>": lambda cells: cells["c0"]}}, "are built in"),
    ):
        with pytest.raises(InputError, match=message):
            sae.describe(model, units, table, **options)
    found = sae.describe(model, dictionary, table)
    with pytest.raises(InputError, match="no latent 6"):
        found.top_rows(6)
    with pytest.raises(InputError, match="Nearest: 'rank of c0'"):
        found.units_for("rank of c0 ")


def test_the_page_browses_the_latents_and_keeps_text_as_text(tiny, tab, tmp_path):
    model = tiny()
    dictionary = random_dictionary(model, "blocks.0.hook_resid_post", tokens="features")
    found = sae.describe(model, dictionary, {SCRIPT: untidy(), "b": untidy(1)})
    (tmp_path / "mine.html").write_text("mine")
    with pytest.raises(InputError, match="not a page of this kind"):
        found.save(tmp_path / "mine.html")
    tab.goto(found.page(title=SCRIPT).save(tmp_path / "page.html").as_uri())
    expect(tab.locator("h1")).to_have_text(SCRIPT)
    expect(tab.locator("#units button")).to_have_count(found.top["latent"].nunique())
    tab.select_option("#order", "number")
    tab.locator("#units button").last.click()
    latent = found.top["latent"].max()
    expect(tab.locator("#name")).to_have_text(f"Latent {latent}")
    expect(tab.locator("#concepts td").first).to_have_text(found.summary().loc[latent, "concept"])
    best = found.top_rows(latent)["about"].iloc[0]
    shown = tab.locator("#rows td").all_text_contents()[:7]
    assert float(shown[0]) == pytest.approx(best["activation"], 1e-3)
    assert shown[1:] == best[["table", "row", "role", "token", "label", "prediction"]].tolist()
    assert tab.locator("#rows tr").nth(1).locator(".own").count() == 2
    tab.fill("#find", "no such concept")
    expect(tab.locator("#units")).to_have_text("Nothing matches.")
    assert tab.evaluate("window.ran") is None
