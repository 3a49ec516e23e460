import json
import re

import pytest
from helpers import chat_tokenizer, tiny_checkpoint, tiny_spec
from playwright.sync_api import expect
from servers import serving

from lmkiln.core import checkpoint


@pytest.fixture(scope="module")
def bot_server(bot):
    with serving(bot, "--faq", bot.with_name("faq.csv"), "--embedder", "none", "--api-key", "sesame") as running:
        yield running


@pytest.fixture
def unlocked(page, bot_server):
    page.goto(bot_server.address)
    page.get_by_label("API key").fill("sesame")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Your message")).to_be_focused()
    return page


def test_a_reply_that_comes_a_byte_at_a_time_is_shown_whole_and_as_text(unlocked):
    unlocked.evaluate("""() => {
        const fetchWhole = window.fetch;
        const bytewise = () => new TransformStream({
            transform: (chunk, out) => chunk.forEach((byte) => out.enqueue(Uint8Array.of(byte)))});
        window.fetch = async (...request) => new Response((await fetchWhole(...request)).body.pipeThrough(bytewise()));
    }""")
    unlocked.keyboard.type("hello\n")
    expect(unlocked.locator("#log .model")).to_have_text("ệ你🌍 <b>bold</b><img src=x onerror=alert(1)>")
    expect(unlocked.locator("#write output")).to_contain_text("a second")
    assert unlocked.locator("#log b, #log img").count() == 0


def test_enter_within_an_input_method_confirms_the_word_and_does_not_send(unlocked):
    if unlocked.context.browser.browser_type.name != "chromium":
        pytest.skip("only Chromium lets a test be an input method")
    box, browser = unlocked.get_by_label("Your message"), unlocked.context.new_cdp_session(unlocked)
    unlocked.keyboard.type("Tiếng ")
    browser.send("Input.imeSetComposition", {"text": "Vieetj", "selectionStart": 6, "selectionEnd": 6})
    browser.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 229})
    browser.send("Input.insertText", {"text": "Việt"})
    expect(box).to_have_value("Tiếng Việt")
    box.press("Enter")
    expect(unlocked.locator("#log > div")).to_have_text(["Tiếng Việt", "Có."])


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_view_works_by_keyboard_at_phone_width(unlocked, scheme):
    unlocked.set_viewport_size({"width": 360, "height": 700})
    unlocked.emulate_media(color_scheme=scheme)
    steps = [
        ("Match", "hello", "<b>bold</b>"),
        ("Inside", "Hello?", "looks most at"),
        ("Model", "", "tokens read"),
    ]
    tab = unlocked.get_by_role("tab", name="Chat")
    for name, typed, shown in steps:
        tab.press("ArrowRight")
        expect(tab := unlocked.get_by_role("tab", name=name)).to_be_focused()
        if typed:
            unlocked.keyboard.press("Tab")
            unlocked.keyboard.type(typed)
        unlocked.keyboard.press("Enter")
        expect(unlocked.get_by_role("tabpanel")).to_contain_text(shown, timeout=30_000)
        assert unlocked.evaluate("document.documentElement.scrollWidth") <= 360
    assert (unlocked.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(255, 255, 255)") == (
        scheme == "light"
    )


def test_a_model_without_a_template_continues_text_and_stop_frees_its_slot(page, tmp_path):
    checkpoint.write_folder(tmp_path / "model", tiny_checkpoint(tiny_spec(width=512, layers=8)))
    with serving(tmp_path / "model") as server:
        page.goto(server.address)
        box = page.get_by_label("The start of a text")
        box.fill("9" * 40)
        box.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("context of 32")
        expect(box).to_have_value("9" * 40)
        page.route(
            "**/v1/completions",
            lambda route: route.continue_(post_data=route.request.post_data_json | {"ignore_eos": True}),
        )
        page.get_by_text("Sampling").click()
        page.get_by_label("Most tokens").fill("16384")
        box.fill("The fox")
        with page.expect_response("**/v1/completions"):
            box.press("Enter")
        expect(page.locator("#log .model .plain")).not_to_be_empty()
        server.wait_for("lmkiln_sequences_running", 1)
        page.get_by_role("button", name="Stop").click()
        server.wait_for("lmkiln_reply_seconds_count", 1)
        assert server.metric("lmkiln_generated_tokens_total") < 16384
        expect(page.locator("#log .model b")).to_have_text("The fox")
        expect(page.locator(".ending")).to_have_text("Stopped.")

        page.get_by_label("Most tokens").fill("5")
        before = page.locator("#log .model").text_content()
        with page.expect_request("**/v1/completions") as asked:
            page.get_by_role("button", name="Continue").click()
        expect(page.locator(".ending")).to_contain_text("Cut off after")
        assert before.endswith(asked.value.post_data_json["prompt"][-10:])
        assert len(after := page.locator("#log .model").text_content()) > len(before) and after.startswith(before)


def reply_with(page, text, ending="stop", **more):
    """In place of the model's next reply. With no `ending`, the stream just breaks off."""
    parts = [{"delta": {"content": text}, "finish_reason": ending, **more}]
    events = [{"choices": parts}, *[{"choices": [], "usage": {"completion_tokens": 7}}] * bool(ending)]
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=body), times=1)


def send(page, text):
    page.get_by_label("Your message").fill(text)
    page.get_by_role("button", name="Send").click()


def answered(page, text):
    expect(page.locator("#log .model").last).to_have_text(text)
    expect(page.get_by_role("button", name="Send")).to_be_enabled()


MARKDOWN = """1. **Day** one
2. ![a picture](https://example.com/a.png) [bad](javascript:alert(1)) <img src="https://example.com/b.png">

```html
<script>alert(1)</script>
```"""


def test_markdown_is_rendered_with_code_to_copy_and_html_as_text(unlocked):
    reply_with(unlocked, MARKDOWN)
    send(unlocked, "A list")
    expect(unlocked.locator("#log ol > li strong")).to_have_text("Day")
    expect(unlocked.locator("#log li").last).to_contain_text('<img src="https://example.com/b.png">')
    assert unlocked.locator("#log img, #log script").count() == 0
    assert [link.get_attribute("href") for link in unlocked.locator("#log a").all()] == ["https://example.com/a.png"]
    assert "monospace" in unlocked.locator("#log pre").evaluate("code => getComputedStyle(code).fontFamily")
    expect(unlocked.get_by_role("button", name="Send")).to_be_enabled()
    unlocked.evaluate("() => { navigator.clipboard.writeText = async (text) => { window.copied = text } }")
    unlocked.get_by_role("button", name="Copy").click()
    assert unlocked.evaluate("window.copied") == "<script>alert(1)</script>"


def test_a_reload_keeps_the_conversation_draft_settings_and_tab_until_they_are_cleared(unlocked):
    send(unlocked, "Tiếng Việt?")
    answered(unlocked, "Có.")
    unlocked.get_by_label("Your message").fill("half a thou")
    unlocked.get_by_text("Sampling").click()
    unlocked.get_by_label("Top-k").fill("7")
    unlocked.get_by_role("tab", name="Inside").click()
    unlocked.reload()
    expect(unlocked.get_by_role("tab", selected=True)).to_have_text("Inside")
    unlocked.get_by_role("tab", name="Chat").click()
    expect(unlocked.locator("#log > div")).to_have_text(["Tiếng Việt?", "Có."])
    expect(unlocked.get_by_label("Your message")).to_have_value("half a thou")
    expect(unlocked.get_by_label("Top-k")).to_have_value("7")
    unlocked.get_by_role("button", name="Clear all").click()
    expect(unlocked.get_by_label("API key")).to_be_visible()
    assert unlocked.evaluate("localStorage.length + sessionStorage.length") == 0


def test_a_reply_that_is_cut_off_says_so_and_is_continued_by_the_model(unlocked):
    reply_with(unlocked, "ệ你🌍 <b>bold</b>", "length", messages_dropped=2)
    send(unlocked, "Hello?")
    expect(unlocked.locator(".ending span")).to_have_text(
        "Cut off after 7 tokens. The model did not read 2 earlier messages."
    )
    unlocked.get_by_role("button", name="Continue").click()
    answered(unlocked, "ệ你🌍 <b>bold</b><img src=x onerror=alert(1)>")
    expect(unlocked.get_by_role("button", name="Continue")).to_have_count(0)


def test_a_bad_setting_is_shown_with_its_reason_and_a_decimal_comma_is_read(unlocked):
    temperature = unlocked.get_by_label("Temperature")
    unlocked.get_by_text("Sampling").click()
    temperature.fill("9")
    unlocked.get_by_text("Sampling").click()
    send(unlocked, "Hello?")
    expect(unlocked.get_by_role("alert")).to_have_text("Temperature must be a number from 0 to 5, not 9.")
    expect(temperature).to_be_focused()
    temperature.fill("0,5")
    with unlocked.expect_request("**/v1/chat/completions") as asked:
        unlocked.get_by_role("button", name="Send").click()
    assert asked.value.post_data_json["temperature"] == 0.5


def test_a_schema_can_be_tried(unlocked):
    unlocked.get_by_text("Format").click()
    unlocked.get_by_label("A JSON schema").fill('{"type": ')
    send(unlocked, "Hello?")
    expect(unlocked.get_by_role("alert")).to_contain_text("The schema is not JSON")
    unlocked.get_by_label("A JSON schema").fill('{"enum": [{"a": "**b**"}]}')
    send(unlocked, "Hello?")
    expect(unlocked.locator("#log pre")).to_have_text(re.compile(r'{"a": ?"\*\*b\*\*"}'))


def test_waiting_is_shown_and_errors_come_onto_the_screen_in_plain_words(unlocked):
    unlocked.set_viewport_size({"width": 360, "height": 420})
    unlocked.get_by_text("Sampling").click()
    held = []
    unlocked.route("**/v1/about", lambda route: held.append(route))
    for act, words in [
        (lambda route: route.abort(), "The server cannot be reached"),
        (lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"), "did not answer the proxy"),
    ]:
        with unlocked.expect_request("**/v1/about"):
            send(unlocked, "Hello?")
        expect(unlocked.locator("#write output")).to_have_text("Waiting for the server…")
        unlocked.evaluate("scrollTo(0, document.body.scrollHeight)")
        while held:
            act(held.pop())
        expect(unlocked.get_by_role("alert")).to_contain_text(words)
        expect(unlocked.get_by_role("alert")).to_be_in_viewport()
        expect(unlocked.get_by_label("Your message")).to_have_value("Hello?")


def test_a_reply_that_breaks_off_stays_with_its_question_and_can_be_retried(unlocked):
    reply_with(unlocked, "Half a", ending=None)
    send(unlocked, "Tiếng Việt?")
    expect(unlocked.get_by_role("alert")).to_contain_text("lost in the middle")
    unlocked.route("**/v1/chat/completions", lambda route: route.abort(), times=1)
    unlocked.get_by_role("button", name="Retry").click()
    expect(unlocked.get_by_role("alert")).to_contain_text("cannot be reached")
    expect(unlocked.locator("#log > div")).to_have_text(["Tiếng Việt?", "Half a"])
    unlocked.get_by_role("button", name="Retry").click()
    expect(unlocked.locator("#log > div")).to_have_text(["Tiếng Việt?", "Có."])


def test_a_key_with_a_curly_quote_leaves_the_form_to_try_again(page, bot_server):
    page.goto(bot_server.address)
    for typed, words in [("“sesame”", "no curly quotes"), ("barley", "That is not the key")]:
        page.get_by_label("API key").fill(typed)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text(words)
    page.evaluate("sessionStorage.setItem('key', '“sesame”')")
    page.reload()
    expect(page.get_by_label("API key")).to_be_focused()


def test_the_page_follows_a_restart_with_another_key_and_model(page, bot, tmp_path):
    other = tiny_checkpoint(tiny_spec(context=256), chat_tokenizer(), sampling={"temperature": 1.25})
    checkpoint.write_folder(tmp_path / "other", other)
    with serving(bot) as first:
        page.goto(first.address)
        send(page, "Tiếng Việt?")
        answered(page, "Có.")
        expect(page.get_by_label("Temperature")).to_have_value("0")
    with serving(tmp_path / "other", "--api-key", "barley", port=first.address.rpartition(":")[2]):
        send(page, "Hello?")
        page.get_by_label("API key").fill("barley")
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", level=1)).to_have_text("other")
        expect(page.get_by_label("Temperature")).to_have_value("1.25")
        expect(page.locator("#log > div")).to_have_text(["Tiếng Việt?", "Có."])
        expect(page.get_by_label("Your message")).to_have_value("Hello?")
        assert page.locator("#card dl").count() == 1 and "3 layers" in page.locator("#card").text_content()


def test_a_model_that_is_no_embedder_offers_no_similarity(unlocked):
    expect(unlocked.get_by_role("tab")).to_have_text(["Chat", "Match", "Inside", "Model"])


def test_too_long_a_text_to_look_inside_gets_the_models_own_limit(unlocked, bot):
    unlocked.get_by_role("tab", name="Inside").click()
    unlocked.get_by_label("A text for the model").fill("9" * 2000)
    unlocked.keyboard.press("Enter")
    context = checkpoint.read_manifest(bot).model.context
    expect(unlocked.get_by_role("alert")).to_have_text(
        f"The text has 2,000 tokens, and looking inside this model takes at most {context}."
    )
