"""Loading by name, through the real Hugging Face client and a stand-in hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from hooked_tabular.model.loading.registry import BUNDLED_NAMES, task_of

# The client reads its settings when it is imported, so it runs in a process of its own.
SCRIPT = """
import json, sys
from hooked_tabular import HookedTabularTransformer
from hooked_tabular.errors import CheckpointError
from hooked_tabular.model.loading.hub import is_cached
from hooked_tabular.model.loading.registry import MODELS
results = []
for name in sys.argv[1:]:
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
            self.send_response(200 if content else 403)
            self.send_header("X-Repo-Commit", "a" * 40)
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

    def load(*names):
        command = [sys.executable, "-c", SCRIPT, *names]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    yield files, downloads, load
    server.shutdown()
    server.server_close()


SERVED = {
    "tabpfn-v2-classifier": ("tabpfn-v2", "Prior-Labs/TabPFN-v2-clf", "tabpfn-v2-classifier.ckpt"),
    "tabpfn-v2-regressor": ("tabpfn-v2", "Prior-Labs/TabPFN-v2-reg", "tabpfn-v2-regressor.ckpt"),
    "limix-2m-classifier": ("limix-2m", "stable-ai/LimiX-2M", "LimiX-2M.ckpt"),
    "limix-2m-regressor": ("limix-2m", "stable-ai/LimiX-2M", "LimiX-2M.ckpt"),
    "mitra-regressor": ("mitra", "autogluon/mitra-regressor", "model.safetensors"),
    "tabicl-v2-classifier": ("tabicl-v2", "jingang/TabICL", "tabicl-classifier-v2-20260212.ckpt"),
    "tabfm-1.0-regressor": ("tabfm", "google/tabfm-1.0.0-pytorch", "regression/model.safetensors"),
}


def test_names_download_their_files_once_or_say_why_not(hub, tiny, tiny_path):
    files, downloads, load = hub
    for name, (family, repo, file) in SERVED.items():
        url, path = f"/{repo}/resolve/main/{file}", tiny_path(family, task_of(name))
        files[url] = path
        if file.endswith(".safetensors"):
            files[url.replace(path.name, "config.json")] = path.with_name("config.json")

    (*hashes, refusal), cached = load(*SERVED, *SERVED, "tabpfn-v2-finetuned-classifier")

    assert hashes == 2 * [tiny(SERVED[name][0], task_of(name)).weights_hash() for name in SERVED]
    assert sorted(downloads) == sorted(files)
    assert set(cached) == {*BUNDLED_NAMES, *SERVED}
    for part in ("finetuned-zk73skhh.ckpt", "Prior-Labs/TabPFN-v2-clf", "403", "local path"):
        assert part in refusal
