"""Servers on loopback that the tests start themselves."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from toys import ROOT


@contextmanager
def mock(answer):
    """`answer(path, body)` gives JSON, or a status with JSON or bytes. Yields the URL, and every POST so far."""
    posts = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self, body=None):
            result = answer(self.path, body)
            status, content = result if isinstance(result, tuple) else (404 if result is None else 200, result)
            with suppress(OSError):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            posts.append(body | {"key": self.headers["Authorization"]})
            self.do_GET(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", posts
        finally:
            server.shutdown()


def chat(say):
    """For `mock`: a model that answers `say(messages)` in both protocols."""

    def answer(path, body):
        if body is None:
            return None
        if not isinstance(text := say(body["messages"]), str):
            return text
        message = {"role": "assistant", "content": text}
        return {"message": message, "done": True} if path == "/api/chat" else {"choices": [{"message": message}]}

    return answer


@contextmanager
def serving(*arguments, **variables):
    """`drillyard serve`. Yields its URL."""
    command = [sys.executable, "-m", "drillyard", "serve", *arguments, "--port=0"]
    variables = os.environ | {"PYTHONPATH": str(ROOT / "tests")} | variables
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=variables) as process:
        try:
            line = process.stderr.readline()
            url = re.search(r"http://\S+", line)
            assert url, line
            yield url[0]
        finally:
            process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == ("", 0)
