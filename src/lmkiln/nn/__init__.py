"""The model as plain PyTorch modules."""

from lmkiln.nn.cache import Cache
from lmkiln.nn.context import Context, Trace
from lmkiln.nn.layers import MLP, Attention, Embedding, Norm
from lmkiln.nn.transformer import Transformer

__all__ = ["MLP", "Attention", "Cache", "Context", "Embedding", "Norm", "Trace", "Transformer"]
