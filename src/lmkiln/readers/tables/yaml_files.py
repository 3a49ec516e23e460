"""YAML that holds questions: Rasa's training data, or records. Other YAML is a program's settings, and stays text."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lmkiln.errors import UserError, reading
from lmkiln.readers.files import read_text, read_whole, suffix
from lmkiln.readers.options import ReadOptions
from lmkiln.readers.tables.cells import Row, Table
from lmkiln.readers.tables.objects import value_table
from lmkiln.system.progress import remark, remarks

_RASA = re.compile(
    r"^(nlu|rules|stories):\s*(#.*\n\s*)*- +(intent|regex|lookup|synonym|rule|story):|^responses:\s*(#.*\n\s*)*utter_",
    re.M,
)
_RECORDS = re.compile(r"^[ -]*(answers?|a|responses?|output|completion): |^conversations:\s*- +- ", re.M | re.I)
_QUESTIONS = re.compile(r"^[ -]*(questions?|q|patterns|instruction|prompt):\s|^conversations:", re.M | re.I)
_ENTITY = re.compile(r"\[([^][]+)](?:\([^()]+\)|\{[^{}]+}|\[\{[^][]+}])")  # [Paris](city)


def yaml_kind(path: Path, encoding: str | None) -> str | None:
    """ "rasa", "records", or None for any other file."""
    if suffix(path) in (".yml", ".yaml"):
        with suppress(UserError), remarks(quiet=True):
            start = next(read_text(path, encoding))
            if _RASA.search(start):
                return "rasa"
            if _RECORDS.search(start) and _QUESTIONS.search(start):
                return "records"
    return None


def _load(path: Path, encoding: str | None) -> list[Any]:
    import yaml

    text = read_whole(path, encoding)
    with reading(path, "YAML"):
        # This loader leaves every value as text. Others read an answer of No as false, and 007 as 7.
        loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
        if sum(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text, loader)) > 30:
            raise UserError(f"{path} has over 30 aliases, which could stand for text without end. Save it as JSON.")
        return list(yaml.load_all(text, loader))


def read_yaml(path: Path, options: ReadOptions) -> Table:
    return value_table(path, _load(path, options.encoding), options)


def read_rasa(paths: Sequence[Path], encoding: str | None) -> Iterator[tuple[Path, Table]]:
    """A table for each file of examples. Their responses may be in any of the files."""
    contents = {path: part for path in paths for part in _load(path, encoding) if isinstance(part, dict)}
    responses: dict[str, list[str]] = {}
    replies: dict[str, set[tuple[str, ...]]] = {}  # by intent, each run of actions that follows it
    for path, content in contents.items():
        with reading(path, "Rasa's training data"):
            for name, variants in (content.get("responses") or {}).items():
                # A variant with a condition is right only in some states of a conversation.
                responses[name] = [each["text"] for each in variants if "text" in each and "condition" not in each]
            for story in [*(content.get("rules") or ()), *(content.get("stories") or ())]:
                for intent, actions in _turns(story.get("steps") or ()):
                    replies.setdefault(intent, set()).add(actions)
        if others := content.keys() - {"version", "nlu", "responses", "rules", "stories", "intents"}:
            remark(f"Not read in {path}: {', '.join(sorted(others))}.", routine=True)

    def answers(intent: str) -> list[str]:
        if len(runs := replies.get(intent, ())) == 1 and all(map(responses.get, actions := next(iter(runs)))):
            return responses[actions[0]] if len(actions) == 1 else ["\n".join(responses[each][0] for each in actions)]
        return responses.get(f"utter_{intent}", [])

    def rows(path: Path) -> Iterator[Row]:
        number, others = 0, 0
        with reading(path, "Rasa's training data"):
            for item in contents[path]["nlu"]:
                if "intent" not in item:
                    others += 1
                    continue
                examples = item.get("examples") or ()
                if isinstance(examples, str):
                    texts = [line.strip().removeprefix("-") for line in examples.splitlines() if line.strip()]
                else:
                    texts = [each if isinstance(each, str) else each["text"] for each in examples]
                for text in texts:
                    number += 1
                    cells = {"question": _ENTITY.sub(r"\1", text).strip(), "intent": item["intent"]}
                    yield number, cells | ({"answers": answers(item["intent"])} if responses else {})
        if others:
            remark(f"Not read in {path}: {others} of its items are synonyms, patterns or lookup tables.", routine=True)

    with_examples = [path for path, content in contents.items() if content.get("nlu")]
    if not with_examples:
        raise UserError(f"{paths[0]} has no example questions. Give the file that has Rasa's `nlu` with it.")
    for path in with_examples:
        yield path, Table(str(path), ["question", "intent", *(["answers"] if responses else [])], rows(path))


def _turns(steps: Sequence[dict[str, Any]]) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each intent of a rule or story, with the actions that follow it."""
    for index, step in enumerate(steps):
        if "intent" in step:
            end = next((at for at in range(index + 1, len(steps)) if "action" not in steps[at]), len(steps))
            if end > index + 1:
                yield step["intent"], tuple(each["action"] for each in steps[index + 1 : end])
