import numpy as np
import pytest
import torch
from helpers import tiny_checkpoint, tiny_model, tiny_spec
from matplotlib.image import imread
from playwright.sync_api import expect
from transformers import AutoModelForCausalLM

import lmkiln
from lmkiln.core import checkpoint

TEXT = "</script><b>The fox</b> $x^$ ệ你\n"


@pytest.mark.parametrize(("preset", "settings"), [("gpt2", {}), ("qwen3", {"heads": 4, "kv_heads": 2})])
def test_attention_states_and_surprise_are_those_of_transformers(preset, settings, tmp_path):
    model = tiny_model(preset, context=64, **settings)
    lmkiln.export(model, tmp_path / "hf", format="hf")
    tokens, theirs = (
        torch.tensor([model.tokenizer.encode(TEXT)]),
        AutoModelForCausalLM.from_pretrained(tmp_path / "hf", attn_implementation="eager"),
    )
    with torch.no_grad():
        expected = theirs(tokens, labels=tokens, output_attentions=True, output_hidden_states=True)
    seen = model.inspect(TEXT)
    np.testing.assert_allclose(model.attention(TEXT), torch.cat(expected.attentions), atol=1e-5)
    np.testing.assert_allclose(
        seen.hidden_sizes[:-1], torch.cat(expected.hidden_states[:-1]).square().mean(-1).sqrt(), rtol=1e-4
    )
    assert np.nanmean(seen.surprise) * np.log(2) == pytest.approx(expected.loss.item(), rel=1e-5)
    assert seen.predictions[-1].tolist() == expected.logits[0].topk(5).indices.tolist()
    assert "".join(seen.tokens) == TEXT


@pytest.mark.parametrize("residual", ["gated", "full", "block", "delta"])
def test_weights_over_depth_name_their_sources_and_sum_to_one(residual):
    seen = tiny_model(residual=residual, block_size=3).inspect("The fox")
    readers, sources, weights = seen.depth_table()
    np.testing.assert_allclose(np.nansum(weights, axis=1), 1, rtol=1e-5)
    last = {
        "gated": ("MLP 2", "layer 1"),
        "full": ("output", "MLP 2"),
        "block": ("output", "block 1"),
        "delta": ("MLP 2", "attention 2"),
    }
    assert (readers[-1], sources[-1]) == last[residual] and len(seen.gates) == 4 * (residual == "gated")


@pytest.mark.parametrize("in_notebook", [False, True])
def test_the_page_works_offline_and_shows_text_as_text(in_notebook, page, tmp_path):
    seen = tiny_model("gated", context=64).inspect(TEXT)
    if in_notebook:
        (tmp_path / "a.html").write_text('<meta charset="utf-8">' + seen._repr_html_(), encoding="utf-8")
    else:
        seen.save(tmp_path / "a.html")
    page.goto((tmp_path / "a.html").as_uri())
    view = page.frame_locator("iframe") if in_notebook else page
    view.get_by_role("button", name="Layer 2, head 1").click()
    expect(view.get_by_text("Layer 2, head 1", exact=True)).to_be_visible()
    strip = view.get_by_role("group", name="Attention from the chosen token")
    assert strip.inner_text().startswith("</script><b>The fox</b>") and view.locator("b").count() == 0
    strip.locator("span").nth(6).click()
    strip.press("ArrowLeft")
    shown = [
        float(title.rstrip("%")) / 100
        for title in strip.locator("span").evaluate_all("all => all.map(one => one.title)")
    ]
    np.testing.assert_allclose(shown, seen.attention[2, 1, 5], atol=0.01)
    assert view.locator("h2").all_inner_texts() == [
        "Attention",
        "Surprise and predictions",
        "Hidden-state size",
        "Weights over depth",
    ]


def test_a_picture_is_drawn_and_limits_are_stated(tmp_path):
    model = tiny_model("gated", context=2000)
    for name, text in (("short", TEXT), ("long", TEXT * 5)):
        model.inspect(text).save(tmp_path / f"{name}.png")
        assert imread(tmp_path / f"{name}.png")[:1000].std() > 0.05
    with pytest.raises(lmkiln.UserError, match="no layer 3"):
        model.inspect("a").save(tmp_path / "b.png", layer=3)
    with pytest.raises(lmkiln.UserError, match="at most 1024"):
        model.inspect([1] * 1025)


def test_512_tokens_in_12_layers_of_12_heads_make_a_light_page(page, tmp_path):
    model = tiny_model("gpt2", context=512, layers=12, heads=12, width=96)
    model.inspect((model.tokenizer.encode(TEXT) * 512)[:512]).save(tmp_path / "a.html")
    page.goto((tmp_path / "a.html").as_uri())
    page.get_by_role("button", name="Layer 11, head 11").click()
    expect(page.get_by_text("Layer 11, head 11", exact=True)).to_be_visible()
    assert page.get_by_role("group", name="Attention from the chosen token").locator("span").count() == 512
    assert page.locator("*").count() < 3000 and page.locator("b").count() == 0  # for 38 million weights


def test_tokens_are_told_apart_by_their_part_of_a_character_and_their_occurrence():
    labels = tiny_model(context=64).inspect("9你9\n好").labels
    assert list(map(str, labels)) == ["9 #1", "你 1/3", "你 2/3", "你 3/3", "9 #2", "↵", "好 1/3", "好 2/3", "好 3/3"]


def test_a_chosen_token_is_marked_with_its_readout_in_view_and_is_one_tab_away(page, tmp_path):
    tiny_model("gpt2", context=512, layers=12, heads=12, width=96).inspect("9你9 " * 60).save(tmp_path / "a.html")
    page.set_viewport_size({"width": 360, "height": 640})
    page.goto((tmp_path / "a.html").as_uri())
    for name, view in (("Attention from the chosen token", 0), ("Each token's surprise", 1)):
        strip = page.get_by_role("group", name=name)
        strip.locator("span").nth(302).click()
        expect(strip.locator("span").nth(302)).to_have_class("chosen")
        expect(page.locator(".readout").nth(view)).to_be_in_viewport(ratio=1)
        expect(page.locator(".readout").nth(view)).to_contain_text("\u2068你\u2069 2/3 #51")
    assert page.locator(".marker").evaluate("marker => parseFloat(marker.style.top)") == pytest.approx(
        100 * 302 / 360, abs=0.01
    )
    page.reload()
    expect(page.get_by_role("button", pressed=True)).to_have_count(1)
    page.keyboard.press("Tab")
    expect(page.get_by_role("group", name="Attention from the chosen token")).to_be_focused()
    assert page.locator("button:not([tabindex='-1'])").count() == 1
    page.get_by_role("button", pressed=True).press("ArrowDown")
    expect(page.get_by_text("Layer 1, head 0", exact=True)).to_be_visible()


def test_right_to_left_text_starts_at_the_right_and_the_legend_holds_in_the_dark(page, tmp_path):
    tiny_model(context=64).inspect("مرحبا بكم").save(tmp_path / "a.html")
    page.emulate_media(color_scheme="dark")
    page.goto((tmp_path / "a.html").as_uri())
    strip = page.get_by_role("group", name="Each token's surprise")
    first, last, whole = (
        each.bounding_box() for each in (strip.locator("span").nth(1), strip.locator("span").last, strip)
    )
    assert last["x"] < first["x"] and first["x"] > whole["x"] + whole["width"] / 2
    strip.locator("span").nth(3).click()
    strip.press("ArrowLeft")
    expect(strip.locator("span").nth(4)).to_have_class("chosen")
    assert "more orange" in page.inner_text("body") and "arker" not in page.inner_text("body")


def test_a_studys_run_is_titled_by_its_variant(tmp_path):
    checkpoint.write_folder(run := tmp_path / "study/runs/gated/seed-0", tiny_checkpoint(tiny_spec()))
    assert "<h1>Inside gated/seed-0</h1>" in lmkiln.load(run).inspect("a").to_html()
