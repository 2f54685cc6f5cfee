"""A model hub on the loopback interface, with one repository."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

REPOSITORY = "owner/model"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files_by_commit = {}
        self.main_commit = None
        self.failures = {}  # (method, filename): an iterator of the HTTP statuses to return before succeeding
        self.sends_error_codes = True  # a mirror doesn't
        self.requests = []

    def commit_directory(self, directory):
        self.main_commit = f"{len(self.files_by_commit) + 1:040x}"
        self.files_by_commit[self.main_commit] = {path.name: path.read_bytes() for path in Path(directory).iterdir()}
        return self.main_commit


class RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append((self.command, self.path))
        revision, _, filename = self.path.removeprefix(f"/{REPOSITORY}/resolve/").partition("/")
        commit = hub.main_commit if revision == "main" else revision
        if status := next(hub.failures.get((self.command, filename), iter(())), None):
            self.write_response(status, {"X-Error-Message": "Message from the hub"})
        elif commit not in hub.files_by_commit:
            self.write_response(404, {"X-Error-Code": "RevisionNotFound"})
        elif (contents := hub.files_by_commit[commit].get(filename)) is None:
            headers = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
            self.write_response(404, headers if hub.sends_error_codes else {})
        else:
            self.write_response(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(contents).hexdigest()}, contents)

    do_HEAD = do_GET

    def write_response(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serve_hub():
    with MockHub() as hub:
        thread = threading.Thread(target=hub.serve_forever, kwargs={"poll_interval": 0.01})
        thread.start()
        try:
            yield hub
        finally:
            hub.shutdown()
            thread.join()
