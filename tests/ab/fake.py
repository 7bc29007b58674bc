"""A tiny server for what a healthy vLLM cannot be made to do: fail, or ignore its flags."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harmony_guard.protocol.vocabulary import encode
from tests.ab.helpers import ANSWER


def completion(ids=None, **fields):
    choice = {
        "message": {"content": "Hello there."},
        "finish_reason": "stop",
        "token_ids": ids or encode(ANSWER),
    }
    return {"choices": [choice], **fields}


def is_probe(body):
    return body.get("max_tokens") == 16


@contextmanager
def serve(answer=lambda body: completion(), key=None):
    """`answer` gives a JSON body, a (status, type, bytes) triple, or None to hang up."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            models = {"data": [{"id": "first"}, {"id": "second"}]}
            self.send(models if self.path.startswith("/v1/models") else (404, "text/plain", b"no"))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if not is_probe(body):
                server.seen.append(body)
            self.send(answer(body))

        def send(self, reply):
            if key and self.headers["Authorization"] != f"Bearer {key}":
                reply = (401, "text/plain", b"who are you?")
            if isinstance(reply, dict):
                reply = (200, "application/json", json.dumps(reply).encode())
            if reply:
                self.send_response(reply[0])
                self.send_header("Content-Type", reply[1])
                self.end_headers()
                self.wfile.write(reply[2])

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
