"""A sheet behind the chat API, as a website or a chat client uses it."""

import functools
import http.server
import threading
from pathlib import Path

import openai
import pytest
from helpers import tiny_checkpoint, tiny_spec
from servers import answer, sent, serving

import lmkiln
from lmkiln.core import checkpoint

SHEET = Path(__file__).parents[2] / "examples" / "faq.csv"
DOG = "Only assistance dogs, because of the clay dust.\n\n— Can I bring my dog? (faq.csv, row 22)"


def chat(*texts, **more):
    return {
        "model": "any",
        "messages": [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)],
        **more,
    }


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("site")).joinpath("index.html").write_text("<title>A shop</title>")
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    ) as host:
        threading.Thread(target=host.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{host.server_port}"
        host.shutdown()


@pytest.fixture(scope="module")
def alone(site):
    with serving("--faq", SHEET, "--embedder", "none", "--allow-origin", f"{site}/", "--api-key", "sesame") as server:
        yield server


def test_the_official_client_chats_with_a_sheet_alone(alone):
    client = openai.OpenAI(base_url=f"{alone.address}/v1", api_key="sesame")
    create = client.chat.completions.create
    assert [model.id for model in client.models.list()] == ["faq"]
    reply = create(**chat("can i bring my dog"))
    assert (reply.choices[0].message.content, reply.match["outcome"]) == (DOG, "answer")
    assert [each.choices[0].delta.content for each in create(**chat("can i bring my dog", stream=True))] == [DOG]
    offer = create(**chat("Can I not bring my dog?")).choices[0].message.content
    assert "1. Can I bring my dog?" in offer and "assistance" not in offer
    assert create(**chat("Can I not bring my dog?", offer, "1")).choices[0].message.content == DOG
    assert create(**chat("zzz")).match["outcome"] == "none"


def test_a_model_beside_the_sheet_writes_only_when_it_is_asked_to(babbler):
    def written(server, text, **more):
        return answer(server, "/v1/chat/completions", chat(text, max_tokens=3, ignore_eos=True, **more))[1]["usage"][
            "completion_tokens"
        ]

    with serving(babbler, "--faq", SHEET, "--embedder", "none") as server:
        assert (written(server, "zzz"), written(server, "can i bring my dog", faq=False)) == (0, 3)
        status, result = answer(server, "/v1/match", {"query": "do you sell clay", "top": 1})
        assert (status, result["outcome"], result["matches"][0]["source"]) == (200, "answer", "faq.csv, row 16")
    with serving(babbler, "--faq", SHEET, "--embedder", "none", "--invent") as inventing:
        assert (written(inventing, "zzz"), written(inventing, "can i bring my dog")) == (3, 0)


def test_only_the_named_site_may_call_from_a_browser(alone, site, page):
    page.goto(site)
    script = """async ([address, body]) => {
        const headers = {"Content-Type": "application/json", Authorization: "Bearer sesame"};
        const request = {method: "POST", headers, body: JSON.stringify(body)};
        const reply = await fetch(`${address}/v1/chat/completions`, request);
        return (await reply.json()).choices[0].message.content;
    }"""
    assert page.evaluate(script, [alone.address, chat("can i bring my dog")]) == DOG
    other = sent(alone, "/v1/match", {"query": "a"}, Origin=f"{site}1", Authorization="Bearer sesame").getresponse()
    assert (other.status, other.headers["Access-Control-Allow-Origin"]) == (403, None)
    assert other.headers["X-Content-Type-Options"] == "nosniff"
    assert answer(alone, "/v1/match", {"query": "a"}, Origin=site)[0] == 401


def test_any_site_at_all_is_not_an_origin(cli):
    status, _, message = cli("serve", "--faq", SHEET, "--embedder", "none", "--allow-origin", "*")
    assert status == 2 and "one site's address" in message


def test_rerank_answers_in_both_of_llama_servers_forms(tmp_path):
    spec = tiny_spec(causal=False, scorer=[{"width": 1}])
    checkpoint.write_folder(tmp_path / "ranker", tiny_checkpoint(spec, labels={"names": ["relevant"]}))
    query, texts = "The fox", ["sees the dog", "likes the café", "12"]
    scores = lmkiln.load(tmp_path / "ranker").rerank(query, texts)
    best = [(index, pytest.approx(scores[index])) for index in (-scores).argsort()]
    with serving(tmp_path / "ranker") as server:
        status, body = answer(server, "/v1/rerank", {"query": query, "documents": texts, "top_n": 2})
        assert status == 200 and [(each["index"], each["relevance_score"]) for each in body["results"]] == best[:2]
        assert body["object"] == "list" and body["usage"]["total_tokens"] > 6
        listed = answer(server, "/rerank", {"query": query, "texts": texts, "return_text": True})[1]
        assert listed == [{"index": index, "score": score, "text": texts[index]} for index, score in best]
        for wrong in ({}, {"documents": []}, {"documents": [3]}, {"documents": texts, "top_n": 0}):
            assert answer(server, "/v1/rerank", {"query": query} | wrong)[0] == 400
