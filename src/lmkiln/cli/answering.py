"""The commands that answer questions, by writing an answer or by finding one."""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

import lmkiln
from lmkiln.cli.common import (
    Data,
    Format,
    Hardware,
    Json,
    Loading,
    Matching,
    ModelName,
    Name,
    Reading,
    json_object,
    print_json,
    printable,
    report_unread,
    unfinished,
)
from lmkiln.readers.options import ReadOptions

if TYPE_CHECKING:
    from lmkiln.core.chat import Message

_OUTCOMES = {
    "answer": "answer: the first",
    "unsure": "unsure: it may be one of these",
    "none": "none: these are only the nearest",
}


def chat(
    model: Annotated[Name | None, Parameter(help="A model to write answers with.")] = None,
    /,
    *,
    faq: Name | None = None,
    invent: bool = False,
    system: str | None = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    seed: int | None = None,
    chat_template_kwargs: str | None = None,
    format: Format = Format(),
    matching: Matching = Matching(),
    reading: Reading = ReadOptions(),
    loading: Loading = Loading(),
) -> None:
    """Talk with a model, or ask a sheet of questions and answers.

    /reset forgets the history, and /quit ends.

    ```
    lmkiln chat HuggingFaceTB/SmolLM2-135M-Instruct
    lmkiln chat --faq faq.xlsx
    ```

    Parameters
    ----------
    faq
        A sheet, or documents, to answer from.
    invent
        With --faq and a model: let the model write an answer when nothing matches.
    system
        A system prompt.
    max_tokens
        The most tokens in a reply.
    temperature
        0 always takes the likeliest token.
    seed
        Makes the replies repeatable.
    chat_template_kwargs
        Variables for the model's chat template, as JSON such as '{"enable_thinking": false}'.
    """
    if model is None and (faq is None or invent):
        raise lmkiln.UserError(
            "Name a model to write answers with." if faq else "Name a model, a --faq sheet, or both."
        )
    options: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    if (held := format.given()) and faq:
        raise lmkiln.UserError("A sheet's answers have no format. Leave out --faq, or --schema, --regex and --choice.")
    options["chat_template_kwargs"] = json_object(chat_template_kwargs, "--chat-template-kwargs")
    sheet = matching.load(faq, reading, loading) if faq else None
    writer = loading.load(model) if model and (invent or not faq) else None
    if writer:
        writer.check_chats()  # before the first question
    from lmkiln.match.conversation import answer_in_chat, reply_text

    opening: list[Message] = [{"role": "system", "content": system}] if system else []
    history = opening[:]
    before = None
    for question in _questions():
        if question == "/reset":
            history, before = opening[:], None
            continue
        answer = ""
        found = answer_in_chat(sheet, question, before) if sheet is not None else None
        if found and not (writer and found.outcome == "none"):
            answer = reply_text(found)
            before = (question, answer)
            print(printable(answer))
        asked: list[Message] = [*history, {"role": "user", "content": question}]
        if writer and not answer:
            if found:
                print("(written by the model, not from the sheet; it may be wrong)")
            with writer.chat(asked, stream=True, **options, **held) as stream:
                try:
                    for piece in stream:
                        print(printable(piece), end="", flush=True)
                except KeyboardInterrupt:  # ends the reply, not the chat
                    stream.close()
                reply = stream.result()
            print(flush=True)
            report_unread(reply)
            if problem := unfinished(reply, bool(held or writer.schema)):
                print(f"({problem})", file=sys.stderr)
            elif reply.reasoning and not reply.text:
                print("(The model did not get past its reasoning. Raise --max-tokens.)", file=sys.stderr)
            answer = reply.text
        if answer:
            history = [*asked, {"role": "assistant", "content": answer}]
        sys.stdout.flush()


def _questions() -> Iterator[str]:
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  # gives input() editing and history
    while True:
        try:
            line = input("\n> " if sys.stdin.isatty() else "").strip().removeprefix("\ufeff")
        except EOFError:
            return
        if line in ("/quit", "/exit"):
            return
        if line:
            yield line


def match(
    faq: Name,
    question: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    /,
    *,
    queries: Name | None = None,
    top: int = 3,
    matching: Matching = Matching(),
    reading: Reading = ReadOptions(),
    hardware: Hardware = Hardware(),
    as_json: Json = False,
) -> None:
    """Answer a question from a sheet or from documents.

    The outcome is answer, unsure or none. Each score is the probability that its answer is right.

    ```
    lmkiln match faq.xlsx "when do you open on sunday"
    lmkiln match manuals/ "how do I descale it"
    ```

    Parameters
    ----------
    faq
        A sheet of questions and answers, or a document or a folder of them.
    question
        The question to look up.
    queries
        A file of questions instead: one a line, or a table.
    top
        How many matches to show.
    """
    if (question is None) == (queries is None):
        raise lmkiln.UserError("Give either a question or --queries FILE.")
    asked = [question or ""] if queries is None else lmkiln.read_texts(queries, encoding=reading.encoding)
    sheet = matching.load(faq, reading, hardware)
    for result in sheet.match(asked, top=top):
        if as_json:
            print_json(asdict(result))
            continue
        print(printable(f"{result.query}  [{_OUTCOMES[result.outcome]}]"))
        for each in result.matches:
            print(
                printable(
                    f"  {each.score:.2f}  {each.question}  ({each.source})\n        "
                    + each.answer.replace("\n", "\n        ")
                )
            )


def embed(
    model: ModelName,
    /,
    *data: Data,
    out: Path,
    prompt_name: str | None = None,
    truncate: bool = False,
    reading: Reading = ReadOptions(),
    loading: Loading = Loading(),
) -> None:
    """Write a vector for each line of a text file, row of a table or passage of a document, as a NumPy file.

    Beside it, NAME.texts.jsonl has a line for each vector, with its text and source.

    ```
    lmkiln embed sentence-transformers/all-MiniLM-L6-v2 sentences.txt --out vectors.npy
    ```

    Parameters
    ----------
    data
        Files, folders or globs.
    out
        A new .npy file.
    prompt_name
        One of the model's prompts, such as query or document, in place of its default one.
    truncate
        Read only the start of a text that is too long for the model. Otherwise its windows are pooled.
    """
    import numpy as np

    from lmkiln.system import storage

    out = storage.unused_path(out)
    listing = storage.unused_path(out.with_suffix(".texts.jsonl"))
    passages = lmkiln.read_passages(data, **reading.given())
    vectors = loading.load(model).embed([each.text for each in passages], prompt_name=prompt_name, truncate=truncate)
    with storage.replacing(out) as partial, partial.open("wb") as file:
        np.save(file, vectors)
        with storage.replacing(listing) as partial, partial.open("w", encoding="utf-8", newline="\n") as lines:
            for each in passages:
                print(json.dumps({"text": each.text, "source": each.source}, ensure_ascii=False), file=lines)
    print(
        f"Saved {len(vectors):,} vectors of {vectors.shape[1]} values in {out}, and their texts in {listing}",
        file=sys.stderr,
    )
