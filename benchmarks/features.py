"""Seconds for each feature on a small, a tall and a wide table, with mini-classifier.

Commands run as processes of their own, so their times include starting Python and torch.
"""

import argparse
import io
import subprocess
import sys
from collections.abc import Callable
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
    return {
        "predict": lambda: model.predict(table),
        "encode": lambda: model.encode(table),
        "index the cache": lambda: cache["z", 2, "sample_attn"] + cache["z", 3, "sample_attn"],
        "logit lens": lambda: ht.lens.logit_lens(model, table),
        "probe": lambda: ht.probes.probe(model, table, table.y_test, progress=False),
        "attended rows": lambda: ht.attention.attended_rows(model, table),
        "direct attribution": lambda: ht.attribution.direct_attribution(model, table),
        "causal effects": lambda: ht.effects.causal_effects(model, table, progress=False),
        "path patching": lambda: ht.patching.path_patch(
            model, table, corrupt, "sample_attn.hook_z", by=("layer", "head"), progress=False
        ),
        "plot": lambda: draw(ht.plots.attention(columns)),
        "inspect": lambda: ht.inspect(model, table),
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


def commands(folder: Path, size: str) -> Work:
    n_context, n_test, n_columns = SIZES[size]
    mixed_frame(n_context + n_test, n_columns).to_csv(folder / "t.csv", index=False)
    table = folder / "t.csv", "--n-context", n_context, "--n-test", n_test

    def run(*arguments: object) -> None:
        line = [sys.executable, "-m", "hooked_tabular", *map(str, arguments)]
        subprocess.run(line, check=True, capture_output=True)

    return {"--help": lambda: run("--help")} | {
        name: lambda name=name: run(name, *table, "--out", mkdtemp(dir=folder))
        for name in ("inspect", "self-repair", "layer-dynamics")
    }


GROUPS = {"python": in_python, "files": files, "commands": commands}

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
