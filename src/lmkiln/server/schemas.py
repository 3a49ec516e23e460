"""Request bodies. A parameter that would change the result is either implemented or refused by name."""

import asyncio
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.requests import ClientDisconnect, Request

from lmkiln.model import MOST_LOGPROBS
from lmkiln.server import limits
from lmkiln.server.errors import Refusal

Tokens = Annotated[int, Field(ge=0, le=limits.NEW_TOKENS)] | None
Alternatives = Annotated[int, Field(ge=0, le=MOST_LOGPROBS)] | None
Texts = Annotated[str | list[str] | list[int] | list[list[int]], Field(union_mode="left_to_right")]

# These only label or route a request.
_HARMLESS = {
    "user",
    "store",
    "metadata",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "parallel_tool_calls",
}
# These are accepted at the values that ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "logit_bias": ({},),
    "best_of": (1,),
    "suffix": ("",),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
}


class Body(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)

    model: str | None = None


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Writing(Body):
    max_tokens: Tokens = None
    max_completion_tokens: Tokens = None
    n: Annotated[int, Field(ge=1, le=limits.CHOICES)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    stop: str | list[str] | None = None
    seed: int | None = None
    ignore_eos: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None


class Completion(Writing):
    prompt: Texts | None
    echo: bool | None = None
    logprobs: Alternatives = None


class Turn(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[dict[str, Any]] | None = None
    tool_calls: Annotated[list[Any], Field(max_length=0)] | None = None

    def message(self) -> dict[str, str]:
        parts = self.content if isinstance(self.content, list) else [{"type": "text", "text": self.content or ""}]
        for part in parts:
            if part.get("type") != "text" or not isinstance(part.get("text"), str):
                raise Refusal(400, f"Only parts of text are supported, not {str(part.get('type'))[:40]!r}.", "messages")
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": "".join(part["text"] for part in parts),
        }


class Chat(Writing):
    messages: list[Turn]
    logprobs: bool | None = None
    top_logprobs: Alternatives = None


class Embeddings(Body):
    input: Texts
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None


class Matching(Body):
    query: str | Annotated[list[str], Field(max_length=limits.TEXTS)]
    top: Annotated[int, Field(ge=1, le=limits.MATCHES)] = 3


class Attention(Body):
    text: str


Parsed = TypeVar("Parsed", bound=Body)


async def read_body(request: Request, kind: type[Parsed]) -> Parsed:
    too_large = Refusal(413, f"The request's body is over {limits.BODY_BYTES >> 20} MiB.")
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
        raise Refusal(408, "The request's body did not arrive.") from None
    except ValidationError as error:
        problem = error.errors(include_input=False, include_url=False)[0]
        param = str(problem["loc"][0]) if problem["loc"] else None
        raise Refusal(400, f"{param or 'The body'}: {problem['msg']}.", param) from None
    for name, value in (body.model_extra or {}).items():
        if value is not None and name not in _HARMLESS and value not in _NEUTRAL.get(name, ()):
            raise Refusal(400, f"The parameter {name[:60]} is not supported.", name[:60], "unsupported_parameter")
    return body


def as_list(texts: Any) -> list[Any]:
    """Several prompts from one or several, each a string or token ids."""
    return [texts] if isinstance(texts, str) or (texts and isinstance(texts[0], int)) else list(texts)
