"""transformers' settings for generating, in and out."""

from typing import Any

from lmkiln.core.sampling import Sampling, Stopping
from lmkiln.errors import validated
from lmkiln.formats.settings import Settings

# Ways of generating that we implement only at these values.
_FIXED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "typical_p", "encoder_repetition_penalty"), (1,)),
    **dict.fromkeys(("guidance_scale", "num_return_sequences"), (1,)),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length", "min_new_tokens"), (0,)),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "diversity_penalty"), (0,)),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "suppress_tokens", "begin_suppress_tokens"), ([],)),
    **dict.fromkeys(("sequence_bias", "forced_bos_token_id", "forced_eos_token_id", "constraints", "top_h"), ()),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "dola_layers"), ()),
    "token_healing": (False,),
}
# These concern beam search, speed and what is returned. A reply says so when it ends at a limit on its length.
_HARMLESS = r"""
    max_length max_time length_penalty early_stopping renormalize_logits remove_invalid_values use_cache low_memory
    cache_(implementation|config) max_cache_len return_legacy_cache (disable_compile|compile_config) prefill_chunk_size
    continuous_batching_config output_.* return_dict_in_generate (num_|is_)?assistant.* target_lookbehind use_mtp
    speculation_type prompt_lookup_num_tokens max_matching_ngram_size (pad|decoder_start)_token_id chat_format
    trust_remote_code attn_implementation
"""
_TRANSFORMERS_DEFAULTS = Sampling(temperature=1.0, top_k=50)


def read_generation(settings: Settings) -> tuple[Sampling, Stopping]:
    """From generation_config.json, or from an old config.json that holds the same keys."""
    settings.require(_FIXED)
    settings.matching("|".join(_HARMLESS.split()))
    given, samples = {name: settings.get(name) for name in Sampling.model_fields}, settings.get("do_sample")
    if samples is False:
        given["temperature"] = 0
    stop = settings.get("stop_strings", ())
    stopping = {"max_tokens": settings.get("max_new_tokens"), "stop": [stop] if isinstance(stop, str) else stop}
    defaults = _TRANSFORMERS_DEFAULTS if samples else Sampling()
    return defaults.replace(**given), validated(Stopping, stopping, "generation")


def pass_over_generation(config: Settings) -> None:
    """Beside a generation_config.json, transformers takes no notice of such keys in config.json."""
    own = ["do_sample", "stop_strings", "max_new_tokens", *Sampling.model_fields]
    config.matching("|".join([*own, *_FIXED, *_HARMLESS.split()]))


def generation_config(sampling: Sampling, stopping: Stopping) -> dict[str, Any]:
    config: dict[str, Any] = {"do_sample": sampling.temperature > 0, "repetition_penalty": sampling.repetition_penalty}
    optional = {"presence_penalty": sampling.presence_penalty, "frequency_penalty": sampling.frequency_penalty}
    if sampling.temperature:
        config |= sampling.model_dump(include={"temperature", "top_k", "top_p"})
        optional["min_p"] = sampling.min_p
    lengths = {"max_new_tokens": stopping.max_tokens, "stop_strings": list(stopping.stop)}
    return config | {name: value for name, value in (optional | lengths).items() if value}
