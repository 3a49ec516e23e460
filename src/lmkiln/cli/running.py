"""The commands that run a model."""

import sys
from typing import Annotated

from cyclopts import Parameter

import lmkiln
from lmkiln.cli.common import (
    Format,
    Json,
    Loading,
    ModelName,
    Text,
    json_object,
    print_json,
    printable,
    report_unread,
    text_or_stdin,
    unfinished,
)


def generate(
    model: ModelName,
    prompt: Text = "",
    /,
    *,
    max_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    presence_penalty: float | None = None,
    frequency_penalty: float | None = None,
    logit_bias: str | None = None,
    stop: Annotated[list[str] | None, Parameter(allow_leading_hyphen=True, json_list=False)] = None,
    seed: int | None = None,
    ignore_eos: bool = False,
    markers: bool = False,
    format: Format = Format(),
    loading: Loading = Loading(),
    as_json: Json = False,
) -> None:
    """Continue a prompt.

    Sampling settings default to the model's own.

    ```
    lmkiln generate my-model "ROMEO:" --max-tokens 100 --seed 1
    ```

    Parameters
    ----------
    prompt
        The text to continue, or - to read it from stdin.
    max_tokens
        The most new tokens. 256 by default.
    temperature
        0 always takes the likeliest token.
    top_k
        Choose among this many likeliest tokens. 0 for all.
    top_p
        Choose among the likeliest tokens that together have this probability.
    min_p
        Leave out tokens less likely than this share of the likeliest one.
    repetition_penalty
        Above 1, makes tokens that have occurred less likely.
    presence_penalty
        Taken from the logit of each token that is in the reply.
    frequency_penalty
        The same, for each time that it is there.
    logit_bias
        Added to the logits of token ids, as JSON such as '{"198": -100}'.
    stop
        End before this text. Can be given several times.
    seed
        Makes the result repeatable.
    ignore_eos
        Go on past the model's end token.
    markers
        Read special tokens that the prompt spells, such as `<|im_end|>`, as those tokens and not as text.
    """
    prompt = text_or_stdin(prompt)
    biases = json_object(logit_bias, "--logit-bias")
    held = format.given()
    stream = loading.load(model).stream(
        prompt,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        logit_bias={int(token) if token.isdecimal() else -1: bias for token, bias in biases.items()},
        stop=stop,
        seed=seed,
        ignore_eos=ignore_eos,
        markers=markers,
        **held,
    )
    if as_json:
        result = stream.result()
        fields = ("text", "tokens", "finish_reason", "prompt_tokens", "prompt_tokens_cut", "tokens_forgotten", "parsed")
        print_json({name: getattr(result, name) for name in fields})
        return
    if sys.stdout.isatty():
        print(prompt, end="", file=sys.stderr, flush=True)
    for piece in stream:
        print(printable(piece), end="", flush=True)
    print(flush=True)
    report_unread(stream.result())
    if problem := unfinished(stream.result(), bool(held)):
        raise lmkiln.UserError(problem)
