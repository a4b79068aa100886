"""A study loses nothing to a kill, a bad table or a lost worker."""

import json
import os
import signal
import subprocess
import sys
import threading
import time

import pandas as pd
import psutil
import pytest
from helpers import make_table

from hooked_tabular import Table
from hooked_tabular.errors import ColumnsWarning, InputError, LeftOutWarning
from hooked_tabular.studies import chance, cluster, layer_dynamics, looking_glass, self_repair
from hooked_tabular.system import memory

QUICK = self_repair.Settings(n_donors=2, n_resamples=50)
RESULTS = ("effects.csv", "effects_by_donor.csv", "shares.csv", "fits.csv", "report.html")


def make_tables(n=5, n_context=20):
    return {f"t{i}": make_table(n_context, 8, 2 + i, n_classes=2, seed=i) for i in range(n)}


def write_files(folder, tables):
    folder.mkdir()
    for name, table in tables.items():
        table.X_context.assign(y=table.y_context).to_csv(folder / f"{name}.csv", index=False)
    return folder


def results(folder):
    return [(folder / name).read_bytes() for name in RESULTS]


def pieces(folder):
    return {file: file.stat().st_mtime_ns for file in folder.glob("**/pieces/*.json")}


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_a_killed_study_resumes_to_the_same_result(command, tmp_path):
    arguments = ["self-repair", write_files(tmp_path / "in", make_tables(6, 150)), "--donors", "2"]
    start = [sys.executable, "-m", "hooked_tabular", *arguments, "--out", tmp_path / "broken"]
    with subprocess.Popen(start, env=os.environ | {"OMP_NUM_THREADS": "1"}) as study:
        wait_for(lambda: len(pieces(tmp_path / "broken")) >= 2)
        study.kill()
    before = pieces(tmp_path / "broken")
    assert 2 <= len(before) < 6

    assert command(*arguments, "--out", tmp_path / "broken") == 0
    assert command(*arguments, "--out", tmp_path / "whole") == 0
    assert results(tmp_path / "broken") == results(tmp_path / "whole")
    assert before.items() < pieces(tmp_path / "broken").items()


def test_the_other_studies_resume_too(tiny, tmp_path, no_drawing):
    model, tables = tiny(task="regression"), make_tables(2)
    dynamics = layer_dynamics.Settings(lens_tables=2, lens_steps=2)
    glass = looking_glass.Settings(n_seeds=1, n_context=100, n_test=100, max_probe_depth=1)
    for folder, run in {
        tmp_path / "a": lambda out: layer_dynamics.run(model, tables, out, dynamics, None, False),
        tmp_path / "b": lambda out: looking_glass.run(model, out, glass, None, False),
    }.items():
        whole = run(folder).results
        damaged, *kept = pieces(folder).items()
        damaged[0].write_text('{"lines": [')
        pd.testing.assert_frame_equal(run(folder).results, whole, check_exact=True)
        assert set(kept) < pieces(folder).items()


def test_a_bad_file_is_named_and_can_be_mended(command, tmp_path, capsys):
    files = write_files(tmp_path / "in", make_tables(4, 40))
    good = (files / "t1.csv").read_text()
    (files / "t1.csv").write_text(good.replace("\n", "\n<b>,", 1))
    (files / "~$t2.xlsx").write_text("a lock file")
    arguments = ["self-repair", files, "--donors", 2, "--out"]

    assert "without t1" in command(*arguments, tmp_path / "out")
    assert "Left out t1: Line 2 has 5 cells" in capsys.readouterr().err
    assert "<b>t1</b>: Line 2 has 5 cells" in (tmp_path / "out/report.html").read_text("utf-8")
    assert set(pd.read_csv(tmp_path / "out/effects.csv")["table"]) == {"t0", "t2", "t3"}

    (files / "t1.csv").write_text(good)
    assert command(*arguments, tmp_path / "out") == command(*arguments, tmp_path / "whole") == 0
    assert results(tmp_path / "out") == results(tmp_path / "whole")

    (files / "t3.csv").write_text("")  # what was measured is not given up for a broken file
    assert "differs in its tables" in command(*arguments, tmp_path / "out")
    assert results(tmp_path / "out") == results(tmp_path / "whole")


def test_a_table_that_fails_or_cannot_fit_sinks_no_other(tiny, tmp_path, monkeypatch, no_drawing):
    tables = make_tables(3) | {"huge": make_table(4000, 8, 100, n_classes=2)}
    monkeypatch.setattr(memory, "available_bytes", lambda device: 7 * 10**7)
    assess = chance.assess
    monkeypatch.setattr(
        chance, "assess", lambda m, x, *a: assess(m, x, *a) if x.x.shape[2] > 2 else 1 / 0
    )
    with pytest.warns(LeftOutWarning):
        study = self_repair.run(tiny(), tables, tmp_path, QUICK, progress=False)
    assert set(study.effects["table"]) == {"t1", "t2"}
    assert "ZeroDivisionError" in study.left_out["t0"]
    assert "GB" in study.left_out["huge"]

    monkeypatch.setattr(chance, "assess", assess)  # a failure is not stored, so it is tried again
    with pytest.warns(LeftOutWarning):
        assert list(self_repair.run(tiny(), tables, tmp_path, QUICK).left_out) == ["huge"]


def test_each_file_finds_its_own_target_and_task(command, tmp_path, no_drawing):
    files = write_files(tmp_path / "in", make_tables(2, 40))
    frame = pd.read_csv(files / "t0.csv")
    frame.rename(columns={"y": "Label"}).iloc[:, ::-1].to_parquet(files / "other.parquet")
    frame.assign(y=frame["c0"] * 2).to_excel(files / "prices.xlsx", index=False)
    options = ["--target", "y", "--target", "label", "--donors", 1, "--out", tmp_path / "out"]
    assert "without prices" in command("self-repair", files, *options)
    record = json.loads((tmp_path / "out/run.json").read_text())
    assert list(record["donors"]) == ["other", "t0", "t1"]
    assert "a quantity" in record["left_out"]["prices"]
    assert "No file has" in command("self-repair", files, "--categorical", "town", *options)


def test_models_are_compared_on_the_same_tables(tiny, tiny_path, tmp_path):
    many = make_table(60, 8, n_classes=12)  # too many classes for the first model only
    tables = make_tables(4) | {
        "many": Table(many.X_context, many.y_context, many.X_context, many.y_context)
    }
    models = {"<v2> $a^": tiny(), "=v3": tiny_path("tabpfn-v3")}
    with pytest.warns(LeftOutWarning, match="many: <v2>.*12 classes"):
        both = self_repair.compare(models, tables, tmp_path / "both", QUICK, progress=False)
    alone = self_repair.run(
        tiny("tabpfn-v3"), make_tables(4), tmp_path / "alone", QUICK, None, False
    )
    pd.testing.assert_frame_equal(both.studies["=v3"].effects, alone.effects)
    assert set(pd.read_csv(tmp_path / "both/effects.csv")["model"]) == {"<v2> $a^", "'=v3"}
    page = both.report.read_text(encoding="utf-8")
    assert "<v2>" not in page
    assert all(f'href="{s.report.parent.name}/report.html"' in page for s in both.studies.values())
    assert list(both.left_out) == ["many"]
    with pytest.raises(InputError, match="differs in its models"):
        self_repair.compare({"=v3": tiny()}, make_tables(4), tmp_path / "both", QUICK)


def test_a_cluster_that_loses_a_worker_gives_the_serial_result(tiny, tiny_path, tmp_path):
    models = {"sent": tiny("tabpfn-v2.5"), "loaded": tiny_path("tabicl-v2")}
    tables = make_tables(6, 300)
    self_repair.compare(models, tables, tmp_path / "serial", QUICK, progress=False)

    with cluster.connect(workers=2) as client:
        pids = client.run(os.getpid)
        listening = [
            connection.laddr.ip
            for process in (psutil.Process(), *map(psutil.Process, pids.values()))
            for connection in process.net_connections()
            if connection.status == "LISTEN"
        ]

        def kill_a_busy_worker():
            wait_for(lambda: pieces(tmp_path / "dask"))
            busy = next(worker for worker, tasks in client.processing().items() if tasks)
            os.kill(pids[busy], signal.SIGKILL)

        killer = threading.Thread(target=kill_a_busy_worker)
        killer.start()
        both = self_repair.compare(models, tables, tmp_path / "dask", QUICK, False, client)
        killer.join()
        assert sum(map(psutil.pid_exists, pids.values())) == 1

    assert set(listening) == {"127.0.0.1"}
    assert not both.left_out
    for name in models:
        assert results(tmp_path / f"dask/model-{name}") == results(
            tmp_path / f"serial/model-{name}"
        )


def test_a_local_worker_gets_its_share_of_the_threads(monkeypatch):
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    monkeypatch.setattr("torch.get_num_threads", lambda: 6)
    with cluster.connect(workers=1) as client:
        [pid] = client.run(os.getpid).values()
        at_its_start = psutil.Process(pid).environ()
    assert at_its_start["OMP_NUM_THREADS"] == at_its_start["MKL_NUM_THREADS"] == "6"
    assert "MKL_NUM_THREADS" not in os.environ


def test_the_command_takes_a_scheduler_and_several_models(command, tiny_path, tmp_path, no_drawing):
    files = write_files(tmp_path / "in", make_tables(2, 40))
    arguments = ["self-repair", files, "--model", "mini-classifier", "--model", tiny_path()]
    with cluster.connect(workers=1) as client:
        address = client.scheduler.address
        assert command(*arguments, "--scheduler", address, "--out", tmp_path / "a") == 0
        dynamics = ["layer-dynamics", files, "--lens-tables", 1, "--model", tiny_path()]
        assert command(*dynamics, "--scheduler", address, "--out", tmp_path / "b") == 0
        assert "not both" in command(
            *arguments, "--scheduler", address, "--workers", 1, "--out", tmp_path
        )
    assert pd.read_csv(tmp_path / "a/effects.csv").groupby("model")["layer"].max().tolist() == [
        5,
        2,
    ]


def test_a_doubtful_column_is_named_once_with_its_table(tiny, tmp_path):
    tables = make_tables(2)
    old = tables["t1"]
    context, test = old.X_context.assign(copy=old.y_context), old.X_test.assign(copy=old.y_test)
    tables["t1"] = Table(context, old.y_context, test, old.y_test)
    with pytest.warns(ColumnsWarning) as caught:
        self_repair.run(tiny("tabpfn-v2"), tables, tmp_path, QUICK)
    [message] = [str(one.message) for one in caught if one.category is ColumnsWarning]
    assert message.startswith("Table 't1': Kept, but they look like copies of the target: 'copy'")
