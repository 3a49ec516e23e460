"""lm-evaluation-harness on lmkiln's engine.

python -m lmkiln.harness --model lmkiln --model_args pretrained=openai-community/gpt2 --tasks lambada_openai
"""

import logging
from collections.abc import Sequence
from typing import Any

import lm_eval.models  # noqa: F401  # the harness lists its own models only while none is registered
from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

from lmkiln.api import load
from lmkiln.core.chat import unescaped
from lmkiln.engine.options import DEFAULT_MAX_TOKENS
from lmkiln.engine.stream import complete
from lmkiln.errors import UserError, unknown
from lmkiln.model import Model

log = logging.getLogger(__name__)

# No engine of ours computes in float16, and float32 holds such weights exactly.
_PRECISIONS = {"auto": "f32", "float32": "f32", "float": "f32", "float16": "f32", "half": "f32", "bfloat16": "bf16"}
_LOAD_OPTIONS = ("precision", "threads", "backend", "prefix_cache", "prompt_lookup", "plugin")
# The harness passes these to every back end. We batch by ourselves, and never run a model's code.
_UNUSED = ("batch_size", "max_batch_size", "trust_remote_code", "use_fast_tokenizer", "logits_cache")


class LmkilnLM(TemplateLM):  # type: ignore[misc]
    """`pretrained` is a model or its name. The other arguments are those of the `hf` back end, or of `lmkiln.load`."""

    def __init__(
        self,
        pretrained: str | Model,
        device: str | None = None,
        revision: str | None = None,
        dtype: object = None,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        options = {name: value for name, value in options.items() if name not in _UNUSED}
        for name in options.keys() - set(_LOAD_OPTIONS):
            raise UserError(f"lmkiln does not implement the model argument {name}.")
        if dtype is not None:
            if (kind := str(dtype).removeprefix("torch.")) not in _PRECISIONS:
                raise unknown("dtype", kind, _PRECISIONS)
            options.setdefault("precision", _PRECISIONS[kind])
        if not isinstance(pretrained, Model):
            # The harness says cuda:0 and main unless it is told otherwise, also where they make no sense.
            device = "auto" if device in (None, "cuda:0") else str(device)
            revision = None if revision in (None, "main") else str(revision)
            pretrained = load(pretrained, device=device, revision=revision, **options)
        self.model = pretrained
        self.max_length = min(int(max_length or pretrained.spec.context), pretrained.spec.context)
        self._add_bos_token, self._prefix_token_id = add_bos_token, prefix_token_id
        self._think_end_token = think_end_token
        thinking = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self._variables = (chat_template_args or {}) | thinking

    def _named_id(self, name: str, otherwise: int) -> int:
        tokenizer = self.model.tokenizer
        return tokenizer.special_ids.get(tokenizer.named_tokens().get(name, ""), otherwise)

    @property
    def eot_token_id(self) -> int:
        return self._named_id("eos_token", self.model.tokenizer.start)

    @property
    def prefix_token_id(self) -> int:
        given = self._prefix_token_id
        return self._named_id("bos_token", self.eot_token_id) if given is None else given

    @property
    def tokenizer_name(self) -> str:
        return self.model.short_name.replace("/", "__")  # it becomes part of a file's name

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self.model.tokenizer.special_tokens.chat_template if chat_template else None

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            has_own = string.startswith(self.model.tokenizer.decode([self.prefix_token_id], special=True))
            add_special_tokens = not has_own and self._add_bos_token is not False
        return self._encode(string, add_special_tokens)

    def _encode(self, string: str, framed: bool) -> list[int]:
        tokenizer = self.model.tokenizer
        tokens = tokenizer.encode(string, framed=framed, special=True)
        wants_bos = framed and self._add_bos_token and not tokenizer.frame[0]
        return [self.prefix_token_id, *tokens] if wants_bos else tokens

    def apply_chat_template(self, chat_history: list[Any], add_generation_prompt: bool = True) -> str:
        """Without a prompt for a reply, the harness wants the last message left open."""
        chat = self.model.chat_format
        if add_generation_prompt:
            return unescaped(chat.render(chat_history, True, self._variables))
        return unescaped(chat.render_open(chat_history, self._variables))

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        if any(len(ending) > self.max_length for _, _, ending in requests):
            raise UserError(f"A continuation is longer than the model's context of {self.max_length} tokens.")
        self._report_cuts([len(start) + len(ending) > self.max_length + 1 for _, start, ending in requests])
        texts = [([*start, *ending][-self.max_length - 1 :], len(ending)) for _, start, ending in requests]
        scores = self.model.score_endings(texts)
        return [(float(each.logprobs.sum(dtype=float)), bool(each.likeliest.all())) for each in scores]

    def _report_cuts(self, cut: Sequence[bool]) -> None:
        if any(cut):
            log.warning(f"{sum(cut):,} of {len(cut):,} prompts lost their start, to fit {self.max_length} tokens.")

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        totals = []
        for (text,) in (request.args for request in requests):
            windows = utils.get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, 1)
            pairs = [(None, *utils.make_disjoint_window(window)) for window in windows]
            totals.append(sum(logprob for logprob, _ in self._loglikelihood_tokens(pairs)))
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        made, stops, cut = [], [], []
        for prompt, given in (request.args for request in requests):
            options: Any = dict(normalize_gen_kwargs(given, DEFAULT_MAX_TOKENS))
            stops.append(options.pop("until"))
            options["max_tokens"] = options.pop("max_gen_toks")
            if not options.pop("do_sample"):
                options["temperature"] = 0
            # As the harness's own back end does, leave the reply room in the context.
            tokens, room = self.tok_encode(prompt), max(1, self.max_length - options["max_tokens"])
            cut.append(len(tokens) > room)
            made.append(self.model.request(tokens[-room:], **{"top_k": 0, "stop": stops[-1]} | options))
        self._report_cuts(cut)
        replies = zip(complete(self.model.scheduler, made), stops, strict=True)
        return [postprocess_generated_text(reply.text, stop, self._think_end_token) for reply, stop in replies]


register_model("lmkiln")(LmkilnLM)

if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
