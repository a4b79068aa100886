"""Loading by name, through the real Hugging Face client and a stand-in hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from hooked_tabular.model.loading.registry import BUNDLED_NAMES, HASHES, MODELS, REVISIONS, task_of

# The client reads its settings when it is imported, so it runs in a process of its own.
SCRIPT = """
import json, sys
from dataclasses import replace
from hooked_tabular import HookedTabularTransformer
from hooked_tabular.errors import CheckpointError
from hooked_tabular.model.loading.hub import is_cached
from hooked_tabular.model.loading.registry import MODELS
for name, sha256 in json.loads(sys.argv[1]).items():
    MODELS[name] = replace(MODELS[name], sha256=sha256)
results = []
for name in sys.argv[2:]:
    try:
        results.append(HookedTabularTransformer.from_pretrained(name).weights_hash())
    except CheckpointError as error:
        results.append(str(error))
print(json.dumps([results, [name for name in MODELS if is_cached(MODELS[name])]]))
"""


@pytest.fixture
def hub(tmp_path):
    files, downloads = {}, []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            content = files[self.path].read_bytes() if self.path in files else b""
            revision = self.path.partition("/resolve/")[2].partition("/")[0]
            if content or revision == "main":
                self.send_response(200 if content else 403)
                self.send_header("X-Repo-Commit", "a" * 40 if revision == "main" else revision)
            else:
                self.send_response(404)
                self.send_header("X-Error-Code", "RevisionNotFound")
            self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def do_GET(self):
            if content := self.do_HEAD():
                downloads.append(self.path)
                self.wfile.write(content)

        def log_message(self, *args):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))} | {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path / "hub"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "NO_PROXY": "127.0.0.1",
    }

    def load(names, hashes):
        command = [sys.executable, "-c", SCRIPT, json.dumps(hashes), *names]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return *json.loads(done.stdout), done.stderr

    yield files, downloads, load
    server.shutdown()
    server.server_close()


SERVED = {
    "tabpfn-v2-classifier": ("tabpfn-v2", "Prior-Labs/TabPFN-v2-clf", "tabpfn-v2-classifier.ckpt"),
    "tabpfn-v2-regressor": ("tabpfn-v2", "Prior-Labs/TabPFN-v2-reg", "tabpfn-v2-regressor.ckpt"),
    "limix-2m-classifier": ("limix-2m", "stable-ai/LimiX-2M", "LimiX-2M.ckpt"),
    "limix-2m-regressor": ("limix-2m", "stable-ai/LimiX-2M", "LimiX-2M.ckpt"),
    "limix-1-2m-regressor": ("limix-2m", "stable-ai/LimiX-1_2M", "LimiX-1_2M.ckpt"),
    "tabfm-1.1-regressor": ("tabfm", "google/tabfm-1.1.0-pytorch", "regression/model.safetensors"),
    "mitra-regressor": ("mitra", "autogluon/mitra-regressor", "model.safetensors"),
    "tabicl-v2-classifier": ("tabicl-v2", "jingang/TabICL", "tabicl-classifier-v2-20260212.ckpt"),
    "tabfm-1.0-regressor": ("tabfm", "google/tabfm-1.0.0-pytorch", "regression/model.safetensors"),
}
REVISION_GONE = ("tabicl-v2-classifier", "tabfm-1.1-regressor")  # with a hash, and without
REPLACED = "limix-1-16m-classifier"


def test_names_download_their_files_once_or_say_why_not(hub, tiny, tiny_path):
    files, downloads, load = hub
    pins = {}
    served = SERVED | {REPLACED: ("limix-16m", "stable-ai/LimiX-1_16M", "LimiX-1_16M.ckpt")}
    for name, (family, repo, file) in served.items():
        revision = "main" if name in REVISION_GONE else MODELS[name].revision or "main"
        url = f"/{repo}/resolve/{revision}/{file}"
        path = files.get(url, tiny_path(family, task_of(name)))
        if MODELS[name].sha256 and name != REPLACED:
            pins[name] = hashlib.sha256(path.read_bytes()).hexdigest()
        files[url] = path
        if file.endswith(".safetensors"):
            files[url.replace(path.name, "config.json")] = path.with_name("config.json")

    names = [*SERVED, *SERVED, REPLACED, "tabpfn-v2-finetuned-classifier"]
    (*hashes, replaced, refusal), cached, warned = load(names, pins)

    assert hashes == 2 * [tiny(SERVED[name][0], task_of(name)).weights_hash() for name in SERVED]
    assert sorted(downloads) == sorted(files)
    sharing = {"limix-1-2m-classifier", "limix-1-16m-regressor"}
    assert set(cached) == {*BUNDLED_NAMES, *served, *sharing}
    assert "LimiX-1_16M.ckpt is not the file that this name stands for" in replaced
    assert "tabfm-1.1.0-pytorch could not be downloaded" in warned
    assert "TabICL could not be downloaded" not in warned
    for part in ("finetuned-zk73skhh.ckpt", "Prior-Labs/TabPFN-v2-clf", "403", "local path"):
        assert part in refusal


def test_each_pin_belongs_to_one_file_or_repository():
    for pins, field in ((HASHES, "weights"), (REVISIONS, "repo")):
        for start in pins:
            matched = {getattr(s, field) for name, s in MODELS.items() if name.startswith(start)}
            assert len(matched) == 1, start
