"""Where a layer's rows and columns go when they are packed. Each place has its source, or -1 for padding."""

from functools import cache

import numpy as np

from lmkiln.core.blocks import AttentionSpec, ConvSpec, DeltaNetSpec, MlpSpec, TensorSpec
from lmkiln.cpu.instructions import GROUP, PANEL, STRIP
from lmkiln.jit.abi import LANES


def padded(places: int | np.ndarray, multiple: int) -> np.ndarray:
    places = np.arange(places) if isinstance(places, int) else places
    return np.concatenate([places, np.full(-len(places) % multiple, -1)])


def _moved(places: np.ndarray, start: int | np.ndarray) -> np.ndarray:
    return np.where(places < 0, -1, places + start)


def _repeated(places: np.ndarray, count: int, start: int = 0) -> np.ndarray:
    """(count, places): for heads that follow each other from `start`."""
    return _moved(places, start + np.count_nonzero(places >= 0) * np.arange(count)[:, None])


def turned_places(turned: int) -> np.ndarray:
    """Each half of what turns is padded to whole vectors."""
    return _repeated(padded(turned // 2, LANES), 2).ravel()


@cache
def head_places(attention: AttentionSpec) -> np.ndarray:
    turned = attention.turned
    return np.concatenate([turned_places(turned), _moved(padded(attention.head_size - turned, LANES), turned)])


def _qkv_places(part: AttentionSpec) -> np.ndarray:
    heads = part.heads + 2 * part.kv_heads
    if part.gate_size == 1:
        gates = heads * part.head_size + np.arange(part.heads)
        return np.concatenate([_repeated(head_places(part), heads).ravel(), gates])
    return _repeated(head_places(part), heads + (part.heads if part.gate_size else 0)).ravel()


def unit_places(part: ConvSpec | DeltaNetSpec, convolved: bool = False) -> np.ndarray:
    """(units, unit width): the joint projection's rows as `Recurrent` takes them, or only the convolution's."""
    if isinstance(part, ConvSpec):
        channels = padded(part.channels, GROUP).reshape(-1, GROUP)
        return np.hstack([_moved(channels, number * part.channels) for number in range(1 if convolved else 3)])
    starts = np.cumsum([0, *part.in_widths]).tolist()
    key, value = padded(part.key_size, LANES), padded(part.value_size, STRIP)
    heads = [(key, part.key_heads)] * 2 + [(value, part.heads)] * 2 + [(np.arange(1), part.heads)] * 2
    parts = [_repeated(*each, start).reshape(part.key_heads, -1) for each, start in zip(heads, starts, strict=False)]
    return np.stack([padded(unit, LANES) for unit in np.hstack(parts[: 3 if convolved else 6])])


def mixed_places(part: AttentionSpec | ConvSpec | DeltaNetSpec) -> np.ndarray:
    """Of what a mixer's last projection reads."""
    if isinstance(part, ConvSpec):
        return np.arange(part.channels)
    head = head_places(part) if isinstance(part, AttentionSpec) else padded(part.value_size, STRIP)
    return _repeated(head, part.heads).ravel()


def tensor_places(name: str, tensor: TensorSpec) -> tuple[np.ndarray, np.ndarray | None]:
    """Its rows and columns. A vector has no columns, and a bias its matrix's rows."""
    rows, columns = np.arange(tensor.shape[0]), np.arange(tensor.shape[-1])
    match tensor.role, tensor.part:
        case "norm" | "depth_vector" | "mixer_vector" | "second_text", _:
            return padded(rows, GROUP), None
        case "qk_norm", AttentionSpec() as part:
            return head_places(part), None
        case "qkv", AttentionSpec() as part:
            rows = _qkv_places(part)
        case "mixer_in", (ConvSpec() | DeltaNetSpec()) as part:
            rows = unit_places(part).ravel()
        case "mixer_taps", (ConvSpec() | DeltaNetSpec()) as part:  # stored transposed
            channels = unit_places(part, convolved=True).ravel()
            return (columns, channels) if len(tensor.shape) > 1 else (channels, None)
        case "attention_out" | "mixer_out", (AttentionSpec() | ConvSpec() | DeltaNetSpec()) as part:
            rows, columns = padded(rows, GROUP), mixed_places(part)
        case "mlp_up", MlpSpec() as part:
            if part.gated:  # a vector of gates, then the vector of their values
                gates = padded(part.width, LANES).reshape(-1, LANES)
                rows = np.hstack([gates, _moved(gates, part.width)]).ravel()
        case "mlp_down", _:
            rows = padded(rows, GROUP)
        case "depth_query", _:
            pass
        case "depth_key", _:  # stored transposed
            rows, columns = padded(columns, GROUP), rows
        case _:
            raise NotImplementedError(f"The CPU executor has no layout for {name}, whose role is {tensor.role}.")
    return padded(rows, PANEL), padded(columns, GROUP) if len(tensor.shape) == 2 else None
