"""What a model computes on its way through a text."""

from dataclasses import dataclass

import numpy as np
import torch

from lmkiln.core.spec import Spec
from lmkiln.errors import UserError
from lmkiln.nn import Trace, Transformer

MOST_TOKENS = 1024
_MOST_WEIGHTS = 1 << 29  # attention weights over all layers and heads: 2 GB as float32
_PREDICTIONS = 5


@dataclass(frozen=True)
class Capture:
    attention: np.ndarray  # (layers that attend, heads, query, key)
    attention_layers: tuple[int, ...]  # the number of each of those
    hidden_sizes: np.ndarray  # (layers + 1, tokens): the RMS of each layer's input, then of the last one's output
    surprise: np.ndarray  # (tokens,) in bits; NaN for the first token, and for an encoder
    predictions: np.ndarray  # (layers + 1, tokens, 5) ids: the likeliest next tokens, were the model to end there
    probabilities: np.ndarray  # of those
    depth_weights: dict[int, np.ndarray]  # by sublayer: (tokens, sources)
    gates: dict[int, float]


def check_length(spec: Spec, count: int, most: int = MOST_TOKENS) -> None:
    limit = min(most, spec.context, int((_MOST_WEIGHTS / spec.layers / spec.heads) ** 0.5))
    if count > limit:
        raise UserError(f"The text has {count:,} tokens, and looking inside this model takes at most {limit}.")


@torch.no_grad()
def trace(model: Transformer, tokens: list[int]) -> Trace:
    model.hidden(torch.tensor([tokens], device=model.head_weight.device), trace=(traced := Trace()))
    return traced


def attention_maps(traced: Trace, spec: Spec, count: int) -> np.ndarray:
    """A plug-in's own attention may record none."""
    if not traced.attention:
        return np.zeros((0, spec.heads, count, count), np.float32)
    return torch.cat(traced.attention).cpu().numpy()


@torch.no_grad()
def capture(model: Transformer, tokens: list[int], predicts: bool) -> Capture:
    spec, traced = model.spec, trace(model, tokens)
    surprise, best = np.full(len(tokens), np.nan, np.float32), []
    for states in traced.hidden if predicts else ():
        logs = (model.for_head(model.norm(states))[0] @ model.head_weight.T).log_softmax(-1)
        best.append(logs.topk(min(_PREDICTIONS, spec.output_vocab_size)))
    if best and max(tokens) < spec.output_vocab_size:
        surprise[1:] = (-logs[range(len(tokens) - 1), tokens[1:]] / np.log(2)).cpu().numpy()
    shape = (len(best), len(tokens), min(_PREDICTIONS, spec.output_vocab_size))
    return Capture(
        attention=attention_maps(traced, spec, len(tokens)),
        attention_layers=tuple(spec.attentions)[: len(traced.attention)],
        hidden_sizes=torch.cat(traced.hidden).square().mean(-1).sqrt().cpu().numpy(),
        surprise=surprise,
        predictions=np.array([each.indices.cpu().numpy() for each in best], np.int64).reshape(shape),
        probabilities=np.array([each.values.exp().cpu().numpy() for each in best], np.float32).reshape(shape),
        depth_weights={index: weights[0].cpu().numpy() for index, weights in traced.depth_weights.items()},
        gates={index: float(gate) for index, gate in traced.gates.items()},
    )
