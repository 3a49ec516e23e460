"""The page's views for a sheet, an embedder, a classifier, a reranker and an extractor."""

import json
import re
from pathlib import Path

import numpy as np
from helpers import tiny_checkpoint, tiny_spec
from playwright.sync_api import expect
from saved_files import delimited, written
from servers import answer, serving

import lmkiln
from lmkiln.core import checkpoint

SHEET = [
    ["question", "answer"],
    ["How much is a class?", "35 a class."],
    ["How much is a bag of clay?", "12 a bag."],
    ["Where can I park?", "Behind the building."],
]


def ask(page, label, text):
    page.get_by_label(label).fill(text)
    page.keyboard.press("Control+Enter")


def saved(folder, spec, **manifest):
    checkpoint.write_folder(folder, tiny_checkpoint(spec, **manifest))
    return folder


def test_a_sheet_alone_is_the_front_page_with_three_outcomes_and_sources(page, tmp_path):
    sheet = written(tmp_path / "studio/faq.csv", delimited(SHEET))
    written(tmp_path / "studio/kiln.md", "# Firing\n\nA glaze firing takes nine hours in the large kiln.\n")
    with serving("--faq", sheet.parent, "--embedder", "none") as server:
        page.goto(server.address)
        result = page.locator("#match .result")
        expect(page.get_by_role("heading", level=1)).to_have_text("studio")
        expect(page.get_by_label("Ask a question")).to_be_focused()
        ask(page, "Ask a question", "where can i park")
        expect(result.locator(".best .answer")).to_have_text("Behind the building.")
        expect(result.locator("cite")).to_have_text("faq.csv, row 4")
        ask(page, "Ask a question", "how much is a")
        expect(result).to_contain_text("Not sure")
        expect(result.locator(".answer")).to_have_count(0)
        result.get_by_role("button", name="How much is a bag of clay?").click()
        expect(result.locator(".best .answer")).to_have_text("12 a bag.")
        ask(page, "Ask a question", "how many hours does a glaze firing take in the large kiln")
        expect(result).to_contain_text(re.compile("kiln.md.*Firing"))
        ask(page, "Ask a question", "zzz")
        expect(result).to_have_text("zzzThere is no answer to that. Try other words.")

        sheet.write_bytes(b"\0\1 not a sheet")
        (tmp_path / "studio/kiln.md").unlink()
        page.reload()
        ask(page, "Ask a question", "where can i park")
        expect(result).to_contain_text(re.compile("Behind the building.*last good version"))
    ask(page, "Ask a question", "how much is a class")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    expect(result).to_be_empty()


def test_the_other_tabs_do_not_wait_for_a_sheet_that_cannot_be_read(babbler, tmp_path):
    sheet = written(tmp_path / "faq.csv", delimited(SHEET))
    prelude = "import lmkiln.match.watching as w; w.Watched._follow = lambda *_: 1 / 0"
    with serving(babbler, "--faq", sheet, "--embedder", "none", prelude=prelude) as server:
        assert answer(server, "/v1/about")[1]["questions"] == 3


def test_a_classifier_gives_its_labels_and_as_an_embedder_the_most_alike_sentences(page, tmp_path):
    spec, labels = tiny_spec(causal=False, classes=3), {"names": ["1", "<b>two</b>", "0"]}
    model = lmkiln.load(saved(tmp_path / "router", spec, labels=labels, pooling={"normalize": True}))
    with serving(tmp_path / "router") as server:
        page.goto(server.address)
        ask(page, "A text to label", "The fox")
        chances = model.classify("The fox").probabilities
        expect(page.locator("#classify li")).to_have_text([f"{name}{chance:.1%}" for name, chance in chances.items()])

        page.get_by_role("tab", name="Similarity").click()
        ask(page, "Sentences", "\n".join(texts := ["The fox sees", "A dog", "The fox saw", "مرحبا"]))
        cosines = model.embed(texts) @ model.embed(texts).T
        pairs = sorted(zip(*np.triu_indices(4, 1), strict=True), key=lambda pair: -cosines[pair])
        expect(page.locator("#similarity li")).to_have_text(
            [f"{texts[a]}{texts[b]}{cosines[a, b]:.3f}" for a, b in pairs]
        )
        expect(page.locator("#similarity .result")).to_contain_text("By router")


def test_a_cross_encoder_ranks(page, tmp_path):
    spec = tiny_spec(causal=False, scorer=[{"width": 1}])
    model = lmkiln.load(saved(tmp_path / "ranker", spec, labels={"names": ["relevant"], "activation": "none"}))
    with serving(tmp_path / "ranker") as server:
        page.goto(server.address)
        expect(page.get_by_role("tab")).to_have_text(["Rank", "Inside", "Model"])
        page.get_by_label("A query").fill("fox")
        ask(page, "Texts to rank", "\n".join(texts := ["a dog", "the fox", "no"]))
        expect(page.locator("#rank li > div")).to_have_text(
            [texts[at] for at in np.argsort(-model.rerank("fox", texts))]
        )


def test_an_extractor_shows_each_field(page, tmp_path):
    model = lmkiln.train(Path(__file__).parents[2] / "examples/bookings.jsonl", tmp_path / "extractor", steps=20)
    fields = model.chat(text := "Sign up Lena for glazing on Friday").parsed
    with serving(tmp_path / "extractor") as server:
        page.goto(server.address)
        expect(page.get_by_role("tab")).to_have_text(["Extract", "Inside", "Model"])
        ask(page, "A text to take", text)
        expect(page.locator("#extract dt")).to_have_text(list(fields))
        expect(page.locator("#extract dd")).to_have_text([str(value) for value in fields.values()])
        assert json.loads(page.locator("#extract details pre").text_content()) == model.schema
