"""The likeliest spans that an answer can hold, from a score for each tag at each unit."""

import heapq
from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from lmkiln.core.answers import TAGS_PER_SPAN, Fields

FIRST, INSIDE, LAST, ONLY = range(TAGS_PER_SPAN)  # tag 0 is no span, and each field's tags follow
_MOST_TRIES = 40  # a search that has not ended by then drops the weaker spans
_SEARCHED_UNITS = 2000  # for all tries together, beyond the first
_NEVER = -1e9


class Span(NamedTuple):
    field: int
    first: int  # units
    last: int


def _spans(tags: Sequence[int]) -> list[Span] | None:
    """None if the tags do not pair up."""
    spans, opened = [], None
    for unit, tag in enumerate(tags):
        field, role = divmod(tag - 1, TAGS_PER_SPAN)
        if opened is not None and (field != opened[0] or role in (FIRST, ONLY)):
            return None
        if not tag:
            continue
        if role in (FIRST, ONLY):
            opened = (field, unit)
        if opened is None:
            return None
        if role in (LAST, ONLY):
            spans.append(Span(*opened, unit))
            opened = None
    return spans if opened is None else None


def _viterbi(scores: np.ndarray) -> tuple[float, list[Span]]:
    """Over tags that pair up. Between spans there is one state, and within one a state for each field."""
    tags = scores[:, 1:].reshape(len(scores), -1, TAGS_PER_SPAN)
    between, within = 0.0, np.full(tags.shape[1], _NEVER)
    starts, ends = np.zeros(tags.shape[1], int), list[Span | None]()
    only = tags[:, :, ONLY].argmax(axis=1).tolist()
    for unit, (own, outside) in enumerate(zip(tags, scores[:, 0].tolist(), strict=True)):
        closing = within + own[:, LAST]
        field = int(closing.argmax())
        best, span = max(
            (between + outside, None),
            (between + float(own[only[unit], ONLY]), Span(only[unit], unit, unit)),
            (float(closing[field]), Span(field, int(starts[field]), unit)),
            key=lambda option: option[0],
        )
        opening, within = own[:, FIRST] + between, within + own[:, INSIDE]
        starts[opening > within] = unit
        between, within = best, np.maximum(opening, within)
        ends.append(span)
    spans, unit = [], len(ends) - 1
    while unit >= 0:
        spans += [span] if (span := ends[unit]) else []
        unit = (span.first if span else unit) - 1
    return between, spans[::-1]


def _tag(field: int, role: int) -> int:
    return 1 + TAGS_PER_SPAN * field + role


def _weight(scores: np.ndarray, span: Span) -> float:
    """How much likelier its start is than no span."""
    start = _tag(span.field, ONLY if span.first == span.last else FIRST)
    return float(scores[span.first, start] - scores[span.first, 0])


class SpanSearch:
    def __init__(self, fields: Fields, needed: Sequence[int]) -> None:
        """`needed` are the fields that must have a span."""
        self.class_bounds, self._needed = fields.class_bounds, needed
        self._single = {number for number, field in enumerate(fields.spans) if not field.several}

    def _clash(self, spans: Sequence[Span], fits: Callable[[Span], bool]) -> Sequence[Span]:
        """Spans that cannot all stay."""
        seen: dict[int, Span] = {}
        for span in spans:
            if not fits(span):
                return [span]
            if span.field in self._single and seen.setdefault(span.field, span) != span:
                return [seen[span.field], span]
        return []

    def best(self, scores: np.ndarray, fits: Callable[[Span], bool]) -> list[Span]:
        """scores: (units, tags). A field that is no list gets one span at most, and every span `fits`."""
        spans = _spans(scores.argmax(axis=1).tolist())
        if spans is None or self._clash(spans, fits):
            spans = self._search(scores, fits)
        for field in self._needed:
            if all(span.field != field for span in spans):
                spans = sorted([*spans, *self._best_of(scores, field, fits)], key=lambda span: span.first)
        return spans

    def _search(self, scores: np.ndarray, fits: Callable[[Span], bool]) -> list[Span]:
        """Best first: each clash is resolved in turn by ruling out one of its spans."""
        order, (total, spans) = count(), _viterbi(scores)
        waiting = [(-total, next(order), spans, scores)]
        for _ in range(min(_MOST_TRIES, _SEARCHED_UNITS // len(scores))):
            _, _, spans, own = heapq.heappop(waiting)
            if not (clash := self._clash(spans, fits)):
                return spans
            for span in clash:
                barred = own.copy()
                if len(clash) == 1:
                    barred[span.first, _tag(span.field, ONLY if span.first == span.last else FIRST)] = _NEVER
                elif span is clash[0]:  # it ends further on
                    barred[: span.last + 1, [_tag(span.field, LAST), _tag(span.field, ONLY)]] = _NEVER
                else:
                    barred[span.first :, [_tag(span.field, FIRST), _tag(span.field, ONLY)]] = _NEVER
                total, found = _viterbi(barred)
                heapq.heappush(waiting, (-total, next(order), found, barred))
        ranked = sorted(filter(fits, spans), key=lambda span: _weight(scores, span))
        strongest = {span.field: span for span in ranked}
        return [
            span for span in spans if fits(span) and (span.field not in self._single or strongest[span.field] == span)
        ]

    def _best_of(self, scores: np.ndarray, field: int, fits: Callable[[Span], bool]) -> list[Span]:
        """This field's likeliest span, though it is less likely than none. It may overlap another's."""
        gains = scores[:, _tag(field, 0) : _tag(field + 1, 0)] - scores[:, :1]
        options, opened = [], (_NEVER, 0)
        for unit, (first, inside, last, only) in enumerate(gains.tolist()):
            options += [(only, Span(field, unit, unit)), (opened[0] + last, Span(field, opened[1], unit))]
            opened = max((first, unit), (opened[0] + inside, opened[1]))
        return next(([span] for _, span in sorted(options, reverse=True) if fits(span)), [])
