"""Seconds for each feature on a small, a tall and a wide table, with mini-classifier.

Commands run as processes of their own, so their times include starting Python and torch.
"""

import argparse
import io
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from measure import machine, measure

import hooked_tabular as ht

SIZES = {"small": (100, 50, 5), "tall": (4000, 1000, 6), "wide": (200, 100, 300)}
FILE_SIZES = {"small": (150, 5), "tall": (100_000, 20), "wide": (1500, 2000)}

Work = dict[str, Callable[[], object]]


def mixed_frame(n_rows: int, n_columns: int) -> pd.DataFrame:
    """Every fifth column holds words, and a twentieth of the cells are missing."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n_rows, n_columns)).round(4)
    words = np.array(["low", "middle", "high"])
    columns = {
        f"column {j}": words[np.digitize(cells, [-0.5, 0.5])] if j % 5 == 4 else cells
        for j, cells in enumerate(x.T)
    }
    frame = pd.DataFrame(columns).mask(rng.random(x.shape) < 0.05)
    return frame.assign(target=x[:, 0] + x[:, 1] * x[:, 2] > 0)


def draw(figure: Figure) -> None:
    figure.savefig(io.BytesIO())


def in_python(folder: Path, size: str) -> Work:
    n_context, n_test, n_columns = SIZES[size]
    model = ht.HookedTabularTransformer.from_pretrained("mini-classifier", device="cpu")
    table = ht.Table.from_frame(mixed_frame(n_context + n_test, n_columns), None, n_context)
    corrupt = ht.corruptions.shuffle_column(table, "column 0", rows="test")
    cache = model.run_with_cache(table)[1]
    columns = ht.attention.column_attention(model, table)
    pair, quiet = (model, table, corrupt), {"progress": False}
    heads, site = ("sample_attn.hook_z", ("layer", "head")), "blocks.3.hook_resid_post"
    fitted, row = model.with_context(table), table.X_test.index[:1]
    dictionary = ht.sae.train(model, table, site, n_latents=64, k=4, steps=200, **quiet)
    return {
        "predict": lambda: model.predict(table),
        "with_context's predict": lambda: fitted.predict(table.X_test),
        "encode": lambda: model.encode(table),
        "index the cache": lambda: cache["z", 2, "sample_attn"] + cache["z", 3, "sample_attn"],
        "logit lens": lambda: ht.lens.logit_lens(model, table),
        "probe": lambda: ht.probes.probe(model, table, table.y_test, progress=False),
        "attended rows": lambda: ht.attention.attended_rows(model, table),
        "direct attribution": lambda: ht.attribution.direct_attribution(model, table),
        "causal effects": lambda: ht.effects.causal_effects(model, table, progress=False),
        "head patching": lambda: ht.patching.activation_patch(*pair, *heads, **quiet),
        "path patching": lambda: ht.patching.path_patch(*pair, heads[0], by=heads[1], **quiet),
        "attribution patching": lambda: ht.patching.attribution_patch(*pair, *heads),
        "influence of rows": lambda: ht.influence.rows(model, table, **quiet),
        "Shapley values of a row": lambda: ht.influence.columns(model, table, rows=row, **quiet),
        "circuit, integrated": lambda: ht.circuits.find(*pair, method="integrated", **quiet),
        "head scores": lambda: ht.circuits.head_scores(model, table, **quiet),
        "representations": lambda: ht.representations.measure(model, table),
        "train a dictionary": lambda: ht.sae.train(
            model, table, site, n_latents=64, k=4, steps=200, **quiet
        ),
        "evaluate it": lambda: ht.sae.evaluate(model, dictionary, table, held_out=False, **quiet),
        "describe it": lambda: ht.sae.describe(model, dictionary, table, **quiet),
        "plot": lambda: draw(ht.plots.attention(columns)),
        "inspect": lambda: ht.inspect(model, table, **quiet),
    }


def files(folder: Path, size: str) -> Work:
    frame = mixed_frame(*FILE_SIZES[size])
    model = ht.HookedTabularTransformer.from_pretrained("mini-classifier", device="cpu")
    frame.to_csv(folder / "t.csv", index=False)
    frame.to_parquet(folder / "t.parquet")
    frame.iloc[: len(frame) // 5].to_excel(folder / "t.xlsx", index=False)
    return {
        "read CSV": lambda: ht.Table.from_file(folder / "t.csv"),
        "  pandas.read_csv": lambda: pd.read_csv(folder / "t.csv"),
        "read Parquet": lambda: ht.Table.from_file(folder / "t.parquet"),
        "read xlsx, a fifth": lambda: ht.Table.from_file(folder / "t.xlsx"),
        "encode every row": lambda: model.encode(ht.Table.from_frame(frame, None, len(frame) - 50)),
    }


def run(*arguments: object) -> None:
    line = [sys.executable, "-m", "hooked_tabular", *map(str, arguments)]
    subprocess.run(line, check=True, capture_output=True)


def commands(folder: Path, size: str) -> Work:
    n_context, n_test, n_columns = SIZES[size]
    mixed_frame(n_context + n_test, n_columns).to_csv(folder / "t.csv", index=False)
    table = folder / "t.csv", "--n-context", n_context, "--n-test", n_test

    return {
        name: lambda name=name: run(name, *table, "--out", Path(mkdtemp(dir=folder), "out"))
        for name in ("inspect", "influence", "self-repair", "layer-dynamics")
    }


def without_a_table(folder: Path, size: str) -> Work:
    """They bring their own tables, so they have one size."""
    lines = {
        "--help": ["--help"],
        "models": ["models"],
        "verify": ["verify", "mini-classifier"],
        "check": ["check", "mini-classifier"],
        "looking-glass": ["looking-glass", "--out", folder / "study"],
    }
    return {name: partial(run, *line) for name, line in lines.items() if size == "small"}


GROUPS = {"python": in_python, "files": files, "commands": commands, "others": without_a_table}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=list(GROUPS))
    print(machine())
    for group in parser.parse_args().groups:
        seconds = {}
        for size in SIZES:
            with TemporaryDirectory() as folder:
                work = GROUPS[group](Path(folder), size)
                seconds[size] = {
                    name: measure(call, 3 if "csv" in name.lower() else 1).seconds
                    for name, call in work.items()
                }
        results = pd.DataFrame(seconds)
        if group == "files":
            results.loc["CSV over pandas"] = (
                results.loc["read CSV"] / results.loc["  pandas.read_csv"]
            )
        print(f"\n{group}\n{results.round(3)}", flush=True)
