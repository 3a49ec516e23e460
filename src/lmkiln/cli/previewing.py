"""The command that shows how files are read."""

import json
from typing import Annotated, Any

from cyclopts import Parameter

import lmkiln
from lmkiln.cli.common import Data, Json, Name, Reading, print_json, printable
from lmkiln.readers.options import ReadOptions

_LONGEST_SHOWN = 400  # characters of one text
_TASKS = {
    "extract": "Texts with fields, which `train` makes an extractor of",
    "preference": "Chosen and rejected replies, which `train` refines a chat model with",
    "text": "Text, which `train` learns to continue",
    "chat": "Conversations, whose replies `train` learns to write",
    "classify": "Texts with labels, which `train` makes a classifier of",
    "embed": "Texts that are alike, which `train` learns vectors for",
}


def data(
    *data: Data,
    base: Annotated[Name | None, Parameter(name="--from")] = None,
    task: str | None = None,
    show: int = 3,
    reading: Reading = ReadOptions(),
    as_json: Json = False,
) -> None:
    """Show how files will be read: the layout, counts, what is left out and why, and the first records.

    ```
    lmkiln data faq.xlsx
    lmkiln data chats.jsonl --from HuggingFaceTB/SmolLM2-135M-Instruct
    ```

    Parameters
    ----------
    data
        Files, folders or globs.
    base
        The model whose chat template to show conversations in.
    task
        As for train.
    show
        How many records to show.
    """
    found = lmkiln.describe_data(data, base=base, task=task, show=show, **reading.given())
    if as_json:
        print_json(found)
        return
    counts = ", ".join(f"{name}: {count:,}" for name, count in found["counts"].items())
    lines = [f"{_TASKS.get(found['task'], found['task'])} ({counts}).", *found["layout"], *found["notes"]]
    if found["task"] == "chat" and found["records"]:
        lines.append("\nAs the model sees them. It learns what is between ⟦ and ⟧.")
    if "schema" in found:
        lines.append(f"\nThe answers' schema: {_cut(json.dumps(found['schema'], ensure_ascii=False))}")
    for number, record in enumerate(found["records"], 1):
        lines += [f"\n--- {number}", _shown(record)]
    print(printable("\n".join(lines)))


def _shown(record: dict[str, Any]) -> str:
    if "parts" in record:
        return "".join(f"⟦{_cut(part['text'])}⟧" if part["learnt"] else _cut(part["text"]) for part in record["parts"])
    if list(record) == ["text"]:
        return (
            f"{record['text'][:_LONGEST_SHOWN]} [...]" if len(record["text"]) > _LONGEST_SHOWN else str(record["text"])
        )
    return "\n".join(f"{name}: {_cut(str(value))}" for name, value in record.items())


def _cut(text: str) -> str:
    half = _LONGEST_SHOWN // 2
    return f"{text[:half]} [...] {text[-half:]}" if len(text) > _LONGEST_SHOWN + 20 else text
