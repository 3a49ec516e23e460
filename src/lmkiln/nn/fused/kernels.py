"""The entry points of the training kernels. Every thread of a team calls one with the same job."""

from collections.abc import Callable

from lmkiln.jit.emit import TARGET
from lmkiln.jit.tasks import team_member
from lmkiln.jit.vector import decoder
from lmkiln.nn.fused import arguments, attention_kernels, product_kernels, row_kernels


def entry_points(real: str) -> dict[str, Callable[[int], int]]:
    kernels: dict[type, Callable[..., None]] = {
        arguments.Norm: row_kernels.norm,
        arguments.Activation: row_kernels.activation,
        arguments.Add: row_kernels.add,
        arguments.Mix: row_kernels.mix,
        arguments.Loss: row_kernels.loss,
        arguments.Attention: attention_kernels.attention,
    }
    if real == "f32" and TARGET.gains_by_int16:
        kernels |= {arguments.Strips: product_kernels.strips, arguments.Product: product_kernels.product}
    return {kind.__name__: team_member(work, decoder(kind, real)) for kind, work in kernels.items()}
