"""Ten thousand mixed requests from 64 clients."""

import http.client
import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from helpers import chat_tokenizer, tiny_checkpoint, tiny_spec
from servers import serving

import lmkiln
from lmkiln.core import checkpoint

pytestmark = pytest.mark.soak
KINDS = ["complete"] * 4 + ["chat"] * 4 + ["stream"] * 3 + ["embed", "malformed", "oversized", "abandoned"]


def test_no_failure_no_hang_flat_memory_and_the_replies_that_each_gets_alone(tmp_path):
    tokenizer = chat_tokenizer()
    checkpoint.write_folder(tmp_path / "model", tiny_checkpoint(tiny_spec(context=256), tokenizer))
    alone = lmkiln.load(tmp_path / "model", threads=1, prefix_cache=False)

    def request(number):
        choose = random.Random(number)
        kind, prompt = choose.choice(KINDS), "The fox sees the dog. " * choose.randrange(1, 8) + str(number % 50)
        options = {"seed": number, "max_tokens": choose.randrange(1, 40)}
        path, body = {
            "chat": ("chat/completions", options | {"messages": [{"role": "user", "content": prompt}]}),
            "embed": ("embeddings", {"input": [prompt, "a"]}),
            "oversized": ("completions", {"prompt": "9" * choose.choice([300, 100_000, 5_000_000])}),
            "abandoned": (
                "completions",
                {"prompt": prompt, "max_tokens": 16_000, "ignore_eos": True, "stream": number % 2 == 0},
            ),
        }.get(kind, ("completions", options | {"prompt": prompt, "stream": kind == "stream"}))
        text = json.dumps(body)
        connection = http.client.HTTPConnection(server.address.removeprefix("http://"), timeout=60)
        connection.request("POST", f"/v1/{path}", text[: choose.randrange(len(text))] if kind == "malformed" else text)
        if kind == "abandoned":
            connection.close()
            return kind, 0, None
        response = connection.getresponse()
        answer = response.read().decode()
        connection.close()
        if response.status != 200 or kind == "embed":
            return kind, response.status, None
        events = [line[6:] for line in answer.split("\n\n")[:-2]] if kind == "stream" else [answer]
        choices = [json.loads(event)["choices"][0] for event in events]
        return (
            kind,
            200,
            (
                prompt,
                options,
                "".join(each["message"]["content"] if kind == "chat" else each["text"] for each in choices),
            ),
        )

    with serving(tmp_path / "model") as server, ThreadPoolExecutor(64) as pool:
        outcomes, memory = [], []
        for start in range(0, 10_000, 2000):
            outcomes += pool.map(request, range(start, start + 2000))
            server.wait_for("lmkiln_sequences_", 0)
            memory.append(psutil.Process(server.process.pid).memory_info().rss / 1e6)
    counts = Counter((kind, status) for kind, status, _ in outcomes)
    print(counts, memory)
    allowed = {"malformed": {400}, "oversized": {400, 413}, "abandoned": {0}}
    assert all(status in allowed.get(kind, {200}) for kind, status in counts)
    assert memory[-1] < 1.1 * memory[1]
    for kind, _, reply in (outcome for outcome in outcomes if outcome[2]):
        prompt, options, text = reply
        assert (alone.chat if kind == "chat" else alone.generate)(prompt, **options).text == text
