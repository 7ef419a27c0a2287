"""An HTTP server on localhost, and a mock of the W&B server to run on it."""

import gzip
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serve_http(respond):
    """Yield the URL of a server that calls `respond(path, body)` for the status code and JSON of each response."""

    class RequestHandler(BaseHTTPRequestHandler):
        def handle_request(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.headers.get("Content-Encoding") == "gzip":
                body = gzip.decompress(body)
            status_code, response = respond(self.path, body)
            content = json.dumps(response).encode()
            self.send_response(status_code)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(content)

        def handle(self):
            # A client that has timed out closes the connection.
            with suppress(ConnectionError):
                super().handle()

        do_GET = do_HEAD = do_POST = handle_request

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), RequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class MockWandbServer:
    """Stores the history and the summary of one run, and returns them to a client that resumes it."""

    def __init__(self):
        self.history = []
        self.summary = "{}"

    @property
    def steps(self):
        return [json.loads(line)["_step"] for line in self.history]

    def respond(self, path, body):
        if path.endswith("/file_stream"):
            files = json.loads(body).get("files", {})
            self.history += files.get("wandb-history.jsonl", {}).get("content", [])
            self.summary = files.get("wandb-summary.json", {}).get("content", [self.summary])[-1]
            return 200, {}
        if path != "/graphql":
            return 200, {}
        request = json.loads(body)
        project = {"name": "bertmill", "entity": {"name": "lab"}}
        if "RunResumeStatus" in request["query"] and self.history:
            bucket = {
                "historyLineCount": len(self.history),
                "eventsLineCount": 0,
                "logLineCount": 0,
                "historyTail": json.dumps(self.history[-1:]),
                "eventsTail": "[]",
                "summaryMetrics": self.summary,
                "config": "{}",
                "wandbConfig": '{"t": 1}',
            }
            return 200, {"data": {"model": {"bucket": bucket}}}
        if "createRunFiles" in request["query"]:
            return 200, {"data": {"createRunFiles": {"files": []}}}
        if "upsertBucket" in request["query"]:
            bucket = {"id": "0", "name": request["variables"].get("name"), "project": project}
            return 200, {"data": {"upsertBucket": {"bucket": bucket}}}
        return 200, {"data": {}}
