"""Awkward but ordinary tables, for every family, through Python and the command line."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same, has_cell_tokens
from hypothesis import given
from hypothesis import strategies as st
from standins import FAMILIES_AND_TASKS

from hooked_tabular import Table
from hooked_tabular.errors import HookedTabularError
from hooked_tabular.studies import self_repair

NUMBERS = [0.0, 1.0, -2.5, 1.7e9, 1.7e9 + 1, 1e-30, 1e300, np.inf, -np.inf, np.nan]
KINDS = {
    "float64": NUMBERS,
    "Int64": [0, 1, -100, 2**62, None],
    "uint8": [0, 255],
    "boolean": [True, False, None],
    "string": ["a", "b", "None", "", None],
    "category": ["x", "y", None],
    "object": [1, "a", 2.5, True, None],
    "datetime64[s]": ["1700-01-01", "2025-04-03", None],
    "timedelta64[s]": [0, 86400, None],
}
LABELS = [["no", "yes"], [True, False], [-7, 0, 1000], [0.5, 1e12], ["a", 1], ["only"], [1, None]]


@st.composite
def frames(draw):
    n_rows = draw(st.integers(4, 14))
    names = st.sampled_from(["a", "b c", "=1+1", "$x^", "<script>", "é", 0, 3])

    def column(values, dtype=None):
        some = draw(st.lists(st.sampled_from(values), min_size=1, max_size=4))
        rng = np.random.default_rng(draw(st.integers(0, 100)))
        return pd.Series([some[i] for i in rng.integers(len(some), size=n_rows)], dtype=dtype)

    columns = {}
    for name in draw(st.lists(names, min_size=2, max_size=6, unique=True)):
        kind = draw(st.sampled_from(list(KINDS)))
        columns[name] = column(KINDS[kind], kind)
    labels = draw(st.sampled_from(LABELS))
    return pd.DataFrame(columns), pd.Series([labels[i % len(labels)] for i in range(n_rows)])


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_any_table_gives_finite_outputs_and_true_labels_or_our_own_error(tiny, family, task):
    model, ran = (
        tiny(family, task if (family, task) in FAMILIES_AND_TASKS else "classification"),
        [],
    )

    @given(frames())
    def check(frame):
        x, y = frame
        try:
            table = Table(x[:-2], y[:-2], x[-2:])
            inputs = model.encode(table)
        except HookedTabularError:
            return
        ran.append(1)
        output, cache = model.run_with_cache(inputs, "embed.hook_features")
        assert model.decode(output, inputs).isfinite().all()
        layout = cache.layout_of("embed.hook_features")
        if not has_cell_tokens(model):
            assert {*inputs.columns} == {*table.columns} - {*layout.dropped_columns}
            return
        for name in table.columns:
            assert bool(layout.tokens_of(name)) != (name in layout.dropped_columns)
        for i, name in enumerate(inputs.columns):  # an edit shows in no other column's tokens
            edited = inputs.to("cpu", copy=True)
            edited.x[0, -1, i] = edited.x[0, : len(x) - 2, i].nan_to_num(0, 0, 0).mean()
            after = model.run_with_cache(edited, "embed.hook_features")[1]["embed.hook_features"]
            moved = (after != cache["embed.hook_features"]).any(dim=-1).any(dim=1)[0]
            assert set(moved.nonzero()[:, 0].tolist()) <= set(layout.tokens_of(name))

    check()
    assert len(ran) >= 3


def test_a_saved_file_gives_what_its_frame_gives(
    command, tiny, tiny_path, family, tmp_path, no_drawing
):
    rng, n = np.random.default_rng(0), 45
    frame = pd.DataFrame(
        {
            "@cmd()": np.where(rng.random(n) < 0.2, np.nan, rng.normal(size=n).round(3)),
            "Klasse": rng.choice(["<script>", "nö", "yes"], n),
            "stamp": 1.7e9 + rng.integers(13, size=n),
            "<i>empty": np.nan,
            "constant": 4,
            "town": [*rng.choice(["None", "NA", "Łódź"], n - 3), None, "once", "new"],
            "member": rng.random(n) < 0.5,
            "since": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(900, size=n), "D"),
            "$rate^": np.where(rng.random(n) < 0.1, np.inf, rng.random(n).round(2)),
        }
    )
    (files := tmp_path / "in").mkdir()
    text = frame.to_csv(sep=";", decimal=",", na_rep="?", index=False, lineterminator="\r\n")
    (files / "a.csv").write_text("Kunden;;;;;;;;\r\n\r\n" + text, encoding="utf-8-sig", newline="")
    frame.to_csv(files / "b.tsv", sep="\t", index=False, encoding="utf-16")
    frame.to_parquet(files / "c.parquet")
    frame.to_excel(files / "d.xlsx", index=False, startrow=1)
    options = ["--target", "klasse", "--donors", 1, "--model", tiny_path(family)]
    assert (
        command("self-repair", files, *options, "--task", "classification", "--out", tmp_path / "o")
        == 0
    )

    tables = dict.fromkeys("abcd", Table.from_frame(frame, "Klasse"))
    settings = self_repair.Settings(n_donors=1, n_resamples=10)
    expected = self_repair.run(
        tiny(family), tables, tmp_path / "p", settings, progress=False
    ).effects
    assert_same(pd.read_csv(tmp_path / "o/effects.csv")[["te", "de"]], expected[["te", "de"]], 1e-9)
    page = (tmp_path / "o/report.html").read_text(encoding="utf-8")
    assert page.count("&lt;i&gt;empty, constant") == 4
