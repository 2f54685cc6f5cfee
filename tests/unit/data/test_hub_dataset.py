"""Loading GLUE from a mock hub on the loopback interface: errors, retries and the cache."""

import hashlib
import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from support.glue_files import FIRST_TEXTS, SECOND_TEXTS, write_hub_copy


class DatasetRequestHandler(BaseHTTPRequestHandler):
    """Serves `server.files` as the dataset nyu-mll/glue. The client's token selects a failure."""

    COMMIT = "a" * 40

    def build_entry(self, name):
        if name not in self.server.files:
            return {"type": "directory", "path": name, "oid": self.COMMIT, "size": 0}
        return {"type": "file", "path": name, "oid": self.COMMIT, "size": len(self.server.files[name])}

    def build_body(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        api, relative_path = "/api/datasets/nyu-mll/glue", path.partition(self.COMMIT)[2].strip("/")
        if path.startswith("/datasets/nyu-mll/glue/resolve/"):
            return files.get(relative_path)
        if path.startswith(f"{api}/tree/"):
            names = {*files, *(name.split("/")[0] for name in files)}
            return json.dumps(
                [self.build_entry(name) for name in names if name.rpartition("/")[0] == relative_path]
            ).encode()
        if path.startswith(f"{api}/paths-info/"):
            request_body = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            return json.dumps([self.build_entry(name) for name in files if name in request_body]).encode()
        return json.dumps({"id": "nyu-mll/glue", "sha": self.COMMIT}).encode() if path.startswith(api) else None

    def do_GET(self):
        body = self.build_body()
        status = 404 if body is None else 200
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        self.server.requests.append(token)
        request_number = self.server.requests.count(token)
        if token == "forbidden" or (token == "gated" and "/resolve/" in self.path):
            body, status = b"", 403
        elif token == f"unavailable-at-{request_number}" or token == "unavailable":
            body, status = b"", 503
        self.send_response(status)
        if status == 403:
            self.send_header("X-Error-Message", "Access is restricted")
        self.send_header("X-Repo-Commit", self.COMMIT)
        if body is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body or b"")

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


# The libraries read their endpoint and their cache directory on import, so this needs a separate process.
HUB_CLIENT_SCRIPT = """
import json, os, shutil, sys
from huggingface_hub import HfFileSystem, constants
from dist_glue.data import hub
from dist_glue.data.glue import GlueSource
from dist_glue.data.tasks import GLUE
from dist_glue.errors import UserError

hub.RETRY_DELAYS_SECONDS = (0, 0)
results, defaults = {}, (constants.ENDPOINT, hub.TIMEOUT_SECONDS)
for case in sys.argv[2:]:
    os.environ["HF_TOKEN"] = case
    constants.ENDPOINT, hub.TIMEOUT_SECONDS = (sys.argv[1], 0.1) if case.startswith("timeout") else defaults
    if not case.endswith("-cached"):
        shutil.rmtree(os.environ["HF_HOME"], ignore_errors=True)
        HfFileSystem.clear_instance_cache()
    source = "someone/else" if case == "unknown" else "nyu-mll/glue"
    try:
        rows = GlueSource(source).load_examples(GLUE["mnli"], "dev")
        results[case] = [rows.texts, rows.labels.tolist()]
    except UserError as error:
        results[case] = str(error)
print(json.dumps(results))
"""
HUB_ROWS = [[FIRST_TEXTS, SECOND_TEXTS], [1, 0]]
TRANSIENT_CASES = [f"unavailable-at-{request_number}" for request_number in range(1, 16)]


@pytest.fixture(scope="module")
def mock_hub(tmp_path_factory):
    shard = write_hub_copy(tmp_path_factory.mktemp("hub"), "mnli")
    card = (
        "---\nconfigs:\n- config_name: mnli\n  data_files:\n  - split: validation_matched\n    path: mnli/val*\n---\n"
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), DatasetRequestHandler) as server:
        server.files = {"README.md": card.encode(), f"mnli/{shard.name}": shard.read_bytes()}
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def run_hub_client(server, cache_directory, cases, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(cache_directory),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "NO_PROXY": "127.0.0.1",
        "USE_TORCH": "0",
    }
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_socket:
        command = [
            sys.executable,
            "-c",
            HUB_CLIENT_SCRIPT,
            f"http://127.0.0.1:{unresponsive_socket.getsockname()[1]}",
            *cases,
        ]
        process = subprocess.run(command, env=environment | variables, capture_output=True, text=True, timeout=180)
    assert process.stderr == ""
    return json.loads(process.stdout)


@pytest.fixture(scope="module")
def online_session(mock_hub, tmp_path_factory):
    """Return each case's result, the token of each request, and the cache directory that the last download filled."""
    cache_directory = tmp_path_factory.mktemp("hub-cache")
    cases = ["unknown", "forbidden", "gated", "unavailable", "timeout", *TRANSIENT_CASES, "success", "timeout-cached"]
    return run_hub_client(mock_hub, cache_directory, cases), list(mock_hub.requests), cache_directory


def test_hub_errors_are_reported_and_transient_errors_are_retried(online_session):
    results, request_tokens, _ = online_session
    for case in [*TRANSIENT_CASES, "success", "timeout-cached"]:
        assert results[case] == HUB_ROWS, case
    assert "the hub returned HTTP 404" in results["unknown"]
    assert "the hub returned HTTP 503" in results["unavailable"] and request_tokens.count("unavailable") == 3
    for case in ("forbidden", "gated"):
        assert "Access is restricted" in results[case] and "hf auth login" in results[case]
    assert "no copy is cached" in results["timeout"] and "can't be reached (ReadTimeout)" in results["timeout"]
    assert "--data" in results["timeout"] and "--tasks sample" in results["timeout"]


def test_offline_mode_reads_cache_without_requests(mock_hub, online_session):
    _, _, cache_directory = online_session
    mock_hub.requests.clear()
    results = run_hub_client(mock_hub, cache_directory, ["offline-cached", "offline"], HF_DATASETS_OFFLINE="1")
    assert results["offline-cached"] == HUB_ROWS
    assert "no copy is cached, and offline mode is on (HF_DATASETS_OFFLINE" in results["offline"]
    assert mock_hub.requests == []
