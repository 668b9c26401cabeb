"""A loopback server that answers the real W&B client as far as runs and views need, and keeps what it is sent."""

import contextlib
import gzip
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "0123456789abcdef0123456789abcdef0badc0de"


class StandIn(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.status = 200  # of every answer
        self.stop_pressed = False
        self.deleted = set()  # ids of runs
        self.requests = []  # (GraphQL operation, variables)
        self.files = {}  # run id -> file name -> line number -> line

    def sent(self, operation):
        return [variables for name, variables in self.requests if name == operation]

    def history(self, run_id):
        lines = self.files.get(run_id, {}).get("wandb-history.jsonl", {})
        return [json.loads(lines[number]) for number in sorted(lines)]

    def stream(self, run_id, body):
        for name, chunk in body.get("files", {}).items():
            self.files.setdefault(run_id, {}).setdefault(name, {}).update(enumerate(chunk["content"], chunk["offset"]))
        return {"stopped": self.stop_pressed}

    def graphql(self, body):
        operation = re.search(r"(?:query|mutation)\s+(\w+)", body["query"])[1]
        variables = body.get("variables") or {}
        self.requests.append((operation, variables))
        project = {"id": "1", "name": variables.get("project"), "entity": {"id": "1", "name": "team"}}
        run = {"id": "1", "name": variables.get("name"), "displayName": variables.get("displayName")}
        uploads = [{"name": name, "uploadUrl": f"{self.url}/upload"} for name in variables.get("files", [])]
        answers = {
            "CreateRunFiles": {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": uploads}},
            "UpsertBucket": {"upsertBucket": {"bucket": run | {"project": project}}},
            "RunResumeStatus": {"model": project | {"bucket": self._resumable(variables.get("name"))}},
            "UpsertView2": {"upsertView": {"view": {"id": "1", "name": variables.get("name"), "updatedAt": None}}},
        }
        viewer = {"viewer": {"id": "1", "entity": "team", "username": "user", "teams": {"edges": []}}}
        return {"data": answers.get(operation, viewer if "viewer" in operation.lower() else {})}

    def _resumable(self, run_id):
        if not (history := self.history(run_id)):
            return None
        return {
            "id": "1",
            "name": run_id,
            "summaryMetrics": self.files[run_id]["wandb-summary.json"][0],
            "historyLineCount": len(history),
            "historyTail": json.dumps([json.dumps(history[-1])]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
            "config": "{}",
            "wandbConfig": '{"t": 1}',
        }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        status = self.server.status
        if status != 200:
            answer = {"errors": [{"message": "refused by the stand-in"}]}
        elif b"UpsertBucket" in body and (name := json.loads(body)["variables"].get("name")) in self.server.deleted:
            status = 409
            answer = {"errors": [{"message": f"run {name} was previously created and deleted; try a new run id"}]}
        elif self.path == "/graphql":
            answer = self.server.graphql(json.loads(body))
        elif self.path.endswith("/file_stream"):
            answer = self.server.stream(self.path.split("/")[-2], json.loads(body))
        else:
            answer = {}
        encoded = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(encoded)))
        self.end_headers()
        self.wfile.write(encoded)

    do_PUT = do_POST

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving():
    with StandIn() as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
