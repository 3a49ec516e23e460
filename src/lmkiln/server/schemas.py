"""Request bodies. A parameter that would change the result is either implemented or refused by name."""

import asyncio
import re
from difflib import get_close_matches
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError
from starlette.requests import ClientDisconnect, Request

from lmkiln.engine.options import MOST_LOGPROBS
from lmkiln.server import limits
from lmkiln.server.errors import ApiError

Tokens = Annotated[int, Field(ge=0, le=limits.NEW_TOKENS)] | None
Alternatives = Annotated[int, Field(ge=0, le=MOST_LOGPROBS)] | None
Texts = Annotated[str | list[str] | list[int] | list[list[int]], Field(union_mode="left_to_right")]

ANY_OBJECT = {"type": "object"}

# These only label, route or speed up a request.
_HARMLESS = re.compile(r"user|store|metadata|service_tier|safety_identifier|prompt_cache_.*|cache_prompt|prediction")
# These are accepted at the values that ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("best_of", "num_beams", "length_penalty", "typical_p"), (1,)),
    **dict.fromkeys(("functions", "stop_token_ids", "bad_words"), ([],)),
    "function_call": ("none", "auto"),
    **dict.fromkeys(("min_tokens", "mirostat", "use_beam_search"), (0,)),
    **dict.fromkeys(("skip_special_tokens", "normalize"), (True,)),
    "suffix": ("",),
    "background": (False,),
    "truncation": ("auto", "disabled"),
    "top_logprobs": (0,),
    "assets": ({},),
    "modalities": (["text"],),
}
# What OpenAI, vLLM, llama.cpp and transformers name the things that steer a result. Clients send new fields all the
# time, and any other is named in the reply as ignored.
_STEERING = re.compile(
    r"penal|sampl|temp|^(top|min|max|stop|guided|dry|xtc|num|n)_|logit|logprob|grammar|schema|regex|format|beam|mirostat"
    r"|tool|function|audio|search|lora|truncat|instruct|think|reasoning|special|allowed|dtype|include_stop"
    r"|^(documents|system|images?|options|conversation|prompt|previous_response_id)$"
)


class Body(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)

    takes_unknown: ClassVar[bool] = False  # only where clients are written for other servers
    model: str | None = None

    def ignored(self) -> list[str]:
        """The fields that we do not know and that are taken to be harmless. Any other is refused."""
        if len(self.model_extra or ()) > limits.UNKNOWN_FIELDS:
            raise ApiError(400, f"The body has over {limits.UNKNOWN_FIELDS} unknown fields.")
        names = []
        for name, value in (self.model_extra or {}).items():
            if value is None or _HARMLESS.fullmatch(name) or value in _NEUTRAL.get(name, ()):
                continue
            name = name[:60]
            close = get_close_matches(name.lower(), type(self).model_fields, n=1, cutoff=0.8)
            if close or name in _NEUTRAL or _STEERING.search(name.lower()) or not self.takes_unknown:
                hint = f" Did you mean {close[0]}?" if close else ""
                if name in ("previous_response_id", "conversation"):
                    hint = " This server stores nothing, so send the earlier items in input."
                raise ApiError(400, f"The parameter {name} is not supported.{hint}", name, "unsupported_parameter")
            names.append(name)
        return names


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class StructuredOutputs(BaseModel):
    """As in vLLM."""

    model_config = ConfigDict(extra="forbid")

    json_schema: dict[str, Any] | None = Field(None, alias="json")
    regex: str | None = None
    choice: list[str] | None = None


class Writing(Body):
    takes_unknown = True

    max_tokens: Tokens = None
    max_completion_tokens: Tokens = None
    n: Annotated[int, Field(ge=1, le=limits.CHOICES)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[Annotated[int, Field(strict=False)], float] | None = None  # JSON's keys are strings
    stop: str | list[str] | None = None
    seed: int | None = None
    ignore_eos: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: dict[str, Any] | None = None
    structured_outputs: StructuredOutputs | None = None
    json_schema: dict[str, Any] | Literal[False] | None = Field(
        None, validation_alias=AliasChoices("json_schema", "schema", "guided_json")
    )
    regex: str | None = Field(None, validation_alias=AliasChoices("regex", "guided_regex"))
    choices: list[str] | None = Field(None, validation_alias=AliasChoices("choices", "guided_choice"))

    def format(self) -> dict[str, Any]:
        """The option for the reply's format, under whichever name it came, or nothing."""
        structured = self.structured_outputs or StructuredOutputs.model_validate({})
        asked = [
            *(("schema", each) for each in (self._response_schema(), self.json_schema, structured.json_schema)),
            *(("regex", each) for each in (self.regex, structured.regex)),
            *(("choices", each) for each in (self.choices, structured.choice)),
        ]
        if len(given := [(name, value) for name, value in asked if value is not None]) > 1:
            raise ApiError(400, "Give a reply only one format: a schema, a regex or choices.", "response_format")
        return dict(given)

    def _response_schema(self) -> Any:
        given = self.response_format or {"type": "text"}
        described = inner if isinstance(inner := given.get("json_schema"), dict) else given
        if given.get("type") == "text":
            return None
        if given.get("type") in ("json_schema", "json_object") and described.get("schema") not in (None, False):
            return described["schema"]
        if given.get("type") == "json_object":
            return ANY_OBJECT
        raise ApiError(
            400, "response_format must be text, json_object, or json_schema with a schema.", "response_format"
        )


class Completion(Writing):
    prompt: Texts | None
    echo: bool | None = None
    markers: bool | None = None  # true by default, as in other servers: a prompt may be a rendered chat
    logprobs: Alternatives = None


class Turn(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))

    def message(self) -> dict[str, Any]:
        parts = self.content if isinstance(self.content, list) else [{"type": "text", "text": self.content or ""}]
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role, "content": joined_text(parts)}


def joined_text(parts: list[dict[str, Any]]) -> str:
    for part in parts:
        if part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise ApiError(400, f"Only parts of text are supported, not {str(part.get('type'))[:40]!r}.", "messages")
    return "".join(part["text"] for part in parts)


class Chat(Writing):
    messages: list[Turn]
    logprobs: bool | None = None
    top_logprobs: Alternatives = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None  # one more variable for the template
    faq: bool | None = None  # false has the model answer, where there is also a sheet
    tools: list[Any] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    continue_final_message: bool | None = None  # these two as in vLLM
    add_generation_prompt: bool | None = None

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in (None, "auto", "none")


class Responses(Body):
    takes_unknown = True

    input: str | list[dict[str, Any]]
    instructions: str | None = None
    max_output_tokens: Tokens = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stream: bool | None = None
    text: dict[str, Any] | None = None
    reasoning: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    metadata: dict[str, str] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    faq: bool | None = None


class Decisions(Body):
    state: str | dict[str, Any] | list[Any]
    questions: Annotated[dict[str, dict[str, Any]], Field(min_length=1, max_length=limits.SEQUENCES)]


class Embeddings(Body):
    takes_unknown = True

    input: Texts
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    prompt_name: str | None = Field(None, validation_alias=AliasChoices("prompt_name", "input_type"))
    own_token_ids: bool = False  # says that ids in `input` are this model's


class Tokenizing(Body):
    prompt: str
    add_special_tokens: bool = True


class Detokenizing(Body):
    tokens: list[int]


class Matching(Body):
    query: str | Annotated[list[str], Field(max_length=limits.TEXTS)]
    top: Annotated[int, Field(ge=1, le=limits.MATCHES)] = 3


class Classifying(Body):
    input: str | Annotated[list[str], Field(min_length=1, max_length=limits.TEXTS)]


class Document(BaseModel):
    text: str


class Ranking(Body):
    takes_unknown = True

    query: str
    documents: Annotated[list[str | Document], Field(min_length=1, max_length=limits.TEXTS)] | None = None
    texts: Annotated[list[str], Field(min_length=1, max_length=limits.TEXTS)] | None = None
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool = False
    return_text: bool = False
    truncate: bool = False


class Attention(Body):
    text: str


class Markdown(Body):
    text: Annotated[str, Field(max_length=limits.MARKDOWN_CHARACTERS)]


Parsed = TypeVar("Parsed", bound=Body)


async def read_body(request: Request, kind: type[Parsed]) -> Parsed:
    too_large = ApiError(413, f"The request's body is over {limits.BODY_BYTES >> 20} MiB.")
    if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(limits.IDLE_SECONDS):
            async for chunk in request.stream():
                data += chunk
                if len(data) > limits.BODY_BYTES:
                    raise too_large
        body = kind.model_validate_json(data)
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, "The request's body did not arrive.") from None
    except ValidationError as error:
        raise refusal(error) from None
    body.ignored()
    return body


def refusal(error: ValidationError) -> ApiError:
    problem = error.errors(include_input=False, include_url=False)[0]
    param = str(problem["loc"][0]) if problem["loc"] else None
    return ApiError(400, f"{param or 'The body'}: {problem['msg']}.", param)


def as_list(texts: Any) -> list[Any]:
    """Several prompts from one or several, each a string or token ids."""
    return [texts] if isinstance(texts, str) or (texts and isinstance(texts[0], int)) else list(texts)
