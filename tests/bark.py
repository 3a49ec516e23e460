"""Bark with random weights, in transformers and in both real file layouts."""

import numpy as np
import tokenizers
import torch
from transformers import BarkConfig, BarkModel
from transformers.models.bark import generation_configuration_bark as settings

_SUNO_NAMES = {
    "input_embeds_layers": "transformer.wtes",
    "input_embeds_layer": "transformer.wte",
    "position_embeds_layer": "transformer.wpe",
    "layernorm_final": "transformer.ln_f",
    "layernorm_": "ln_",
    "layers.": "transformer.h.",
    "att_proj": "c_attn",
    "in_proj": "c_fc",
    "out_proj": "c_proj",
}


def random_bark(layers=2, width=32, heads=2, bias=False, spread=0.3):
    torch.manual_seed(0)
    shape = {"num_layers": layers, "hidden_size": width, "num_heads": heads, "block_size": 1024, "bias": bias}
    sizes = {"semantic": (129_600, 10_048), "coarse_acoustics": (12_096, 12_096), "fine_acoustics": (1056, 1056)}
    stages = {
        f"{name}_config": shape | {"input_vocab_size": given, "output_vocab_size": made}
        for name, (given, made) in sizes.items()
    }
    codec = {
        "model_type": "encodec",
        "num_filters": 2,
        "hidden_size": 8,
        "num_lstm_layers": 1,
        "target_bandwidths": [6.0],
    }
    model = BarkModel(BarkConfig(**stages, codec_config=codec)).eval().requires_grad_(False)
    for weight in model.parameters():
        weight += spread * torch.randn_like(weight)
    for layer in model.codec_model.quantizer.layers:
        layer.codebook.embed.normal_()
    model.coarse_acoustics.lm_head.weight[12_048:] = 0  # transformers, unlike Suno, would let these be chosen
    return model


def save_as_transformers(model, folder):
    model.save_pretrained(folder)
    letters = tokenizers.models.BPE({chr(code): 900 * (code - 32) for code in range(32, 127)}, [])
    tokenizers.Tokenizer(letters).save(str(folder / "tokenizer.json"))


def save_as_suno(model, folder):
    for name, stage in (("text", model.semantic), ("coarse", model.coarse_acoustics), ("fine_2", model.fine_acoustics)):
        state = {}
        for key, tensor in stage.state_dict().items():
            for theirs, suno in _SUNO_NAMES.items():
                key = key.replace(theirs, suno)
            state[f"_orig_mod.{key}"] = tensor
        arguments = {"n_head": stage.config.num_heads, "vocab_size": stage.config.input_vocab_size}
        torch.save({"model": state, "model_args": arguments, "best_val_loss": np.float64(1)}, folder / f"{name}.pt")
    model.codec_model.save_pretrained(folder / "codec")


def random_voice(tokens=300):
    random = np.random.default_rng(0)
    fine = random.integers(1024, size=(8, int(tokens * 75 / 49.9)))
    return {"semantic_prompt": random.integers(10_000, size=tokens), "coarse_prompt": fine[:2], "fine_prompt": fine}


def their_codes(model, text_ids, voice, steps):
    """Greedy tokens at each stage. A fine temperature of 1 means argmax there."""
    semantic = settings.BarkSemanticGenerationConfig(do_sample=False, max_new_tokens=steps, min_eos_p=0.2)
    coarse, fine = (
        settings.BarkCoarseGenerationConfig(do_sample=False),
        settings.BarkFineGenerationConfig(temperature=1.0),
    )
    history = voice and {name: torch.tensor(array.astype(np.int64)) for name, array in voice.items()}
    ids, mask = torch.tensor([text_ids + [0] * (256 - len(text_ids))]), (torch.arange(256) < len(text_ids)).long()[None]
    meaning = model.semantic.generate(ids, semantic, history, mask)
    rough = model.coarse_acoustics.generate(meaning.clone(), semantic, coarse, history_prompt=history)
    codes = model.fine_acoustics.generate(rough, semantic, coarse, fine, history_prompt=history)
    return meaning[0][meaning[0] < 10_000].numpy(), codes[0].numpy()
