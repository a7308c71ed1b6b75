"""Servers on loopback that the tests start themselves."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
from toys import ROOT


@contextmanager
def mock(answer):
    """`answer(path, body)` gives JSON, or a status, JSON or bytes, and headers. Yields the URL, and every POST."""
    posts = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self, body=None):
            result = answer(self.path, body)
            status, content, *headers = (
                result if isinstance(result, tuple) else (404 if result is None else 200, result)
            )
            with suppress(OSError):
                self.send_response(status)
                for header in headers:
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())

        def do_POST(self):
            content = self.rfile.read(int(self.headers["Content-Length"]))
            is_json = self.headers["Content-Type"] == "application/json"
            body = json.loads(content) if is_json else {"bytes": content}
            posts.append(body | {"key": self.headers["Authorization"]})
            self.do_GET(body)

        do_PUT = do_POST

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


@contextmanager
def running(command, page, **variables):
    """`{port}` in the command and the variables is a free one. Yields the URL once `page` answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = os.environ | {name: str(value).format(port=port) for name, value in variables.items()}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([str(part).format(port=port) for part in command], env=variables, **quiet) as process:
        try:
            while process.poll() is None:
                with suppress(httpx2.TransportError):
                    if httpx2.get(f"http://127.0.0.1:{port}{page}").is_success:
                        break
                time.sleep(0.2)
            assert process.poll() is None
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


@contextmanager
def running_ollama(home, **folders):
    """With a model of each name, made from the Modelfile in its folder."""
    with running(["ollama", "serve"], "/", OLLAMA_HOST="127.0.0.1:{port}", HOME=home, OLLAMA_NO_CLOUD=1) as url:
        for name, folder in folders.items():
            variables = os.environ | {"OLLAMA_HOST": url, "HOME": str(home)}
            subprocess.run(
                ["ollama", "create", name, "-f", folder / "Modelfile"], env=variables, check=True, capture_output=True
            )
        yield url
