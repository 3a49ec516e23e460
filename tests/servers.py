"""A real server process on loopback."""

import http.client
import json
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Server:
    process: subprocess.Popen
    address: str

    def metric(self, name):
        lines = urllib.request.urlopen(f"{self.address}/metrics").read().decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))

    def wait_for(self, name, value):
        for _ in range(3000):
            if self.metric(name) == value:
                return
            time.sleep(0.01)
        raise AssertionError(f"{name} is {self.metric(name)}, and never became {value}")


@contextmanager
def serving(*arguments, prelude="pass", port=0):
    script = f"{prelude}; from lmkiln.cli import launch; launch()"
    command = [sys.executable, "-c", script, "serve", *map(str, arguments), "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8") as process:
        try:
            address = process.stdout.readline().strip()
            assert address, process.stderr.read()
            yield Server(process, address)
        finally:
            process.kill()


def sent(server, path, body=None, **headers):
    connection = http.client.HTTPConnection(server.address.removeprefix("http://"))
    connection.request(
        "GET" if body is None else "POST", path, body if isinstance(body, bytes | None) else json.dumps(body), headers
    )
    return connection


def answer(server, path, body=None, **headers):
    response = sent(server, path, body, **headers).getresponse()
    return response.status, json.loads(response.read())
