import csv
import os
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import tiny_checkpoint, tiny_spec
from saved_files import delimited, written

import lmkiln
from lmkiln.core import checkpoint
from lmkiln.match import conversation
from lmkiln.match.accents import Accents
from lmkiln.match.calibration import fit_correction
from lmkiln.readers.layouts import knowledge

FILES = Path(__file__).parents[1] / "fixtures" / "files"
EXAMPLE = Path(__file__).parents[2] / "examples" / "faq.csv"
ROWS = [
    ["question", "answer"],
    ["Bệnh viện ở đâu?", "Phố Huế"],
    ["Bàn ở đâu?", "table"],
    ["Bán ở đâu?", "sell"],
    ["几点开门?", "九点"],
]


@pytest.fixture
def embedder(tmp_path):
    checkpoint.write_folder(tmp_path / "embedder", tiny_checkpoint(tiny_spec(causal=False)))
    return lmkiln.load(tmp_path / "embedder")


@pytest.mark.parametrize("lexical_only", [True, False])
def test_a_stored_question_finds_itself_however_it_is_typed(lexical_only, embedder, tmp_path):
    faq = lmkiln.load_faq(written(tmp_path / "faq.csv", delimited(ROWS)), embedder="none" if lexical_only else embedder)
    typed = {
        "benh vien o dau": "Phố Huế",
        "BE\u0323\u0302NH VIỆN Ở ĐÂU": "Phố Huế",
        "bàn ở đâu": "table",
        "bán ở đâu": "sell",
        "几点开门": "九点",
    }
    for result, answer in zip(faq.match(list(typed)), typed.values(), strict=True):
        assert (result.matched, result.matches[0].answer, result.matches[0].score) == (True, answer, 1.0)
    assert faq.match("b\u1ec7nh").matches == faq.match("be\u0323\u0302nh").matches
    assert not any(result.matched for result in faq.match(["", "?!"]))
    assert len(faq.match("a", top=100).matches) == 4


def test_the_index_follows_edits_and_embeds_only_what_is_new(embedder, tmp_path, monkeypatch):
    path, embedded, embed = written(tmp_path / "faq.csv", delimited(ROWS)), [], embedder.embed
    faq = lmkiln.load_faq(path, embedder=embedder)
    before = faq.match("Bệnh viện", top=1).matches
    monkeypatch.setattr(
        embedder, "embed", lambda texts, *more, **options: embedded.extend(texts) or embed(texts, *more, **options)
    )
    written(path, delimited([ROWS[0], ["Is it new?", "Yes"], *ROWS[1:3], ["几点开门?", "十点"]]))
    assert [result.matches[0].answer for result in faq.match(["is it new", "几点开门"])] == ["Yes", "十点"]
    assert {"Is it new?", "Yes", "十点"} <= set(embedded) and not {"Bệnh viện ở đâu?", "Phố Huế", "几点开门?"} & set(
        embedded
    )
    assert faq.match("Bệnh viện", top=1).matches[0].answer == before[0].answer


def test_a_sheet_stays_the_one_that_was_loaded_when_the_program_changes_folder(tmp_path, monkeypatch):
    for name in ("here", "there"):
        written(tmp_path / name / "faq.csv", f"question,answer\nWhere?,{name}\n")
    monkeypatch.chdir(tmp_path / "here")
    faq = lmkiln.load_faq("faq.csv", embedder="none")
    monkeypatch.chdir(tmp_path / "there")
    assert faq.match("Where?").matches[0].answer == "here"


def test_a_new_last_row_without_a_line_break_counts_once_the_file_has_been_left_alone(tmp_path):
    path = written(tmp_path / "faq.csv", "question,answer\nOpen?,At nine\n")
    faq = lmkiln.load_faq(path, embedder="none")
    path.write_text("question,answer\nOpen?,At nine\nPrice?,It costs 3")
    assert len(faq) == 1 and "middle of a line" in faq.problem
    os.utime(path, (time.time() - 60,) * 2)
    assert (len(faq), faq.problem) == (2, None)


def test_a_context_column_tells_equal_questions_apart(tmp_path):
    path = written(tmp_path / "faq.csv", "question,town,answer\nOpen when?,Leeds,At nine\nOpen when?,Porto,At ten\n")
    faq = lmkiln.load_faq(path, embedder="none", context_column="town")
    assert [each.matches[0].answer for each in faq.match(["open in Leeds", "open in Porto"])] == ["At nine", "At ten"]


def test_diacritics_come_back_as_the_sheet_spells_neighbouring_words():
    accents = Accents(["Cái bàn ở đâu?", "Bàn học", "Cửa hàng bán hoa"])
    assert accents.restore("Ai ban hoa o dau, NASA?") == "Ai bán hoa ở đâu, NASA?"
    assert accents.restore("cai ban") == "cái bàn"
    assert accents.restore("cái ban") == "cái ban"


def test_spelling_alone_tells_a_near_question_from_an_unrelated_one():
    faq = lmkiln.load_faq(EXAMPLE, embedder="none")
    near, far = faq.match(["how much does one class cost", "Who invented the telephone?"])
    assert (near.matched, near.matches[0].question, far.matched) == (True, "How much does a class cost?", False)


@pytest.mark.parametrize(
    ("name", "asked", "answer"),
    [
        ("sign_both.csv", "Can I store it at -5 degrees.", "No, frost ruins it."),
        ("sign_both.csv", "can i store it at −5 degrees", "No, frost ruins it."),
        ("sign_both.csv", "Can I store it at 5 degrees.", "Yes, that is safe."),
        ("vietnamese_both.csv", "Có bán dừa không.", "Không bán dừa."),
        ("arabic.csv", "اين اجد الاداره", "في الطابق الأول."),
    ],
)
def test_a_stored_question_is_told_from_its_twin(name, asked, answer):
    found = lmkiln.load_faq(FILES / name, embedder="none").match(asked)
    assert (found.outcome, found.matches[0].answer, found.matches[0].score) == ("answer", answer, 1)


def test_arithmetic_keeps_its_signs(tmp_path):
    sums = {"5*3": "15", "5-3": "2", "1/2": "half", "1.2": "more than one"}
    faq = lmkiln.load_faq(
        written(tmp_path / "a.csv", delimited([ROWS[0], *([f"What is {q}?", a] for q, a in sums.items())])),
        embedder="none",
    )
    assert [faq.match(f"what is {each}").matches[0].answer for each in sums] == list(sums.values())
    assert faq.match("what is 5 * 3").matches[0].score == 1 and not faq.match("What is 5+3?").matched


@pytest.mark.parametrize(
    "asked",
    [
        "Is the glaze unsafe for food?",
        "Is the glaze not safe for food?",
        "How do I turn off two-step login?",
        "Can I cancel after the order ships?",
        "What is the fee for the 2025 course?",
        "How do I convert dollars to euros?",
    ],
)
def test_the_opposite_question_is_only_offered_whatever_the_threshold(asked):
    assert lmkiln.load_faq(FILES / "negation.csv", embedder="none", threshold=0.1).match(asked).outcome == "unsure"


def test_another_wording_does_not_excuse_the_opposite_question(tmp_path):
    rows = [["Is the glaze safe for food?", "Yes."], ["Can I eat from glaze?", "Yes."]]
    rows += [["Send 5 euros to Ann", "Sent."], ["Send 7 euros to Bob", "Sent."], ["Send euros to Ann", "Sent."]]
    faq = lmkiln.load_faq(written(tmp_path / "a.csv", delimited([ROWS[0], *rows])), embedder="none", threshold=0.1)
    assert [each.outcome for each in faq.match(["Is the glaze unsafe for food?", "Send 9 euros to Bob"])] == [
        "unsure",
        "answer",
    ]


def test_conflicting_answers_are_named_and_both_offered(caplog):
    faq = lmkiln.load_faq(FILES / "duplicates.csv", embedder="none", threshold=0.2)
    assert "'Is it dishwasher safe?', in duplicates.csv, row 2 and duplicates.csv, row 3" in caplog.text
    for found in faq.match(["Is it dishwasher safe?", "is it really dishwasher safe"]):
        assert (found.outcome, {each.answer for each in found.matches}) == ("unsure", {"Yes.", "No, wash by hand."})


def test_a_person_picks_an_offered_question_by_its_number():
    faq = lmkiln.load_faq(FILES / "duplicates.csv", embedder="none")
    offer = conversation.reply_text(conversation.answer_in_chat(faq, "Is it dishwasher safe?", None))
    assert offer.endswith("2. Is it dishwasher safe? (duplicates.csv, row 3)")
    picked = conversation.answer_in_chat(faq, "2", ("Is it dishwasher safe?", offer))
    assert conversation.reply_text(picked) == "No, wash by hand.\n\n— Is it dishwasher safe? (duplicates.csv, row 3)"
    assert not conversation.answer_in_chat(faq, "3", ("Is it dishwasher safe?", offer)).matched


def intents(folder):
    colours, things = ["red", "green", "blue", "black"], ["kettle", "teapot", "saucer", "jug", "plate"]
    rows = [
        [f"{start} {colour} {thing}?", f"About the {thing}."]
        for thing in things
        for colour in colours
        for start in ("Is there a", "I want a")
    ]
    return written(folder / "intents.csv", delimited([ROWS[0], *rows]))


def test_the_matches_are_different_answers_whose_scores_sum_to_one_at_most(embedder, tmp_path):
    for each in ("none", embedder):
        matches = lmkiln.load_faq(intents(tmp_path), embedder=each).match("Have you a red teapot or jug?").matches
        scores = [match.score for match in matches]
        assert (
            len({match.answer for match in matches}) == 3
            and scores == sorted(scores, reverse=True)
            and sum(scores) < 1.001
        )


def test_a_sheet_whose_wordings_are_labelled_at_random_learns_to_doubt_itself(tmp_path):
    """The general weights take a question that is nearly a stored one for that one. Here that is wrong."""
    rows = [
        [f"Is item {chr(97 + n // 26)}{chr(97 + n % 26)}q{'x' * (n % 7)} {end}?", f"Answer {(n * 7 + k * 3) % 9}"]
        for n in range(100)
        for k, end in enumerate(("here", "here now"))
    ]
    noisy, clean = (
        lmkiln.load_faq(path, embedder="none").searches()[0]
        for path in (written(tmp_path / "a.csv", delimited([ROWS[0], *rows])), intents(tmp_path))
    )
    assert noisy.correction(2.0) < 0.5 and clean.correction(2.0) > 1.5


def test_an_embedder_that_knows_the_sheet_by_heart_is_trusted_less():
    right = np.arange(300) % 3 > 0
    easy, usual = np.where(right, 6.0, -2.0), np.where(right, 2.0, -1.0)
    assert fit_correction(easy, right, tuned=True)(1.0) < fit_correction(easy, right, tuned=False)(1.0) - 1
    assert fit_correction(usual, right, tuned=True) == fit_correction(usual, right, tuned=False)


def test_a_held_out_wording_is_scored_as_by_a_sheet_without_it(embedder, tmp_path):
    whole = lmkiln.load_faq(path := intents(tmp_path), embedder=embedder)
    lines = path.read_text().splitlines(keepends=True)
    less = lmkiln.load_faq(written(tmp_path / "less.csv", "".join(lines[:4] + lines[5:])), embedder=embedder)
    one, other = (faq.searches()[0] for faq in (whole, less))
    held, asked = (
        one.shortlist(one.held_out(3, False)),
        other.shortlist(other.questions([one.sheet.rows[3].question])[0]),
    )
    assert held.features[:, 3:] == pytest.approx(
        asked.features[:, 3:], abs=1e-3
    )  # the cosines; rarities differ a little


def test_too_many_rows_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(knowledge, "MOST_ENTRIES", 10)
    with pytest.raises(lmkiln.UserError, match="limit of 10 rows"):
        lmkiln.load_faq(intents(tmp_path), embedder="none")


def test_documents_answer_with_a_passage_and_only_what_changed_is_embedded(embedder, tmp_path, monkeypatch):
    written(
        tmp_path / "docs/kiln.md",
        "# Kiln\n\n## Firing\n\nA firing takes nine hours.\n\n## Cooling\n\nWait a whole day.",
    )
    written(tmp_path / "docs/shop/terms.html", "<h1>Returns</h1><p>Unused clay can be returned within thirty days.")
    written(tmp_path / "docs/faq.csv", "question,answer\nWhere can I park?,Behind the shop.\n")
    faq = lmkiln.load_faq(tmp_path / "docs", embedder="none")
    passage, row, unknown = faq.match(["how many hours does a firing take", "where can i park", "Who wrote Hamlet?"])
    assert (passage.matches[0].answer, passage.matches[0].source) == ("A firing takes nine hours.", 'kiln.md, "Firing"')
    assert (row.matches[0].source, row.outcome, unknown.outcome) == ("faq.csv, row 2", "answer", "none")
    faq, embedded, embed = lmkiln.load_faq(tmp_path / "docs", embedder=embedder), [], embedder.embed
    monkeypatch.setattr(
        embedder, "embed", lambda texts, *more, **options: embedded.extend(texts) or embed(texts, *more, **options)
    )
    written(tmp_path / "docs/new.txt", "The spare key is under the mat.")
    assert len(faq) == 5 and embedded == ["The spare key is under the mat."]


def test_eval_counts_blank_answers_and_writes_rows_that_stay_text(cli, tmp_path):
    dog, clay = (
        "Only assistance dogs, because of the clay dust.",
        "Yes: white and speckled stoneware, in bags of 10 kg.",
    )
    asked = [
        ["can i bring my dog", dog],
        ["do you sell clay", dog],
        ["where can i park", ""],
        ["=zzz()", ""],
        ["qqq", clay],
    ]
    path = written(tmp_path / "asked.csv", delimited([ROWS[0], *asked]))
    found = lmkiln.load_faq(EXAMPLE, embedder="none").accuracy(path, tmp_path / "rows.csv")
    assert [found[key] for key in ("queries", "answerable", "precision", "recall", "matched")] == [
        5,
        3,
        1 / 3,
        1 / 3,
        0.6,
    ]
    assert {"threshold": 0.9, "precision": 1 / 3, "recall": 1 / 3, "matched": 0.6} in found["thresholds"]
    assert found["confusions"][0] == {
        "expected": dog,
        "got": clay,
        "count": 1,
        "example": "do you sell clay",
        "matched_question": "Do you sell clay?",
    }
    rows = list(csv.DictReader((tmp_path / "rows.csv").read_text("utf-8-sig").splitlines()))
    assert [row["result"] for row in rows[:4]] == ["right", "wrong", "should not be answered", "rightly not answered"]
    assert rows[3]["question"] == "'=zzz()"
    for arguments in ([path, "--embedder", "none"], ["none", path]):
        assert "precision           0.3333" in cli("eval", *arguments, "--faq", EXAMPLE)[1]


def test_with_no_questions_a_sheet_is_tested_against_itself(tmp_path):
    path = intents(tmp_path)
    path.write_text(path.read_text() + "Is there a blue kettle too?,About the jug.\n")
    found = lmkiln.load_faq(path, embedder="none").accuracy()
    assert found["queries"] == 41 and 0.9 < found["accuracy"] < 1
    assert ("About the jug.", "About the kettle.") in [(each["expected"], each["got"]) for each in found["confusions"]]


@pytest.mark.hub
def test_the_default_embedder_answers_by_meaning_and_refuses_near_misses():
    faq = lmkiln.load_faq(EXAMPLE)
    meant = {
        "can I pay in cash": "Which payment methods do you accept?",
        "What are your opening hours?": "When is the studio open?",
        "Can my kids come?": "Can children take part?",
        "do you take credit cards": "Which payment methods do you accept?",
        "are pets allowed": "Can I bring my dog?",
        "Onde posso estacionar?": "Where can I park?",
        "cuanto cuesta una clase": "How much does a class cost?",
        "Tôi có thể đỗ xe ở đâu?": "Where can I park?",
    }
    found = faq.match(list(meant))
    assert [each.matches[0].question for each in found] == list(meant.values())
    assert "none" not in [each.outcome for each in found] and found[0].matched
    misses = ["Do you sell pizza?", "Do you teach in French?", "How do I make a booking?", "Where is the studio?"]
    assert not any(each.matched for each in faq.match([*misses, "How hot does the sun get?"]))
    assert faq.match("Who invented the telephone?").outcome == "none"
    assert not faq.match("Quem inventou o telefone?").matched  # the sheet has one row in Portuguese
