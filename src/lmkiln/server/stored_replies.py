"""A sheet's answer as one of OpenAI's chat completions."""

import json
from dataclasses import asdict
from typing import Any

from starlette.responses import JSONResponse, Response

from lmkiln.match.conversation import answer_in_chat, reply_text
from lmkiln.match.faq import Faq
from lmkiln.match.results import Matches
from lmkiln.server import schemas
from lmkiln.server.errors import ApiError
from lmkiln.server.replies import reply_head


def look_up(faq: Faq, body: schemas.Chat) -> Matches:
    turns = [turn.message() for turn in body.messages[-3:]]
    if not turns or turns[-1]["role"] != "user":
        raise ApiError(400, "A sheet answers the last message, which must be the user's.", "messages")
    follows = [turn["role"] for turn in turns] == ["user", "assistant", "user"]
    return answer_in_chat(faq, turns[-1]["content"], (turns[0]["content"], turns[1]["content"]) if follows else None)


def stored_reply(found: Matches, body: schemas.Chat, model: str, notes: dict[str, Any]) -> Response:
    """No tokens are written, so the sampling settings and the token limit do not apply."""
    head = notes | reply_head(model, chat=True, streaming=bool(body.stream)) | {"match": asdict(found)}
    message = {"role": "assistant", "content": reply_text(found)}
    part = {"delta": message} if body.stream else {"message": message | {"refusal": None}}
    choices = [{"index": index, "finish_reason": "stop", "logprobs": None} | part for index in range(body.n or 1)]
    usage = dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), 0)
    if not body.stream:
        return JSONResponse(head | {"choices": choices, "usage": usage})
    events = [head | {"choices": [choice]} for choice in choices]
    if body.stream_options and body.stream_options.include_usage:
        events.append(head | {"choices": [], "usage": usage})
    text = "".join(f"data: {event}\n\n" for event in [*map(json.dumps, events), "[DONE]"])
    return Response(text, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
