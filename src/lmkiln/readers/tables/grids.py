"""The header and the rows of a grid of cells, which may have titles above it and blank rows within."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from statistics import median

from lmkiln.errors import UserError
from lmkiln.readers.names import column_key, known_roles
from lmkiln.readers.options import ReadOptions
from lmkiln.readers.spelling import is_question
from lmkiln.readers.tables.cells import SAMPLE_ROWS, Line, Row, Table, as_number
from lmkiln.system.progress import counted, remark

TITLE_ROWS = 30  # a header is looked for among this many

Grid = Sequence[Sequence[str]]


def grid_table(name: str, lines: Iterable[Line], options: ReadOptions, sheet: str | None = None) -> Table:
    filled = (line for line in lines if "".join(line[1]).strip())
    sample = list(islice(filled, SAMPLE_ROWS))
    if not sample:
        return Table(name, [], iter(()))
    grid = [[cell.strip() for cell in cells] for _, cells in sample]
    start, named = _find_header(grid, options)
    if options.header is not None:
        named = options.header == "yes"
    elif named is None:
        named = _judge_first_row(f"Row {sample[start][0]} of {name}", grid[start], grid[start + 1 :])
    if start:
        remark(f"The table in {name} starts at row {sample[start][0]}. Left out {counted(start, 'row')} above it.")
    header = sample[start][1] if named else None
    columns: dict[str, str] = {}
    for index, cell in enumerate(header or [""] * len(grid[start]), 1):
        key = column_key(cell) or f"column {index}"
        spelt = cell.strip() or key
        columns |= {f"{key} {index}": f"{spelt} {index}"} if key in columns else {key: spelt}
    rows = _rows(name, list(columns), header, chain(sample[start + named :], filled))
    return Table(name, list(columns), rows, is_grid=True, sheet=sheet, spellings=columns)


def _rows(name: str, columns: list[str], header: Sequence[str] | None, lines: Iterable[Line]) -> Iterator[Row]:
    width = len(columns)
    for number, cells in lines:
        if len(cells) > width and "".join(cells[width:]).strip():
            raise UserError(
                f"{name}, line {number}: {len(cells)} cells under {width} column names. "
                "Put quotes around text that holds the separator."
            )
        if cells != header:  # files that were joined repeat it
            yield number, dict(zip(columns, cells))  # noqa: B905  # a keyword makes the call twice as slow


def _find_header(rows: Grid, options: ReadOptions) -> tuple[int, bool | None]:
    """Where the table starts, and True if that row has names that are known or that the user gave."""
    counts = [sum(map(bool, cells)) for cells in rows]
    usual = max(Counter(counts).items(), key=lambda pair: (pair[1], pair[0]))[0]
    # Titles are narrower than the table, in which a first column of row numbers often has no name.
    first_wide = next(
        index
        for index, (count, cells) in enumerate(zip(counts, rows, strict=True))
        if count >= usual or (count == usual - 1 > 0 and not cells[0] and len(cells) >= usual)
    )
    if options.header == "no":
        return first_wide, False
    given = {column_key(name) for name in options.named_columns if not name.isdecimal()}
    top = rows[:TITLE_ROWS]
    if given and (found := [index for index, cells in enumerate(top) if given <= set(map(column_key, cells))]):
        return next((index for index in found if index >= first_wide), found[0]), True
    known = list(map(known_roles, top))
    for index, roles in enumerate(known):
        # Below rows that look like data, two usual words in a longer row are data too.
        convincing = index <= first_wide or len(roles) > counts[index] * 0.6 or {"question", "answer"} <= roles
        if len(roles) > 1 and convincing:
            return index, True
    for index, roles in enumerate(known):
        # In a single column, only a few titles can come first.
        if roles and (index == first_wide or (usual == 1 and index <= 3)) and _could_be_names(rows[index]):
            return index, True
    return first_wide, None


def _could_be_names(cells: Sequence[str]) -> bool:
    return all(len(cell) <= 60 and not cell.endswith(("!", "。")) and len(cell.split()) <= 5 for cell in cells)


def _judge_first_row(place: str, first: Sequence[str], body: Grid) -> bool:
    """Whether a row of unknown words is a header, which differs in kind from the cells below it."""
    columns = [[cell for cell in column if cell] for column in zip_longest(*body, fillvalue="")]
    contrasts = [_contrast(cell, below) for cell, below in zip(first, columns, strict=False) if cell and below]
    sentences = any(is_question(cell) or (cell.endswith(".") and " " in cell) for cell in first)
    if sentences or not _could_be_names(first) or "same" in contrasts or not {"strong", "weak"} & set(contrasts):
        remark(f"{place} is read as data. If it names the columns, pass --header yes.", routine=sentences)
        return False
    if "strong" not in contrasts and "none" in contrasts:
        raise UserError(
            f"{place} could be the columns' names or data: {', '.join(first)[:100]}. Pass --header yes or --header no."
        )
    remark(f"{place} is read as the columns' names. If it is data, pass --header no.")
    return True


def _contrast(cell: str, below: Sequence[str]) -> str:
    """How a cell differs from those below it: "strong", "weak", "none", or "same" if it is plainly one of them."""
    numbers = sum(as_number(each) is not None for each in below) / len(below)
    if cell in below or (numbers > 0.5 and as_number(cell) is not None):
        return "same"
    lengths = sorted(map(len, below))
    shortest = len(cell) < lengths[len(lengths) // 10]
    asking = sum(map(is_question, below)) >= 0.8 * len(below) and len(cell.split()) <= 3
    if (
        numbers > 0.9
        or (asking and len(below) > 1)
        or (shortest and len(below) >= 5 and 4 * len(cell) < median(lengths))
    ):
        return "strong"
    few_values = len(below) >= 10 and len(set(below)) <= len(below) / 5
    return "weak" if few_values or (shortest and len(cell) <= 0.6 * median(lengths)) else "none"
