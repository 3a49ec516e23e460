"""A date, a time or a duration as a spreadsheet shows it."""

import datetime

Token = tuple[str, str]  # a part of a format code: its kind, and its text

_MONTHS = "January February March April May June July August September October November December"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_SECONDS = {"h": 3600, "m": 60, "s": 1}


def formatted_date(serial: float, tokens: list[Token], from_1904: bool) -> str | None:
    """`serial` counts days. Names of months and days are English, so a format in another language gives ISO's form."""
    if not 0 <= serial < 2_957_000:  # the year 9999
        return None
    codes = [text.lower() if kind in ("date", "elapsed") else "" for kind, text in tokens]
    decimals = sum(kind == "digit" for kind, _ in tokens)
    seconds, fraction = divmod(round(serial * 86400 * 10**decimals), 10**decimals)
    # Excel counts a 29th of February in 1900.
    start = datetime.datetime(1904, 1, 1) if from_1904 else datetime.datetime(1899, 12, 31 if serial < 60 else 30)
    moment = start + datetime.timedelta(seconds=seconds)
    foreign = any(kind == "locale" and text[-2:] not in ("09", "00", "") for kind, text in tokens)
    if foreign and any(len(code) > 2 and code[0] in "md" for code in codes):
        return str(moment).removesuffix(":00").removesuffix(" 00:00")
    twelve_hours = "am/pm" in codes or "a/p" in codes
    digits, parts = iter(f"{fraction:0{decimals}}"), []
    for index, ((kind, text), code) in enumerate(zip(tokens, codes, strict=True)):
        if kind == "elapsed":
            parts.append(f"{seconds // _SECONDS[code[0]]:0{len(code)}}")
        elif code in ("am/pm", "a/p"):
            parts.append((text.upper() if len(code) > 3 else text).split("/")[moment.hour >= 12])
        elif code:
            parts.append(_field(moment, code, _means_minutes(codes, index), twelve_hours))
        elif kind != "locale":
            parts.append(next(digits) if kind == "digit" else text)
    return "".join(parts).strip()


def _means_minutes(codes: list[str], index: int) -> bool:
    """An m is for minutes just after hours or just before seconds, and otherwise for months."""
    before, after = (next(filter(None, side), " ") for side in (reversed(codes[:index]), codes[index + 1 :]))
    return before[0] == "h" or after[0] == "s"


def _field(moment: datetime.datetime, code: str, minutes: bool, twelve_hours: bool) -> str:
    letter, length = code[0], len(code)
    if letter == "y":
        return f"{moment.year}" if length > 2 else f"{moment.year % 100:02}"
    if length > 2 and letter in "md":
        name = _MONTHS.split()[moment.month - 1] if letter == "m" else _DAYS.split()[moment.weekday()]
        return name[:3] if length == 3 else name[0] if code == "mmmmm" else name
    hour = (moment.hour - 1) % 12 + 1 if twelve_hours else moment.hour
    value = {"m": moment.minute if minutes else moment.month, "d": moment.day, "h": hour, "s": moment.second}[letter]
    return f"{value:0{min(2, length)}}"
