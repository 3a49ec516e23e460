"""The model as plain PyTorch modules."""

from lmkiln.nn.cache import Cache
from lmkiln.nn.context import Trace
from lmkiln.nn.layers import MLP, Attention, Norm
from lmkiln.nn.transformer import Transformer

__all__ = ["MLP", "Attention", "Cache", "Norm", "Trace", "Transformer"]
