"""Small differences that change what a question asks, and that an embedder hardly sees."""

import re
from collections.abc import Sequence

from lmkiln.match.wording import bare, differ_in_marks

Words = Sequence[str]  # as `wording.words` gives them


def _set(listed: str) -> frozenset[str]:
    return frozenset(listed.split())


_NEGATORS = _set(
    "not never cannot cant dont doesnt didnt wont isnt arent wasnt werent havent hasnt shouldnt couldnt wouldnt mustnt "
    "unable without except no non não nao nunca sem sin pas jamais sans nicht kein keine keinen nie ohne senza niet "
    "geen zonder inte ikke tidak bukan tanpa không chưa đừng не нет без δεν לא لا ليس بدون नहीं değil"
)
_UNSPACED_NEGATORS = re.compile("不|没|沒|無|无|ない|なく|ません|ไม่|않|없")
_QUESTION_PARTICLES = _set("không chưa no not")  # at the end, these only ask
_NEGATING_PREFIXES = ("un", "non", "in", "im", "ir", "il", "dis", "de", "des", "dés", "не")
_NOT_OPPOSITES = _set(
    "inside instead install insure inform income intake invoice import impress display discount "
    "discover dispatch discharge deliver depart describe detail default design delay unless until"
)
_OPPOSITES = [
    tuple(map(_set, pair.split("|")))
    for pair in (
        "on|off", "in|out", "before|after", "enable enabled|disable disabled", "above over|below under",
        "more|less fewer", "minimum min|maximum max", "increase raise|decrease reduce lower", "add|remove delete",
        "start|stop", "upload|download", "import|export", "upgrade|downgrade", "login|logout", "buy|sell",
        "inside indoors|outside outdoors", "earliest early|latest late", "send|receive", "hot|cold", "left|right",
        "deposit|withdraw withdrawal", "antes|depois después despues", "avant|après apres", "vor|nach", "prima|dopo",
        "trước|sau", "bật|tắt", "до|после",
    )
]  # fmt: skip
_PARTICLES = _set("on off in out over under left right vor nach")  # most of their uses have no opposite
_NUMBER_WORDS = {
    word: str(number)
    for number, word in enumerate("two three four five six seven eight nine ten eleven twelve".split(), 2)  # noqa: SIM905
}
# Like numbers, one of each of these never stands for another.
_SERIES = (
    _set("monday tuesday wednesday thursday friday saturday sunday"),
    _set("january february march april june july august september october november december"),
)
_ASKING = _set("where when who why")
_FILLERS = _set(
    "a an the i my me we our you your it is are be been do does did to of for at by able really yet even ever still any"
)
_DIRECTIONS = _set("to into for para en in sang nach")
_SAME_SHAPE = (
    0.6  # the share of their words that two questions have in common, from which they say one thing but for those
)


def conflict(asked: Words, stored: Words) -> bool:
    """Whether a number, sign, negation, direction, diacritic or "where" for "when" makes them different questions."""
    own, other = set(asked) - set(stored), set(stored) - set(asked)
    alike = 2 * len(set(map(bare, asked)) & set(map(bare, stored))) >= _SAME_SHAPE * (
        len(set(asked)) + len(set(stored))
    )
    return (
        _numbers_differ(asked, stored)
        or any(
            _in_series(own, series)
            and _in_series(other, series)
            and _in_series(own, series) != _in_series(other, series)
            for series in _SERIES
        )
        or _negates(asked, stored, alike)
        or _negates(stored, asked, alike)
        or _opposed(own, other, alike)
        or _opposed(other, own, alike)
        or _reversed(asked, stored)
        or (alike and any(differ_in_marks(one, two) for one in own if not one.isascii() for two in other))
        or (alike and bool(own & _ASKING) and bool(other & _ASKING))
    )


def _numbers(words: Words) -> list[str]:
    found = (_NUMBER_WORDS.get(word, word) for word in words)
    return [re.sub(r",(?=\d{3}\b)|[.,:]00?$|^\+", "", word) for word in found if word[-1].isdigit()]


def _numbers_differ(asked: Words, stored: Words) -> bool:
    """A number on one side alone is a detail: "my 8 year old" is one of the "children"."""
    one, other = set(_numbers(asked)), set(_numbers(stored))
    ends = [{end for number in side for end in re.split(r"(?<=\d)-", number)} for side in (one, other)]  # of 9-17
    return not (one <= other or other <= one or ends[0] == other or ends[1] == one)


def _in_series(words: set[str], series: frozenset[str]) -> frozenset[str]:
    return series.intersection(word.removesuffix("s") for word in words)


def _negated(words: Words) -> list[str]:
    """For each negation, the start of the word that it bears on."""
    places = [
        at
        for at, word in enumerate(words)
        if word in _NEGATORS and (at < len(words) - 1 or word not in _QUESTION_PARTICLES)
    ]
    return [next((word[:5] for word in words[at + 1 :] if word not in _FILLERS), "") for at in places]


def _negates(one: Words, other: Words, alike: bool) -> bool:
    """ "I cannot come" is another way to say "How do I cancel?", so a negation alone is not enough."""
    if not all(map(str.isascii, one)):
        first, second = "".join(one), "".join(other)
        shared = 2 * len(set(first) & set(second)) >= _SAME_SHAPE * (len(set(first)) + len(set(second)))
        # "可不可以" only asks.
        counts = [len(_UNSPACED_NEGATORS.findall(re.sub(r"(.)[不没沒]\1", r"\1", text))) for text in (first, second)]
        if shared and counts[0] > counts[1]:
            return True
    negated, others = _negated(one), _negated(other)
    if len(negated) <= len(others) or (
        all(word in map(bare, other) for word in map(bare, _NEGATORS.intersection(one))) and not others
    ):
        return False
    return alike or any(word[:5] in negated and word[:5] not in others for word in other)


def _opposed(own: set[str], other: set[str], alike: bool) -> bool:
    for word in own - _NOT_OPPOSITES:
        stems = (word.removeprefix(prefix) for prefix in _NEGATING_PREFIXES if word.startswith(prefix))
        if any(len(stem) > 3 and stem in other for stem in stems):
            return True
    return any(
        first & own and second & other and (alike or not (first & own | second & other) & _PARTICLES)
        for first, second in _OPPOSITES
    )


def _reversed(asked: Words, stored: Words) -> bool:
    """ "Euros to dollars" and "dollars to euros"."""

    def directions(words: Words) -> set[tuple[str, str]]:
        kept = [word for word in words if word in _DIRECTIONS or word not in _FILLERS]
        return {(kept[at - 1], kept[at + 1]) for at in range(1, len(kept) - 1) if kept[at] in _DIRECTIONS}

    return any((end, start) in directions(stored) for start, end in directions(asked) if start != end)
