"""The engine's int8 product as a kernel for training, where it serves the frozen weights in both directions."""

from collections.abc import Callable

from lmkiln.cpu.instructions import GROUP, INPUT_GROUP_BYTES, PANEL, Frozen, group_bytes
from lmkiln.cpu.linear_kernels import quantise_row
from lmkiln.cpu.tile_kernels import TILE_ROWS, quantised_tile
from lmkiln.jit.abi import LANES
from lmkiln.jit.matmul import matmul
from lmkiln.jit.tasks import team_member
from lmkiln.jit.vector import decoder, given, kernel, load, store, view

_GROUP_BYTES = group_bytes(8)


@kernel
def _frozen(op: Frozen, task: int, tasks: int, thread: int) -> None:
    start = op.rows * task // tasks
    rows, groups = op.rows * (task + 1) // tasks - start, op.inputs // GROUP
    rotated = op.scratch + thread * op.scratch_stride
    tile = rotated + op.inputs
    inputs, input_bytes = view(tile + TILE_ROWS * PANEL, "i8"), groups * INPUT_GROUP_BYTES
    for row in range(rows):
        quantise_row(inputs + row * input_bytes, op.x + (start + row) * op.inputs, groups, rotated)
    tiles, panel_bytes = max(1, (rows + TILE_ROWS - 1) // TILE_ROWS), groups * _GROUP_BYTES
    step, portion = (64 + tiles - 1) // tiles, panel_bytes // tiles  # the tiles share the fetching of the next panel
    for column in range(0, op.outputs, PANEL):
        weights = op.weights + column // PANEL * panel_bytes
        for row in range(0, rows, TILE_ROWS):
            height, ahead = min(TILE_ROWS, rows - row), weights + (panel_bytes + row // TILE_ROWS * portion)
            quantised_tile(height, 8, (tile, weights, inputs + row * input_bytes, input_bytes, groups, ahead, step))
            if op.rank:
                low = (op.low + (start + row) * op.rank, op.rank, 1)
                matmul((tile, PANEL), low, (op.up + column, op.outputs), (height, PANEL, op.rank), True, None)
            for line in range(height):
                for lane in range(0, PANEL, LANES):
                    value = load(tile, line * PANEL + lane)
                    if given(op.bias):
                        value += load(op.bias, column + lane)
                    store(op.out, (start + row + line) * op.outputs + column + lane, value)


def entry_points(real: str) -> dict[str, Callable[[int], int]]:
    return {"Frozen": team_member(_frozen, decoder(Frozen, real))}
