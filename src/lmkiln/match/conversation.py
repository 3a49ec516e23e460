"""A sheet as one side of a chat: what it says for each outcome, and how a person picks an offered question."""

import re
from dataclasses import replace

from lmkiln.match.faq import Faq
from lmkiln.match.results import OFFERED, Matches

NO_ANSWER = "Sorry, I have no answer to that."
_OFFER = "I am not sure. Do you mean one of these? Reply with its number."
_PICK = re.compile(r"\s*([1-9])[.)]?\s*")


def answer_in_chat(faq: Faq, said: str, before: tuple[str, str] | None) -> Matches:
    """`before` is the previous question and its reply. Asking that again gives what a number refers to."""
    pick = _PICK.fullmatch(said)
    if pick and before and before[1].startswith(_OFFER):
        offered = faq.match(before[0], OFFERED)
        if int(pick[1]) <= len(offered.matches) and reply_text(offered) == before[1].strip():
            return replace(offered, outcome="answer", matched=True, matches=[offered.matches[int(pick[1]) - 1]])
    return faq.match(said, OFFERED)


def reply_text(found: Matches) -> str:
    """An answer says which question it is for, and where it comes from."""
    if found.outcome == "none":
        return NO_ANSWER
    if found.matched:
        best = found.matches[0]
        named = (
            best.source
            if best.question in best.source or best.question.endswith("...")
            else f"{_one_line(best.question)} ({best.source})"
        )
        return f"{best.answer}\n\n— {named}"
    # A source tells apart two that ask the same.
    questions = [_one_line(each.question) for each in found.matches]
    lines = (
        f"{number}. {question}" + (f" ({each.source})" if questions.count(question) > 1 else "")
        for number, (question, each) in enumerate(zip(questions, found.matches, strict=True), 1)
    )
    return "\n".join([_OFFER, *lines])


def _one_line(text: str) -> str:
    return " ".join(text.split())
