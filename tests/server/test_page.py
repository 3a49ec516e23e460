import pytest
from helpers import tiny_checkpoint, tiny_spec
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
        ("Similarity", "one\tone", "Similarity 1.000"),
        ("Inside", "Hello?", "looks most at"),
        ("Model", "", "tokens read"),
    ]
    tab = unlocked.get_by_role("tab", name="Chat")
    for name, typed, shown in steps:
        tab.press("ArrowRight")
        expect(tab := unlocked.get_by_role("tab", name=name)).to_be_focused()
        for text in filter(None, typed.split("\t")):
            unlocked.keyboard.press("Tab")
            unlocked.keyboard.type(text)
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
        box.press("Enter")
        server.wait_for("lmkiln_sequences_running", 1)
        page.get_by_role("button", name="Stop").click()
        server.wait_for("lmkiln_reply_seconds_count", 1)
        assert server.metric("lmkiln_generated_tokens_total") < 16384
        expect(page.locator("#log .model b")).to_have_text("The fox")
