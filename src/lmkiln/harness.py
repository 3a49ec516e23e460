"""lm-evaluation-harness on lmkiln's engine.

python -m lmkiln.harness --model lmkiln --model_args pretrained=openai-community/gpt2 --tasks lambada_openai
"""

from collections.abc import Sequence
from typing import Any

import lm_eval.models  # noqa: F401  # the harness lists its own models only while none is registered
from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model

from lmkiln.api import load
from lmkiln.engine.reading import score_endings
from lmkiln.errors import UserError
from lmkiln.model import DEFAULT_MAX_TOKENS, Model

_GENERATION_KEYS = {"until": "stop", "max_gen_toks": "max_tokens", "max_new_tokens": "max_tokens"}


class LmkilnLM(TemplateLM):  # type: ignore[misc]
    """`pretrained` is a model or its name. Other arguments go to `lmkiln.load`."""

    def __init__(
        self,
        pretrained: str | Model,
        batch_size: Any = None,
        max_batch_size: Any = None,
        device: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        # The harness says cuda:0 unless it is told otherwise, also where there is no GPU.
        device = "auto" if device in (None, "cuda:0") else device
        self.model = pretrained if isinstance(pretrained, Model) else load(pretrained, device=str(device), **options)

    @property
    def eot_token_id(self) -> int:
        return self.model.tokenizer.start

    @property
    def tokenizer_name(self) -> str:
        return self.model.short_name

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self.model.tokenizer.encode(string, framed=add_special_tokens is not False, markers=True)

    def apply_chat_template(self, chat_history: list[Any], add_generation_prompt: bool = True) -> str:
        rendered = self.model.chat_format.render(chat_history, add_generation_prompt)
        # Without a prompt for a reply, the harness wants the last message left open.
        return (
            rendered
            if add_generation_prompt
            else rendered[: rendered.rindex(chat_history[-1]["content"])] + chat_history[-1]["content"]
        )

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        context = self.model.spec.context
        if any(len(ending) > context for _, _, ending in requests):
            raise UserError(f"A continuation is longer than the model's context of {context} tokens.")
        texts = [([*start, *ending][-context - 1 :], len(ending)) for _, start, ending in requests]
        scores = score_endings(self.model.scheduler, texts)
        return [(float(each.logprobs.sum(dtype=float)), bool(each.likeliest.all())) for each in scores]

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        totals = []
        for (text,) in (request.args for request in requests):
            windows = utils.get_rolling_token_windows(
                self.tok_encode(text), self.prefix_token_id, self.model.spec.context, 1
            )
            pairs = [(None, *utils.make_disjoint_window(window)) for window in windows]
            totals.append(sum(logprob for logprob, _ in self._loglikelihood_tokens(pairs)))
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        streams = []
        for prompt, given in (request.args for request in requests):
            options: Any = {_GENERATION_KEYS.get(name, name): value for name, value in given.items()}
            if not options.pop("do_sample", options.get("temperature")):
                options["temperature"] = 0
            # As the harness's own back end does, leave the reply room in the context.
            room = max(1, self.model.spec.context - options.setdefault("max_tokens", DEFAULT_MAX_TOKENS))
            streams.append(self.model.stream(self.tok_encode(prompt)[-room:], **{"top_k": 0} | options))
        return [stream.result().text for stream in streams]


register_model("lmkiln")(LmkilnLM)

if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
