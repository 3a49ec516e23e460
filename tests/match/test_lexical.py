from collections import Counter
from math import log, sqrt

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmkiln.core.encoders import is_english
from lmkiln.match import lexical
from lmkiln.match.conflicts import conflict
from lmkiln.match.lexical import InvertedIndex
from lmkiln.match.wording import search_key, words

TEXTS = st.lists(st.text("abc ", max_size=12), min_size=1, max_size=6)


def built(texts, split, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lexical, "_BLOCK_CHARACTERS", 15)
        return InvertedIndex.build(texts, split, **options)


@given(TEXTS, st.text("abcd ", max_size=12))
def test_scores_of_runs_are_tf_idf_cosines(texts, query):
    def runs(text):
        return Counter(f" {text} "[at : at + size] for size in range(2, 6) for at in range(len(text) + 3 - size))

    def unit(text):
        spread = Counter(run for each in texts for run in runs(each))
        weights = {
            run: (1 + log(count)) * (1 + log((1 + len(texts)) / (1 + spread[run]))) for run, count in runs(text).items()
        }
        return {run: weight / sqrt(sum(each**2 for each in weights.values())) for run, weight in weights.items()}

    expected = [sum(weight * unit(text).get(run, 0) for run, weight in unit(query).items()) for text in texts]
    index, count = built(texts, lexical.character_runs), len(texts)
    assert index.cosines(*index.tf_idf(query, count), count).tolist() == pytest.approx(expected, abs=1e-5)
    hashed = lexical.gram_matrix([index.tf_idf(text, count) for text in (query, *texts)])
    assert hashed[0, 1:].tolist() == pytest.approx(expected, abs=0.15)


@given(TEXTS, st.text("abcd ", max_size=12))
def test_scores_of_words_are_bm25s(texts, query):
    split = [[word[:6] for word in text.split()] for text in texts]

    def score(word, text):
        spread, usual = sum(word in each for each in split), sum(map(len, split)) / len(split)
        rarity = log(1 + (len(split) - spread + 0.5) / (spread + 0.5))
        return rarity * text.count(word) * 2.2 / (text.count(word) + 1.2 * (0.25 + 0.75 * len(text) / usual))

    expected = [
        sum(score(word, text) for word in {each[:6] for each in query.split()} if word in text) for text in split
    ]
    found, _ = built(texts, lexical.word_stems, bm25=True).bm25(lexical.word_stems([query]), len(texts))
    assert found.tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("What's the PRICE?!", "whats the price"),
        ("カード", "かーど"),
        ("كم السعر ٥؟", "کم السعر 5"),
        ("Всё ещё", "все еще"),
        ("e-mail", "e mail"),
    ],
)
def test_ways_to_type_one_question(one, other):
    assert search_key(one) == search_key(other)


@pytest.mark.parametrize(("one", "other"), [("C++", "C"), ("5 €", "5 $"), ("किताब", "कताब"), ("0.5", "5"), (".5", "5")])
def test_questions_that_only_look_alike(one, other):
    assert search_key(one) != search_key(other)


@pytest.mark.parametrize(
    ("asked", "stored", "differ"),
    [
        ("a table for two", "Have you a table for 4?", True),
        ("open on Sundays?", "Are you open on Monday?", True),
        ("how to deactivate my card", "How do I activate my card?", True),
        ("I didn't get my refund", "When will I get my refund?", True),
        ("Is it sold without sugar?", "Is it sold with sugar?", True),
        ("puedo cancelar después del envío", "¿Puedo cancelar antes del envío?", True),
        ("Có bán dừa không", "Có bán dưa không?", True),
        ("这个不能吃吗", "这个能吃吗？", True),
        ("can my 8 year old come", "Can children take part?", False),
        ("is it 1,000 a month", "Does it cost 1000?", False),
        ("open 9-17?", "Are you open from 9 to 17?", False),
        ("I can't come tomorrow", "How do I cancel a booking?", False),
        ("my card doesn't work", "My card is not working", False),
        ("shop có bán dừa", "Shop có bán dừa không?", False),
        ("co ban dua khong", "Có bán dừa không?", False),
        ("what is inside the box", "Which side of the box is up?", False),
    ],
)
def test_conflicts(asked, stored, differ):
    assert conflict(words(asked), words(stored)) == conflict(words(stored), words(asked)) == differ


def test_the_language_that_chooses_the_embedder():
    assert is_english(["When do you open?", "Opening hours", "Is there a café?"])
    assert not is_english(["Waar kan ik parkeren?", "Wanneer is de winkel open?"]) and not is_english(["几点开门?"])
