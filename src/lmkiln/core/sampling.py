"""The settings that turn logits into a choice of token, and those that end a reply."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from lmkiln.errors import validated

MOST_TOKENS = 1 << 24  # in a reply


class Sampling(BaseModel):
    """Applied in this order: the penalties, temperature, top-k, top-p, min-p."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    temperature: Annotated[float, Field(ge=0, le=1e6)] = 0.8  # 0 takes the likeliest token
    # 0 keeps all, and so does -1, as vLLM spells it.
    top_k: Annotated[int, Field(ge=-1, lt=1 << 31), AfterValidator(lambda count: max(count, 0))] = 40
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Field(ge=1e-3, le=1e3)] = 1.0  # on every token so far, prompt included
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0  # subtracted from the logit of a token in the reply
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0  # likewise, for each time that it is there

    def replace(self, **changes: Any) -> "Sampling":
        """A checked copy with the settings that are not None."""
        given = {name: value for name, value in changes.items() if value is not None}
        return validated(Sampling, self.model_dump() | given, "sampling") if given else self


class Stopping(BaseModel):
    """Where a model's replies end, unless a request says otherwise."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    max_tokens: Annotated[int, Field(ge=1, le=MOST_TOKENS)] | None = None
    stop: tuple[str, ...] = ()
