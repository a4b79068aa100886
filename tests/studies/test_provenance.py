"""A piece is reused only if all that decides it is the same, and `run.json` says what that was."""

import hashlib
import json
import runpy
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import assert_same, disk_full_at, make_table

from hooked_tabular import HookedTabularTransformer, Table
from hooked_tabular.errors import InputError
from hooked_tabular.studies import jobs, layer_dynamics, provenance, self_repair
from hooked_tabular.studies.self_repair import study as self_repair_study
from hooked_tabular.studies.subjects import Subject
from hooked_tabular.system import checksums

pytestmark = [
    pytest.mark.usefixtures("no_drawing"),
    pytest.mark.filterwarnings("ignore:.*was written by other code"),
]
RELEASED = Path(__file__).with_name("written_by_0.1.0")
MODEL = Path(__file__).parents[1] / "system/stored_by_0.1.0/model"
TABLES = runpy.run_path(str(RELEASED / "write.py"))["tables"]
LENS = layer_dynamics.Settings(0, 2, 2)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the study in one folder, and returns how many tables it had to measure."""
    measured, measure = [], self_repair_study.measure_table

    def counting(*args, **options):
        measured.append(1)
        return measure(*args, **options)

    def run(tables=TABLES, model=MODEL):
        measured.clear()
        self_repair.run(model, tables, tmp_path, progress=False)
        return len(measured)

    monkeypatch.setattr(self_repair_study, "measure_table", counting)
    return run


def load():
    return HookedTabularTransformer.from_pretrained(MODEL, device="cpu")


def record(folder):
    return json.loads((folder / "run.json").read_text())


def contents(folder, pattern="*"):
    return {f.relative_to(folder): f.read_bytes() for f in folder.glob(pattern) if f.is_file()}


def test_the_record_says_what_produced_the_numbers(run, tmp_path):
    assert (run(model=load()), run(model=load())) == (2, 0)
    [producer] = record(tmp_path)["produced_by"]
    assert (producer["device"], producer["pieces"]) == ("cpu", ["squares", "cubes"])
    assert producer["code"].startswith(checksums.SOURCE_AT_IMPORT)
    assert producer["versions"]["torch"] == torch.__version__
    for name, digest in record(tmp_path)["files"].items():
        assert hashlib.sha256((tmp_path / name).read_bytes()).hexdigest() == digest
    assert not (tmp_path / "earlier").exists()


@pytest.mark.parametrize("key", ["code", "versions", "device", "matmul_precision"])
def test_another_environment_measures_again(run, tmp_path, monkeypatch, key):
    environment = provenance.environment
    with monkeypatch.context() as patch:
        patch.setattr(provenance, "environment", lambda d: environment(d) | {key: "other"})
        patch.setattr(jobs, "_check_code", lambda *args: None)
        run()
    assert record(tmp_path)["produced_by"][0][key] == "other"
    assert run() == 2
    assert record(tmp_path)["produced_by"][0][key] != "other"


def test_a_reused_piece_keeps_the_name_of_its_machine(run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(provenance, "cpu_name", lambda: "another processor")
        run()
    next(tmp_path.glob("pieces/*")).unlink()
    assert run() == 1
    processors = {producer["processor"] for producer in record(tmp_path)["produced_by"]}
    assert processors == {"another processor", provenance.cpu_name()}


def test_the_code_is_that_of_every_file(tmp_path, monkeypatch):
    (tmp_path / "families").mkdir()
    monkeypatch.setattr(checksums, "__file__", str(tmp_path / "system/checksums.py"))
    seen = set()
    for text in ("scale = 1", "scale = 2"):
        (tmp_path / "families/one.py").write_text(text)
        seen.add(checksums.of_source())
    assert len(seen) == 2


def test_a_worker_with_other_code_is_refused(monkeypatch):
    other = provenance.environment(torch.device("cpu")) | {"code": "other"}
    monkeypatch.setattr(jobs.cluster, "ask_each", lambda client, question: [other])
    with pytest.raises(InputError, match="A worker runs other code"):
        jobs.run([jobs.Job("a", Path(), 0, Subject.of(MODEL), print)], "a client", False)


def test_a_changed_module_measures_again_and_keeps_the_old_results(run, tmp_path):
    model = load()
    run(model=model)
    before, mlp = contents(tmp_path), model.blocks[0].mlp

    class Halved(type(mlp)):
        def branch(self, *args, **options):
            return super().branch(*args, **options) / 2

    mlp.__class__ = Halved
    assert run(model=model) == 2
    assert contents(tmp_path / "earlier/1") == before
    assert contents(tmp_path)[Path("effects.csv")] != before[Path("effects.csv")]


def test_a_class_from_a_notebook_is_known_by_its_methods():
    def hashed(factor):
        scope, model = {"__name__": "cell", "torch": torch}, load()
        exec(f"class Own(torch.nn.Module):\n def forward(self, x): return {factor} * x", scope)
        model.extra = scope["Own"]()
        return provenance.modules(model)

    assert hashed(2) == hashed(2) != hashed(3)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("int64", "category"),
        (pd.CategoricalDtype([0, 1, 5], True), pd.CategoricalDtype([5, 0, 1], True)),
    ],
    ids=["column type", "category order"],
)
def test_a_table_is_known_by_its_encoding(run, first, second):
    def tables(dtype):
        table = make_table(n_classes=2)
        x = pd.concat([table.X_context, table.X_test])
        x["code"] = pd.Series([0, 1, 5, 1, 0] * 5).astype(dtype)
        return TABLES | {"coded": Table(x[:20], table.y_context, x[20:], table.y_test)}

    run(tables(first))
    with pytest.raises(InputError, match="differs in its tables"):
        run(tables(second))


def test_a_damaged_piece_is_measured_again(run, tmp_path):
    run()
    before, (piece, other) = contents(tmp_path), tmp_path.glob("pieces/*")
    one_digit = piece.read_text().replace('"layer": [0', '"layer": [1')
    for damaged in ("{}", "[]", "", one_digit, other.read_text()):
        piece.write_text(damaged)
        assert run() == 1
        assert contents(tmp_path) == before


def test_a_damaged_or_stale_lens_is_fitted_again(tmp_path, monkeypatch):
    whole = layer_dynamics.run(MODEL, TABLES, tmp_path, LENS, progress=False).results
    [lens] = tmp_path.glob("pieces/*.safetensors")
    lens.write_bytes(lens.read_bytes()[:-500] + bytes(500))
    again = layer_dynamics.run(MODEL, TABLES, tmp_path, LENS, progress=False).results
    pd.testing.assert_frame_equal(again, whole, check_exact=True)
    monkeypatch.setattr(provenance, "_code", lambda: "other")
    layer_dynamics.run(MODEL, TABLES, tmp_path, LENS, progress=False)
    assert len(list(tmp_path.glob("pieces/*.safetensors"))) == 2


def test_a_damaged_record_is_refused_by_name(run, tmp_path):
    run()
    path = tmp_path / "run.json"
    for damaged in (path.read_text().replace('"seed": 0', '"seed": 1'), "{}", "\0" * 99):
        path.write_text(damaged)
        with pytest.raises(InputError, match=r"run\.json.*damaged.*delete its run\.json"):
            run()
    path.unlink()
    assert run() == 0


def test_a_full_disk_leaves_the_results_and_their_record(run, tmp_path, monkeypatch):
    run()
    before = contents(tmp_path)
    monkeypatch.setattr(provenance, "_code", lambda: "other")
    for n_bytes in (100, len(before[Path("report.html")]) - 1):  # in a piece, and in the report
        with pytest.raises(InputError, match="Cannot write to"), disk_full_at(n_bytes):
            run()
        assert contents(tmp_path) == before
    assert run() == 0


def test_the_users_own_files_and_edits_are_kept(run, tmp_path):
    run()
    (tmp_path / "notes.csv").write_text("mine")
    (tmp_path / "report.html").write_text("with my comments")
    run()
    assert (tmp_path / "notes.csv").read_text() == "mine"
    assert (tmp_path / "earlier/1/report.html").read_text() == "with my comments"


@pytest.mark.parametrize(
    ("name", "study", "settings", "file", "column"),
    [
        ("self-repair", self_repair, None, "effects.csv", "te"),
        ("layer-dynamics", layer_dynamics, LENS, "similarity.csv", "cosine"),
    ],
)
def test_a_folder_of_release_0_1_0_resumes(tmp_path, name, study, settings, file, column):
    """Its pieces do not say what computed them, so they are kept and not trusted."""
    old = shutil.copytree(RELEASED / name, tmp_path / "old")
    spoilt, missing = old.glob("pieces/*")
    spoilt.write_text(spoilt.read_text().replace("0.", "7."))
    missing.unlink()
    results, pieces = contents(old), contents(old, "pieces/*")
    with pytest.raises(InputError, match="differs in its tables"):
        study.run(MODEL, {"other": make_table()}, old, settings)

    with pytest.warns(UserWarning, match="written by other code.*earlier"):
        study.run(MODEL, TABLES, old, settings, progress=False)
    study.run(MODEL, TABLES, tmp_path / "fresh", settings, progress=False)
    assert contents(old, "*.csv") == contents(tmp_path / "fresh", "*.csv")
    assert_same(*(pd.read_csv(folder / file)[column] for folder in (old, RELEASED / name)), 1e-3)
    assert contents(old / "earlier/1") == results
    assert pieces.items() < contents(old, "pieces/*").items()
    assert record(old)["format_version"] == 2
