"""The questions and answers in a document: as headings, after Q: and A:, or as the first lines of paragraphs."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lmkiln.readers.documents.paragraphs import MINOR_HEADING, Paragraph, Section, joined, sections
from lmkiln.readers.names import role_of
from lmkiln.readers.spelling import is_question

# A word and a colon that start a line, perhaps numbered or in bold: "Q:", "**Answer 2:**", "1. Pregunta:", "Q1.".
_LABEL = re.compile(
    r"[ >*_-]*(?:\d+[.)] *)?(?:(?P<word>[^\d:：*_.\n]{1,20}?) *\d* *[*_]*[:：]|(?P<letter>[QA])\d*[.)](?= ))[*_]*\s*"
)
_SHORT_LABELS = {"p": "question", "r": "answer", "f": "question", "в": "question", "о": "answer", "hỏi": "question"}
_SHORT_LABELS |= {"đáp": "answer", "س": "question", "ج": "answer", "ans": "answer", "ques": "question"}
_NUMBERING = re.compile(r"^(?:\d+[.)]|\d+(?:\.\d+)+\.?)\s+")
_QUESTION_LEVEL = MINOR_HEADING + 1
_LONGEST_QUESTION = 300  # characters, of a line that has nothing else to mark it as one
_FAQ_SHARE = 2 / 3  # of a document's text; an introduction and a list of contents may take the rest


class Questions(NamedTuple):
    """A document, divided."""

    asked: list[tuple[list[str], Section]]  # the wordings of each question, and a section that holds its answer
    others: list[Section]

    @property
    def is_faq(self) -> bool:
        inside = sum(len(joined([*section.headings[-1:], *section.body])) for _, section in self.asked)
        outside = sum(len(joined(section.body)) for section in self.others)
        return inside > 0 and inside >= _FAQ_SHARE * (inside + outside)


def find_questions(paragraphs: Sequence[Paragraph]) -> Questions:
    labelled = _with_labels(paragraphs)
    found = _divide(sections(labelled or paragraphs))
    if not found.asked:
        by_lines = _divide(sections(_with_first_lines(paragraphs)))
        # In a story, too, some paragraphs are questions. In a list of them, answers are a few paragraphs at most.
        if by_lines.is_faq and 1 < len(by_lines.asked) >= len(paragraphs) / 5:
            return by_lines
    return found


def _divide(parts: Sequence[Section]) -> Questions:
    found = Questions([], [])
    # Where most headings of one level ask something, the others, such as "I forgot my password", do too.
    votes: Counter[int] = Counter()
    for section in parts:
        if section.headings and section.body:
            votes[section.headings[-1].level] += 1 if _asks(section.headings[-1].text) else -2
    for section in parts:
        own = section.headings[-1] if section.headings else Paragraph("")
        wordings = [_NUMBERING.sub("", line) for line in own.text.split("\n")]
        answering = found.asked[-1][1] if found.asked else None
        if own.level == _QUESTION_LEVEL or _asks(own.text) or (votes[own.level] > 0 and section.body):
            found.asked.append((wordings, Section(section.headings, list(section.body))))
        elif (
            answering
            and answering.headings[-1] in section.headings[:-1]
            and (answering.headings[-1].level > 1 or own.level == MINOR_HEADING)
        ):
            answering.body.extend([own, *section.body])  # a part of the answer
        else:
            found.others.append(section)
    # A question with nothing under it is a title, or one that nobody has answered yet.
    unanswered = [section for _, section in found.asked if not section.body]
    return Questions([each for each in found.asked if each[1].body], found.others + unanswered)


def _asks(heading: str) -> bool:
    return is_question(heading) or "? " in heading or "？" in heading


def _label(line: str) -> tuple[str | None, str]:
    """ "question", "answer" or None, and the line without its label."""
    if found := _LABEL.match(line):
        word = (found["word"] or found["letter"]).strip().lower()
        role = _SHORT_LABELS.get(word) or role_of(word)
        if role in ("question", "answer"):
            return role, line[found.end() :].removesuffix(
                "**" if line.startswith("**") and line.count("**") == 2 else ""
            )
    return None, line


def _with_labels(paragraphs: Sequence[Paragraph]) -> list[Paragraph] | None:
    """With each labelled question as a heading, and without the labels. None if there are no such questions."""
    found: list[Paragraph] = []
    labels = 0
    for paragraph in paragraphs:
        runs: list[tuple[str | None, list[str]]] = []
        for role, line in map(_label, paragraph.text.split("\n")):
            # A question may be wrapped, or have its answer on the next line with no label.
            ended = bool(runs) and runs[-1][0] == "question" and is_question(runs[-1][1][-1])
            if role == "question" and runs and runs[-1][0] == role:
                runs[-1][1].append(f"\n{line}")  # another wording
            elif role or ended or not runs:
                runs.append((role, [line]))
            else:
                runs[-1][1].append(line)
        for role, lines in runs:
            labels += role == "question"
            if role == "question":
                text = "\n".join(each.strip() for each in " ".join(lines).split("\n"))
                found.append(Paragraph(text, _QUESTION_LEVEL, paragraph.page))
            elif text := "\n".join(lines).strip("\n"):
                if found and not found[-1].text:  # "Question:" stood alone
                    found[-1] = found[-1]._replace(text=" ".join(text.split()))
                else:
                    found.append(Paragraph(text, 0 if role else paragraph.level, paragraph.page))
    # One such line in a long text is a quotation, or an example.
    return [each for each in found if each.text] if labels >= max(1, len(paragraphs) / 20) else None


def _with_first_lines(paragraphs: Sequence[Paragraph]) -> Iterator[Paragraph]:
    for paragraph in paragraphs:
        first, _, rest = paragraph.text.partition("\n")
        if not paragraph.level and len(first) <= _LONGEST_QUESTION and first.rstrip()[-1:] in ("?", "？", "؟"):
            yield Paragraph(first.strip(), _QUESTION_LEVEL, paragraph.page)
            if rest.strip():
                yield paragraph._replace(text=rest.strip())
        else:
            yield paragraph
