"""Train, compare and run small language models on your own machine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lmkiln import nn
    from lmkiln.api import (
        compare,
        describe_data,
        export,
        import_model,
        load,
        load_faq,
        load_speaker,
        read_passages,
        read_texts,
        speak,
        train,
    )
    from lmkiln.core.presets import make_spec
    from lmkiln.core.spec import Spec
    from lmkiln.engine.request import Generation
    from lmkiln.errors import UserError
    from lmkiln.model import Model

__version__ = "0.2.0"
__all__ = [
    "Generation",
    "Model",
    "Spec",
    "UserError",
    "compare",
    "describe_data",
    "export",
    "import_model",
    "load",
    "load_faq",
    "load_speaker",
    "make_spec",
    "nn",
    "read_passages",
    "read_texts",
    "speak",
    "train",
]

# Imported on first use, so that `lmkiln --help` is instant and inference never imports torch.
_HOMES = {
    "Generation": "engine.request",
    "Model": "model",
    "Spec": "core.spec",
    "UserError": "errors",
    "make_spec": "core.presets",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'lmkiln' has no attribute {name!r}")
    return (
        import_module("lmkiln.nn")
        if name == "nn"
        else getattr(import_module(f"lmkiln.{_HOMES.get(name, 'api')}"), name)
    )


def __dir__() -> list[str]:
    return __all__
