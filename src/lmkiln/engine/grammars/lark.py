"""Small pieces of a grammar."""

import json
import re
from collections.abc import Collection, Mapping

ANY_TEXT = "/(?s:.*)/"
GAP = "/[ \\n]{0,4}/"  # between the parts of a reply. With no bound, a small model can fill its reply with it


def quoted(text: object) -> str:
    return json.dumps(text, ensure_ascii=False)


def pattern(regex: str) -> str:
    import llguidance

    return f"/{llguidance.regex_to_lark(regex)}/"


def split_at_tokens(text: str, control_ids: Mapping[str, int]) -> list[str]:
    """Plain text and the spellings of control tokens, in turn."""
    spelt = sorted((spelling for spelling in control_ids if spelling in text), key=len, reverse=True)
    return re.split(f"({'|'.join(map(re.escape, spelt))})", text) if spelt else [text]


class Rules:
    """A grammar that is being written."""

    def __init__(self, control_ids: Mapping[str, int]) -> None:
        self._control_ids, self._lines = control_ids, list[str]()

    def add(self, body: str, options: str = "") -> str:
        """The new rule's name."""
        self._lines.append(f"{self.name(0)}{options}: {body}")
        return self.name(-1)

    def name(self, ahead: int) -> str:
        """That of the rule which is added after so many others."""
        return f"rule{len(self._lines) + ahead}"

    def in_order(self, members: Mapping[str, str], required: Collection[str], separator: str) -> tuple[str, bool]:
        """A rule for one or more of the members, with all that are required, and whether there may also be none."""
        rest, may_end = "", True  # the same for the later members
        for name, member in reversed(list(members.items())):
            more = f"({separator} {rest}){'?' if may_end else ''}" if rest else ""
            skipped = f" | {rest}" if rest and name not in required else ""
            rest, may_end = self.add(f"{member} {more}{skipped}"), may_end and name not in required
        return rest, may_end

    def terminal(self, body: str) -> str:
        """Its alternatives are one automaton, which is much faster than as many rules."""
        self._lines.append(f"TERMINAL{len(self._lines)}: {body}")
        return f"TERMINAL{len(self._lines) - 1}"

    def literal(self, text: str) -> str:
        """A part of a template, in which a control token's spelling stands for that token."""
        parts = enumerate(split_at_tokens(text, self._control_ids))
        return " ".join(f"<[{self._control_ids[part]}]>" if at % 2 else quoted(part) for at, part in parts if part)

    def until(self, end: str, text: str = ANY_TEXT) -> str:
        """Text that fits a terminal, up to and with the first `end`."""
        plain = split_at_tokens(end, self._control_ids)[0]
        if plain != end and not plain.strip():
            return f"{self.terminal(text)} {self.literal(end.lstrip())}"
        return f"{self.add(self.terminal(f'({text}) {quoted(plain)}'), '[lazy]')} {self.literal(end[len(plain) :])}"

    def after_space(self, opening: str) -> str:
        """Once it is complete, no rule for any text can take it instead."""
        return self.until(opening, "/ ?\\n{0,2}/")

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])
