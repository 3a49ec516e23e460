"""The settings that turn logits into a choice of token."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from lmkiln.errors import validated


class Sampling(BaseModel):
    """Applied in this order: penalty, temperature, top-k, top-p, min-p."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    temperature: Annotated[float, Field(ge=0, le=1e6)] = 0.8  # 0 takes the likeliest token
    top_k: Annotated[int, Field(ge=0, lt=1 << 31)] = 40  # 0 keeps all
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Field(ge=1e-3, le=1e3)] = 1.0  # on every token so far, prompt included

    def replace(self, **changes: Any) -> "Sampling":
        """A checked copy with the settings that are not None."""
        given = {name: value for name, value in changes.items() if value is not None}
        return validated(Sampling, self.model_dump() | given, "sampling") if given else self
