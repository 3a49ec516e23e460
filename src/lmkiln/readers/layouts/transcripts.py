"""Conversations that were saved as text, already in some model's chat format."""

import re

Turn = dict[str, str]

# What starts a turn in ChatML, Llama 3, Gemma, and Zephyr or Phi.
_SPECIAL = re.compile(
    r"<\|im_start\|>(\w+)\s?|<\|start_header_id\|>(\w+)<\|end_header_id\|>|<start_of_turn>(\w+)\s"
    r"|<\|(system|user|assistant)\|>"
)
_INSTRUCTIONS = re.compile(r"\[(INST|/INST)]")  # Llama 2 and Mistral
_WORDS = re.compile(r"(?:### ?|^\s*|\n\n)(Human|Assistant|System): ")  # Guanaco and Anthropic's
_ENDS = r"<\|(?:im_end|eot_id|eom_id|end|endoftext|end_of_text|begin_of_text)\|>|<end_of_turn>|</?s>|<[be]os>"
_LEADING, _ONE_END = re.compile(rf"(?:\s|{_ENDS})*"), re.compile(rf"(?:{_ENDS})$")
_SYSTEM = re.compile(r"\s*<<SYS>>(.*?)<</SYS>>", re.DOTALL)


def _format(text: str) -> tuple[re.Pattern[str] | None, int]:
    start = _LEADING.match(text, 0, 200).end()  # type: ignore[union-attr]
    for pattern in (_SPECIAL, _INSTRUCTIONS):
        if pattern.match(text, start):
            return pattern, start
    return _WORDS if _WORDS.match(text, 0, 200) else None, 0


def has_special_tokens(text: str) -> bool:
    """Whether it is a conversation whose markup, learnt as text, would spell a model's special tokens."""
    return _format(text)[0] in (_SPECIAL, _INSTRUCTIONS)


def without_end(text: str) -> str:
    text = text.strip()
    while found := _ONE_END.search(text, max(0, len(text) - 20)):
        text = text[: found.start()].rstrip()
    return text


def parse_transcript(text: str) -> list[Turn] | None:
    """None for other text. The opening of a reply that is yet to come is left off."""
    pattern, start = _format(text)
    if pattern is None:
        return None
    starts, turns = list(pattern.finditer(text, start)), []
    for found, end in zip(starts, [*(each.start() for each in starts[1:]), len(text)], strict=True):
        role, content = found[found.lastindex or 0].lower(), without_end(text[found.end() : end])
        if pattern is _INSTRUCTIONS and (system := _SYSTEM.match(content)):
            turns.append({"role": "system", "content": system[1].strip()})
            content = content[system.end() :].strip()
        turns.append({"role": {"inst": "user", "/inst": "assistant"}.get(role, role), "content": content})
    return turns if turns[-1]["content"] else turns[:-1]
