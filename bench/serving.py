"""`lmkiln serve` over loopback on SmolLM2-135M int8, beside the Python API and llama.cpp's server.

python bench/serving.py [--llama-server PATH]
"""

import argparse
import http.client
import json
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median

import numpy as np
from inference import prepare

import lmkiln
from lmkiln.system.hardware import usable_cores

WORDS = "river stone market winter letter garden engine music window doctor island story".split()  # noqa: SIM905
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 1.0, "min_p": 0.0, "ignore_eos": True}
random = np.random.default_rng(0)


@contextmanager
def started(*command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen(
        [*map(str, command), "--port", str(port)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            for _ in range(600):
                with suppress(OSError):
                    (connection := http.client.HTTPConnection("127.0.0.1", port)).request("GET", "/health")
                    if connection.getresponse().status == 200:
                        break
                time.sleep(0.1)
            yield port
        finally:
            process.kill()


def question(words=20):
    """No two start alike, so that no prefix is shared but the template's."""
    return {"role": "user", "content": " ".join(random.choice(WORDS, words))}


def streamed(port, messages, count, exactly=True):
    """Seconds to the first text, and the text."""
    body = SAMPLING | {
        "messages": messages,
        "max_tokens": count,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    body["ignore_eos"] = exactly
    start, connection = time.perf_counter(), http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
    first, text = None, ""
    for line in connection.getresponse():
        if line.startswith(b"data: {"):
            event = json.loads(line[6:])
            text += "".join(choice["delta"].get("content") or "" for choice in event["choices"])
            first = first or (text and time.perf_counter() - start)
    assert event["usage"]["completion_tokens"] == count or not exactly
    return first or time.perf_counter() - start, text


def seconds(work, *arguments):
    time.sleep(0.2)
    start = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - start, result


def sixteen(port):
    with ThreadPoolExecutor(16) as pool:
        return median(pool.map(lambda messages: streamed(port, messages, 128)[0], [[question()] for _ in range(16)]))


def turns(port):
    history, waits = [], []
    for _ in range(10):
        history.append(question())
        wait, text = seconds(streamed, port, history, 48, False)[1]
        history.append({"role": "assistant", "content": text})
        waits.append(wait)
    return waits[0], waits[-1]


def behind_long_prompts(port):
    """Seconds to a short chat's first token, just after 16 prompts of about 1,500 tokens have come."""
    with ThreadPoolExecutor(16) as pool:
        for _ in range(16):
            pool.submit(streamed, port, [question(1470)], 1)
        time.sleep(0.5)
        return streamed(port, [question(8)], 8)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-server", help="a natively built llama-server")
    options = parser.parse_args()
    name, files = prepare("smollm2", Path("build/bench"))
    model = lmkiln.load(name)
    with ExitStack() as stack:
        ports = {"lmkiln": stack.enter_context(started(sys.executable, "-m", "lmkiln", "serve", name))}
        if options.llama_server:
            flags = ("-m", files["int8"], "-np", 16, "-c", 16 * 512, "-t", usable_cores(), "--host", "127.0.0.1")
            ports["llama-server"] = stack.enter_context(started(options.llama_server, *flags))
        pairs = [
            (
                seconds(lambda: model.chat([question()], max_tokens=256, **SAMPLING))[0],
                seconds(streamed, ports["lmkiln"], [question()], 256)[0],
            )
            for _ in range(9)
        ]
        print(
            f"one stream: {256 / median(pair[1] for pair in pairs):.0f} tokens/s, "
            f"{median(a / b for a, b in pairs):.0%} of the Python API's speed"
        )
        rounds = [{peer: seconds(sixteen, port) for peer, port in ports.items()} for _ in range(3)]
        for peer in ports:
            whole, first = np.median([each[peer] for each in rounds], axis=0)
            print(
                f"16 clients, {peer}: {16 * 128 / whole:,.0f} tokens/s, median first token after {1000 * first:.0f} ms"
            )
        first, tenth = np.median([turns(ports["lmkiln"]) for _ in range(5)], axis=0)
        print(
            f"a chat's first turn starts after {1000 * first:.1f} ms, "
            f"its tenth after {1000 * tenth:.1f} ms: {tenth / first:.2f}x"
        )
        for peer, port in ports.items():
            waits = sorted(behind_long_prompts(port) for _ in range(3))
            print(
                f"behind 16 long prompts, {peer}: first token after {waits[1]:.2f} s ({waits[0]:.2f} to {waits[2]:.2f})"
            )


if __name__ == "__main__":
    main()
