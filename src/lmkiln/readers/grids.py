"""The header and the rows of a grid of cells, which may have titles above it and blank rows within."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from lmkiln.errors import UserError
from lmkiln.readers.cells import Row, column_key, known_columns
from lmkiln.system.progress import counted, remark

Line = tuple[int, Sequence[str]]  # its number in the file, and its cells
SAMPLE_ROWS = 200  # that the table's shape is judged on
TITLE_ROWS = 30  # a header is looked for among this many


def could_be_header(cells: Sequence[str], least: int = 1) -> bool:
    names = [cell.strip() for cell in cells if cell.strip()]
    return len(names) >= least and all(len(name) <= 60 and not name.endswith(("?", "!", "。", "？")) for name in names)


def _find_header(rows: Sequence[Sequence[str]]) -> tuple[int, bool]:
    """Where the table starts, and whether that row names its columns."""
    counts = [sum(bool(cell.strip()) for cell in cells) for cells in rows]
    usual = max(Counter(counts).items(), key=lambda pair: (pair[1], pair[0]))[0]
    known = list(map(known_columns, rows[:TITLE_ROWS]))
    # Titles are narrower than the table, in which a first column of row numbers often has no name.
    wide = [
        count >= usual or (count == usual - 1 > 0 and not cells[0].strip() and len(cells) >= usual)
        for count, cells in zip(counts, rows, strict=True)
    ]
    for index, names in enumerate(known):
        if names > 1 or (names and wide[index] and max(known) == 1 and (usual == 1 or index == wide.index(True))):
            return index, True
    start = wide.index(True)
    return start, could_be_header(rows[start]) and (usual > 1 or len(" ".join(rows[start]).split()) <= 3)


def grid_rows(name: str, lines: Iterable[Line]) -> Iterator[Row]:
    filled = ((number, cells) for number, cells in lines if any(map(str.strip, cells)))
    sample = list(islice(filled, SAMPLE_ROWS))
    if not sample:
        return
    start, named = _find_header([cells for _, cells in sample])
    if start:
        remark(f"The table in {name} starts at row {sample[start][0]}. Left out {counted(start, 'row')} above it.")
    header = sample[start][1] if named else [""] * len(sample[start][1])
    columns: dict[str, None] = {}
    for index, cell in enumerate(header, 1):
        key = column_key(cell) or f"column {index}"
        columns[f"{key} {index}" if key in columns else key] = None
    for number, cells in chain(sample[start + named :], filled):
        if any(map(str.strip, cells[len(header) :])):
            raise UserError(
                f"{name}, line {number}: {len(cells)} cells under {len(header)} column names. "
                "Put quotes around text that holds the separator."
            )
        if cells != header:  # files that were joined repeat it
            yield Row(number, dict(zip(columns, cells, strict=False)))
