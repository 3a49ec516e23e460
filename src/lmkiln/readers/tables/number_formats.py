"""A number as a spreadsheet shows it, by its format code (ECMA-376, part 1, 18.8.31).

The one library for this, ssf, no longer imports with its own dependencies. Separators are always the English ones.
"""

import operator
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache

from lmkiln.readers.tables.date_formats import Token, formatted_date

# The codes that a workbook names only by number. A short date follows the computer's settings, and is ISO's here.
BUILT_IN = {
    1: "0",
    2: "0.00",
    3: "#,##0",
    4: "#,##0.00",
    9: "0%",
    10: "0.00%",
    11: "0.00E+00",
    12: "# ?/?",
    13: "# ??/??",
    14: "yyyy-mm-dd",
    15: "d-mmm-yy",
    16: "d-mmm",
    17: "mmm-yy",
    18: "h:mm AM/PM",
    19: "h:mm:ss AM/PM",
    20: "h:mm",
    21: "h:mm:ss",
    22: "yyyy-mm-dd h:mm",
    45: "mm:ss",
    46: "[h]:mm:ss",
    47: "mm:ss.0",
    48: "##0.0E+0",
    37: "#,##0;(#,##0)",
    38: "#,##0;(#,##0)",
    39: "#,##0.00;(#,##0.00)",
    40: "#,##0.00;(#,##0.00)",
}
_TOKENS = re.compile(
    r'"(?P<text>[^"]*)"|\\(?P<escaped>.)|\[\$(?P<currency>[^]-]*)-?(?P<locale>[^]]*)]'
    r"|\[(?P<condition>[<>=]{1,2} *-?[\d.]+)]|\[(?P<elapsed>h+|m+|s+)]|(?P<padding>[_*].|\[[^]]*])"
    r"|(?P<general>general|@)|(?P<exponent>e[+-])|(?P<date>am/pm|a/p|y+|m+|d+|h+|s+)|(?P<digit>[0#?])|(?P<sign>.)",
    re.IGNORECASE | re.DOTALL,
)
_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "<>": operator.ne,
}
_FILLERS = {"0": "0", "#": "", "?": " "}
_POINT, _COMMA, _SLASH = ("sign", "."), ("sign", ","), ("sign", "/")


@lru_cache(maxsize=256)
def _sections(code: str) -> list[list[Token]]:
    sections: list[list[Token]] = [[]]
    for found in _TOKENS.finditer(code):
        kind = found.lastgroup or ""
        if found[0] == ";":
            sections.append([])
        elif kind == "locale":
            sections[-1] += [("text", found["currency"]), ("locale", found["locale"])]
        elif kind != "padding":
            sections[-1].append(("text" if kind == "escaped" else kind, found[kind]))
    return sections[:3]  # a fourth is for text


def _choose(value: float, sections: list[list[Token]]) -> tuple[list[Token], bool]:
    """The section for this value, and whether a minus sign goes before it."""
    conditions = [next((text for kind, text in section if kind == "condition"), None) for section in sections]
    if not any(conditions):
        index = 1 if value < 0 and len(sections) > 1 else 2 if value == 0 and len(sections) > 2 else 0
        return sections[index], value < 0 and index == 0
    for section, condition in zip(sections, conditions, strict=True):
        bound = (condition or "").lstrip("<>=")
        if condition is None or _COMPARISONS[condition.removesuffix(bound)](value, float(bound)):
            return section, value < 0 and not (condition and condition[0] == "<" and float(bound) <= 0)
    return [("general", "")], value < 0


def formatted(value: float, code: str, from_1904: bool = False) -> str | None:
    """None if the cell cannot show the value in this format."""
    tokens, minus = _choose(value, _sections(code))
    kinds = {kind for kind, _ in tokens}
    tokens = [token for token in tokens if token[0] != "condition"]
    if kinds & {"date", "elapsed"} and "general" not in kinds:
        return formatted_date(value, tokens, from_1904)
    tokens = [token for token in tokens if token[0] != "locale"]
    amount = Decimal(f"{abs(value):.15g}") * 100 ** tokens.count(("sign", "%"))
    if "digit" not in kinds:
        plain = f"{abs(value):.15g}" if abs(value) < 1e15 else f"{abs(value):.0f}"
        shown = "".join(plain if kind == "general" else text for kind, text in tokens)
    elif "exponent" in kinds:
        shown = _scientific(amount, tokens)
    elif _SLASH in tokens and tokens[tokens.index(_SLASH) - 1][0] == "digit":
        shown = _fraction(amount, tokens)
    else:
        shown = _decimal(amount, tokens)
    minus = minus and any(digit in shown for digit in "123456789")
    return ("-" if minus else "") + " ".join(filter(None, shown.split(" ")))


def _whole(digits: str, tokens: list[Token], grouped: bool = False) -> str:
    """The digits fill the placeholders from the right, and the first placeholder takes all that are left."""
    places = [index for index, (kind, _) in enumerate(tokens) if kind == "digit"]
    parts = [text for _, text in tokens]
    if not places:
        return "".join(parts) + digits
    for place in reversed(places):
        taken = len(digits) if place == places[0] else 1
        parts[place], digits = digits[-taken:] if digits else _FILLERS[parts[place]], digits[:-taken]
    shown = "".join(parts[places[0] : places[-1] + 1])
    if grouped:
        shown = re.sub(r"(?<=\d)(?=(?:\d{3})+$)", ",", shown)
    return "".join([*parts[: places[0]], shown, *parts[places[-1] + 1 :]])


def _decimal(amount: Decimal, tokens: list[Token]) -> str:
    # Commas between the digits group the thousands. Each that follows the last digit divides by a thousand.
    point = tokens.index(_POINT) if _POINT in tokens else len(tokens)
    places = [index for index, (kind, _) in enumerate(tokens) if kind == "digit"]
    commas = [index for index, token in enumerate(tokens) if token == _COMMA and index > places[0]]
    grouping = {index for index in commas if any(index < place < point for place in places)}
    scaling: set[int] = set()
    for index in commas:
        if index not in grouping and (index - 1 in places or index - 1 in scaling):
            scaling.add(index)
    before = [token for index, token in enumerate(tokens[:point]) if index not in grouping | scaling]
    after = [token for index, token in enumerate(tokens) if index > point and index not in scaling]
    step = Decimal(10) ** -sum(kind == "digit" for kind, _ in after)
    rounded = (amount / 1000 ** len(scaling)).quantize(step, ROUND_HALF_UP, Context(prec=1000))
    whole, _, decimals = f"{rounded:f}".partition(".")
    digits = iter(decimals.rstrip("0"))
    rest = "".join(next(digits, _FILLERS[text]) if kind == "digit" else text for kind, text in after)
    return (
        _whole(whole.lstrip("0"), before, bool(grouping))
        + ("." if point < len(tokens) and (step == 1 or rest[:1].isdigit()) else "")
        + rest
    )


def _scientific(amount: Decimal, tokens: list[Token]) -> str:
    at = [kind for kind, _ in tokens].index("exponent")
    mantissa, letter = tokens[:at], tokens[at][1]
    point = mantissa.index(_POINT) if _POINT in mantissa else at
    whole, decimals = (sum(kind == "digit" for kind, _ in part) for part in (mantissa[:point], mantissa[point:]))
    # With several digits before the point, the power is a multiple of their number, as engineers have it.
    power = amount.adjusted() // max(1, whole) * max(1, whole) if amount else 0
    if round(amount.scaleb(-power), decimals) >= 10 ** max(1, whole):
        power += max(1, whole)
    sign = "-" if power < 0 else "+" if letter[1] == "+" else ""
    return _decimal(amount.scaleb(-power), mantissa) + letter[0] + sign + _whole(str(abs(power)), tokens[at + 1 :])


def _fraction(amount: Decimal, tokens: list[Token]) -> str:
    at = start = tokens.index(_SLASH)
    while start and tokens[start - 1][0] == "digit":
        start -= 1
    rest = "".join(text for _, text in tokens[at + 1 :])
    below = re.match(r"[1-9]\d*|[0#?]*", rest)[0]  # type: ignore[index]
    mixed = any(kind == "digit" for kind, _ in tokens[:start])
    if below.isdecimal() and int(below):
        over = int(below)
        count = int((amount * over).to_integral_value(ROUND_HALF_UP))
    else:
        count, over = Fraction(amount).limit_denominator(max(1, 10 ** len(below) - 1)).as_integer_ratio()
    whole, count = divmod(count, over) if mixed else (0, count)
    lead = _whole(str(whole) if whole or (mixed and not count) else "", tokens[:start])
    shown = f"{_whole(str(count), tokens[start:at])}/{str(over).zfill(len(below) - len(below.lstrip('0')))}"
    return lead + (shown if count or not mixed else "") + rest[len(below) :]
