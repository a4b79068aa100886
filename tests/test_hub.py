"""Loading by name, through the real Hugging Face client and a stand-in hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

# The client reads its settings when it is imported, so it runs in a process of its own.
SCRIPT = """
import json, sys
from hooked_tabular import HookedTabularTransformer
from hooked_tabular.errors import CheckpointError
results = []
for name in sys.argv[1:]:
    try:
        results.append(HookedTabularTransformer.from_pretrained(name).weights_hash())
    except CheckpointError as error:
        results.append(str(error))
print(json.dumps(results))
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


def test_names_download_their_file_once_or_say_why_not(hub, tiny, tiny_path):
    files, downloads, load = hub
    served = {
        "tabpfn-v2-classifier": (
            "Prior-Labs/TabPFN-v2-clf",
            "tabpfn-v2-classifier.ckpt",
            "tabpfn-v2",
            "classification",
        ),
        "tabpfn-v2-regressor": (
            "Prior-Labs/TabPFN-v2-reg",
            "tabpfn-v2-regressor.ckpt",
            "tabpfn-v2",
            "regression",
        ),
    }
    for repo, file, family, task in served.values():
        files[f"/{repo}/resolve/main/{file}"] = tiny_path(family, task)

    *hashes, refusal = load(*served, *served, "tabpfn-v2-finetuned-classifier")

    assert hashes == 2 * [tiny(family, task).weights_hash() for *_, family, task in served.values()]
    assert sorted(downloads) == sorted(files)
    for part in ("finetuned-zk73skhh.ckpt", "Prior-Labs/TabPFN-v2-clf", "403", "local path"):
        assert part in refusal
