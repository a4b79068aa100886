"""OpenML tasks, through the real `openml` package and a stand-in server on loopback."""

import hashlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import openml
import pandas as pd
import pytest

from hooked_tabular import Table
from hooked_tabular.errors import InputError, MissingPackageError
from hooked_tabular.studies import self_repair

N_ROWS = 90
SPARSE = 9
"""The task whose dataset is sparse ARFF."""
TASK = """<oml:task xmlns:oml="http://openml.org/openml"><oml:task_id>{id}</oml:task_id>
<oml:task_type_id>1</oml:task_type_id><oml:task_type>Supervised Classification</oml:task_type>
<oml:input name="source_data"><oml:data_set><oml:data_set_id>{id}</oml:data_set_id>
<oml:target_feature>paid</oml:target_feature></oml:data_set></oml:input>
<oml:input name="estimation_procedure"><oml:estimation_procedure>
<oml:type>crossvalidation</oml:type>
<oml:data_splits_url>{url}/splits/{id}</oml:data_splits_url>
<oml:parameter name="number_repeats">1</oml:parameter>
<oml:parameter name="number_folds">3</oml:parameter>
</oml:estimation_procedure></oml:input></oml:task>"""
DATASET = """<oml:data_set_description xmlns:oml="http://openml.org/openml"><oml:id>{id}</oml:id>
<oml:name>loans</oml:name><oml:version>1</oml:version><oml:format>{format}</oml:format>
<oml:url>{url}/arff/{id}</oml:url><oml:md5_checksum>{md5}</oml:md5_checksum>
<oml:row_id_attribute>serial</oml:row_id_attribute></oml:data_set_description>"""
FEATURE = """<oml:feature><oml:index>{}</oml:index><oml:name>{}</oml:name>
<oml:data_type>{}</oml:data_type>{}<oml:number_of_missing_values>0</oml:number_of_missing_values>
</oml:feature>"""
COLUMNS = {"serial": [], "paid": ["no", "yes"], "income": [], "branch": ["3", "10", "20"]}


def rows_of(task_id):
    rng = np.random.default_rng(task_id)
    income = rng.normal(size=N_ROWS).round(3)
    branch = rng.choice(["3", "10", "20", "?"], N_ROWS)
    paid = np.where(income > 0, "yes", "no")
    return pd.DataFrame({"serial": range(N_ROWS), "paid": paid, "income": income, "branch": branch})


def page(kind, task_id, url):
    kinds = {n: f"{{{','.join(values)}}}" if values else "NUMERIC" for n, values in COLUMNS.items()}
    header = "".join(f"@ATTRIBUTE {name} {kind}\n" for name, kind in kinds.items())
    data, form = rows_of(task_id).to_csv(index=False, header=False), "ARFF"
    if task_id == SPARSE:  # a zero, and a column's first category, are left out
        rows = (enumerate(line.split(",")) for line in data.splitlines())
        cells = ((f"{i} {cell}" for i, cell in row if cell not in ("0", "no")) for row in rows)
        data, form = "".join(f"{{{','.join(row)}}}\n" for row in cells), "Sparse_ARFF"
    arff = f"@RELATION loans\n{header}@DATA\n{data}"
    digest = hashlib.md5(arff.encode()).hexdigest()
    splits = "@RELATION splits\n@ATTRIBUTE type {TRAIN,TEST}\n"
    splits += "".join(f"@ATTRIBUTE {name} NUMERIC\n" for name in ("rowid", "repeat", "fold"))
    splits += "@DATA\n" + "".join(
        f"{'TEST' if row % 3 == fold else 'TRAIN'},{row},0,{fold}\n"
        for fold in range(3)
        for row in range(N_ROWS)
    )
    features = "".join(
        FEATURE.format(
            i,
            name,
            "nominal" if values else "numeric",
            "".join(f"<oml:nominal_value>{value}</oml:nominal_value>" for value in values),
        )
        for i, (name, values) in enumerate(COLUMNS.items())
    )
    return {
        "task": TASK.format(id=task_id, url=url),
        "data": DATASET.format(id=task_id, url=url, md5=digest, format=form),
        "features": f'<oml:data_features xmlns:oml="x">{features}</oml:data_features>',
        "arff": arff,
        "splits": splits,
    }[kind]


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Yields the ids that it does not have, and the paths that were asked for."""
    absent, asked = {1}, []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            *_, kind, task_id = self.path.split("?")[0].split("/")
            content = page(kind, int(task_id), url)
            if int(task_id) in absent:
                content = "<oml:error xmlns:oml='x'><oml:code>151</oml:code>"
                content += "<oml:message>Unknown task</oml:message></oml:error>"
            self.send_response(412 if int(task_id) in absent else 200)
            self.end_headers()
            self.wfile.write(content.encode())

        def log_message(self, *args):
            pass

    httpd = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    url = f"http://127.0.0.1:{httpd.server_port}"
    threading.Thread(target=httpd.serve_forever, daemon=True).start()
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(openml.config, "server", f"{url}/api/v1/xml")
    monkeypatch.setattr(openml.config, "_root_cache_directory", tmp_path / "cache")
    monkeypatch.setattr(openml.config, "connection_n_retries", 1)
    yield absent, asked
    httpd.shutdown()
    httpd.server_close()


@pytest.mark.parametrize("task_id", [7, SPARSE])
def test_a_task_keeps_its_own_split(server, tiny, task_id):
    table, rows = Table.from_openml(task_id, fold=1), rows_of(task_id)
    assert list(table.X_test.index) == list(range(1, N_ROWS, 3))
    assert list(table.X_context.index) == [row for row in range(N_ROWS) if row % 3 != 1]
    assert list(table.y_test) == list(rows["paid"][1::3])
    assert table.columns == ("income", "branch")
    assert table.X_test["branch"].isna().sum() == (rows["branch"][1::3] == "?").sum()
    assert tiny().encode(table).categorical == (1,)
    assert set(tiny().predict(table)) <= {"no", "yes"}

    _, asked = server
    asked.clear()
    Table.from_openml(task_id)
    assert not asked


def test_each_part_is_sampled_as_the_paper_did(server):
    table = Table.from_openml(7, n_context=40, n_test=30)
    train = np.array([row for row in range(N_ROWS) if row % 3])
    picks = np.random.RandomState(0).choice(len(train), 40, replace=False)
    assert list(table.row_ids) == [*train[picks], *range(0, N_ROWS, 3)]


def test_errors_name_their_cause(server, monkeypatch):
    with pytest.raises(InputError, match="OpenML task 1:.*Unknown task"):
        Table.from_openml(1)
    with pytest.raises(InputError, match="Fold 5 not known"):
        Table.from_openml(7, fold=5)
    monkeypatch.setitem(sys.modules, "openml", None)
    with pytest.raises(MissingPackageError, match='pip install "openml"'):
        Table.from_openml(7)


def test_tabarena_runs_the_papers_tasks(server, command, tiny_path, tmp_path, no_drawing):
    server[0].add(363671)
    options = ["--model", tiny_path(), "--out", tmp_path / "out"]
    assert "without openml-363671" in command("self-repair", "--tabarena", *options)
    record = json.loads((tmp_path / "out/run.json").read_text())
    assert len(set(self_repair.TABARENA_TASKS)) == 15
    assert [len(donors) for donors in record["donors"].values()] == [8] * 14
