"""Two servers to test: `kvrig serve` itself, and its HTTP side alone, with the test playing the driver."""

import json
import re
import socket
import time
from contextlib import closing
from http.client import HTTPConnection
from queue import SimpleQueue
from urllib.parse import urlsplit

import openai
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

from cluster.config.file import load_config
from cluster.driver.experiment import prepare_model
from cluster.protocol.commands import Deliver
from cluster.serve.app import Routes
from cluster.serve.gateway import Gateway
from cluster.serve.http_thread import HttpThread
from tests.support.command import KVRIG
from tests.support.live import PATIENCE_S, Isolated, overrides


class Client:
    def __init__(self, url, key="unused"):
        self.port, self.key = urlsplit(url).port, key
        self.options = {"base_url": f"{url}/v1", "api_key": key, "max_retries": 0, "timeout": PATIENCE_S}
        self.openai = openai.OpenAI(**self.options)

    def call(self, path, body=None, key=None):
        """The status and the body. It posts if there is a body, as JSON unless that is bytes already."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {"Authorization": f"Bearer {self.key if key is None else key}"}
        with closing(HTTPConnection("127.0.0.1", self.port, PATIENCE_S)) as connection:
            connection.request("GET" if body is None else "POST", path, data, headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def error(self, path, body=None, key=None):
        status, text = self.call(path, body, key)
        error = json.loads(text)["error"]
        assert set(error) == {"message", "type", "param", "code"}
        return status, error

    def send(self, body, missing_bytes=0):
        """Posts a completion and returns the socket, unread."""
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(PATIENCE_S)
        connection.connect(("127.0.0.1", self.port))
        data = json.dumps(body)
        head = f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: {len(data) + missing_bytes}"
        connection.sendall(f"{head}\r\n\r\n{data}".encode())
        return connection

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.call("/metrics")[1])
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        assert samples, name
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


class Served(Client):
    """`kvrig serve` on a free port, once it is ready."""

    def __init__(self, folder, *settings, key=None, command=KVRIG):
        self.folder = folder / "run"
        (folder / "serve.yaml").write_text("version: 1\n")
        flags = ["--port", 0, "--out", self.folder, *(["--api-key", key] if key else [])]
        self.run = Isolated([*command, "serve", folder / "serve.yaml", *flags, *overrides(*settings)])
        self.output = ""
        super().__init__(
            self.wait_for_line(r"Serving .* at (http://127\.0\.0\.1:\d+)/v1")[1], key or "unused"
        )

    def wait_for_line(self, pattern):
        for line in self.run.process.stdout:
            self.output += line
            if match := re.match(pattern, line):
                return match
        raise AssertionError(f"it ended with no line like {pattern}:\n{self.output}")

    def exit_status(self):
        self.run.process.wait(PATIENCE_S)
        self.output += self.run.process.stdout.read()
        assert "Traceback" not in self.output
        assert not self.run.leftovers()
        return self.run.process.returncode

    def close(self):
        self.run.close()


class Scripted(Client):
    """Nothing is answered until the test delivers it."""

    def __init__(self, *settings, key=None, max_requests=64):
        self.experiment = prepare_model(load_config("demo", settings))
        self.events = SimpleQueue()
        self.gateway = Gateway(self.experiment, self.events.put, max_requests, time.monotonic_ns)
        self.gateway.open()
        routes = Routes(self.experiment, self.gateway, CollectorRegistry(), key)
        self.http_thread = HttpThread(routes.app(), "127.0.0.1", 0)
        super().__init__(self.http_thread.url, key or "unused")

    def event(self):
        return self.events.get(timeout=PATIENCE_S)

    def deliver(self, request, tokens=(), status=None, reason=""):
        """One delivery for each token, and one for the end."""
        deliveries = [Deliver(request, (token,), (0.0,)) for token in tokens]
        deliveries += [Deliver(request, (), (), b"", status, reason)] if status else []
        self.http_thread.call(self.gateway.deliver, deliveries)

    def close(self):
        self.openai.close()
        self.http_thread.close()
