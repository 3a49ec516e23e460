"""LoRA's fast paths, peft's format, and DPO."""

import json
import math

import numpy as np
import peft
import pytest
import torch
import transformers
from helpers import chat_tokenizer, random_model, random_tokens, tiny_checkpoint, tiny_spec
from saved_files import written

import lmkiln
from lmkiln import UserError
from lmkiln.core import checkpoint
from lmkiln.core.chat import ChatFormat
from lmkiln.core.weights import Weights
from lmkiln.nn import ops
from lmkiln.nn.fused.ops import FusedOps
from lmkiln.nn.lora import Adapted, FloatMatrix
from lmkiln.readers.layouts.preferences import read_preferences
from lmkiln.readers.sources import Source
from lmkiln.training.data.packing import Example, pack, shared_prefix, without_prefix
from lmkiln.training.frozen import int8_matrices
from lmkiln.training.objective import NextToken
from lmkiln.training.tasks import preference

TOKENS = list(range(3, 30))


def saved(folder, preset="llama", tokenizer=None, **settings):
    checkpoint.write_folder(folder, tiny_checkpoint(tiny_spec(preset, context=128, **settings), tokenizer))
    return folder


def lines(path, rows):
    return written(path, "\n".join(map(json.dumps, rows)))


def tensors(batch):
    return {name: torch.from_numpy(array) for name, array in batch.arrays().items()}


@pytest.mark.parametrize("backend", ["plain", "fused"])
@pytest.mark.parametrize("shared", [5, 45])
def test_a_prefix_that_is_read_once_gives_the_same_loss_and_gradients(backend, shared):
    model, examples = random_model(spec := tiny_spec("qwen3", context=256, heads=2, kv_heads=1)).train(), []
    for seed, length in enumerate((3, 40, 17, 66, 9)):
        ids = np.r_[np.arange(shared), 100 + seed, random_tokens(spec, length, seed=seed)]
        examples.append(Example(ids[:-1], np.arange(len(ids) - 1) > shared + 1, {"targets": ids[1:]}))
    prefix, results = shared_prefix(examples), []
    assert prefix == list(range(shared))
    for count in (0, shared):
        batch, model.kept_tokens = (
            pack([without_prefix(each, count) for each in examples], 128, prefix[:count]),
            count or None,
        )
        with ops.using(FusedOps(torch.float32) if backend == "fused" and count else ops.PLAIN):
            loss = NextToken(model, shared=count)(**tensors(batch))[0]
            results.append((loss, torch.autograd.grad(loss, list(model.parameters()))))
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize(("kind", "error"), [("float", 1e-5), ("f32", 0.015), ("bf16", 0.02)])
def test_an_adapted_layer_has_the_outputs_and_gradients_of_its_merged_matrix(kind, error):
    torch.manual_seed(0)
    weight, bias, x = torch.randn(70, 100), torch.nn.Parameter(torch.randn(70), False), torch.randn(2, 203, 100)
    packed = int8_matrices(Weights.of({"w": weight.numpy()}), ["w"], str(weight.sum()), kind)["w"]
    layer = Adapted(FloatMatrix(weight) if kind == "float" else packed, bias, 3, torch.Generator().manual_seed(0))
    layer.up.data.normal_()
    inputs, outer = (x.requires_grad_(), layer.down, layer.up), torch.randn(2, 203, 70)
    ours, exact = layer(x).float(), x @ (weight + 2 * layer.up @ layer.down).T + bias
    for found, wanted in zip(
        *([each, *torch.autograd.grad(each, inputs, outer)] for each in (ours, exact)), strict=True
    ):
        assert (found - wanted).norm() < error * wanted.norm()


@pytest.mark.parametrize(
    ("preset", "chats", "train"), [("llama", True, {"frozen": "int8", "lora_layers": 2}), ("gpt2", False, {})]
)
def test_peft_loads_our_adapters_and_so_do_we(preset, chats, train, tmp_path):
    lmkiln.export(saved(tmp_path / "ours", preset, chat_tokenizer() if chats else None), tmp_path / "base", format="hf")
    sheet = lines(tmp_path / "a.jsonl", [{"prompt": f"The fox {n}", "completion": f"sees {n}"} for n in range(8)])
    tuned = lmkiln.train(
        sheet, tmp_path / "tuned", base=tmp_path / "base", lora=4, steps=10, train={"lr": 0.01} | train
    )
    lmkiln.export(tmp_path / "tuned", tmp_path / "adapter", format="peft")
    wanted = lmkiln.load(tmp_path / "tuned", precision="f32").logits(TOKENS)
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    assert not np.allclose(base(torch.tensor([TOKENS])).logits[0].detach(), wanted, atol=0.05)
    theirs = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")(torch.tensor([TOKENS])).logits[0]
    np.testing.assert_allclose(theirs.detach(), wanted, atol=1e-4)
    np.testing.assert_allclose(lmkiln.load(tmp_path / "adapter", precision="f32").logits(TOKENS), wanted, atol=1e-4)
    assert lmkiln.load(tmp_path / "adapter").chat("The fox 1").text == tuned.chat("The fox 1").text
    with pytest.raises(UserError, match="no adapters"):
        lmkiln.export(tmp_path / "ours", tmp_path / "none", format="peft")


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["k_proj", "up_proj"], "use_rslora": True, "alpha_pattern": {"up_proj": 3}},
        {"target_modules": "all-linear", "use_dora": True, "rank_pattern": {"v_proj": 2}},
        {"target_modules": ["embed_tokens", "o_proj"], "modules_to_save": ["norm"]},
    ],
)
def test_we_load_pefts_adapters(settings, tmp_path):
    lmkiln.export(saved(tmp_path / "ours"), tmp_path / "base", format="hf")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    theirs = peft.get_peft_model(base, peft.LoraConfig(r=4, task_type="CAUSAL_LM", **settings))
    torch.manual_seed(0)
    for weight in (weight for weight in theirs.parameters() if weight.requires_grad):
        weight.data += 0.05 * torch.randn_like(weight)
    theirs.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    ours = lmkiln.load(tmp_path / "adapter", precision="f32").logits(TOKENS)
    np.testing.assert_allclose(ours, theirs(torch.tensor([TOKENS])).logits[0].detach(), atol=1e-4)
    with pytest.raises(UserError, match="on this base"):
        lmkiln.load(tmp_path / "adapter", base=saved(tmp_path / "other", width=32))


PAIRS = [
    {"prompt": [{"role": "user", "content": f"The fox {n}"}]}
    | {
        side: [{"role": "assistant", "content": text}]
        for side, text in (("chosen", f"sees {n}"), ("rejected", "likes the dog"))
    }
    for n in range(6)
]


def test_the_preference_loss_is_trls(tmp_path):
    import datasets
    import trl

    spec, tokenizer = tiny_spec("llama", context=128), chat_tokenizer()
    objective = preference.PreferenceLoss(random_model(spec), beta=0.3, has_adapters=False)
    objective.model.load_state_dict(random_model(spec, seed=1).state_dict())
    for name, model in (("policy", objective.model), ("reference", objective.reference)):
        weights = {own: weight.numpy() for own, weight in model.state_dict().items()}
        checkpoint.write_folder(tmp_path / name, tiny_checkpoint(spec, tokenizer, weights))
        lmkiln.export(tmp_path / name, tmp_path / f"{name}-hf", format="hf")
    # trl also learns whatever a template writes after the end token, which no model is ever asked for.
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "policy-hf")
    theirs.chat_template = tokenizer.special_tokens.chat_template.replace(
        "'<|im_end|>\\n'", "'<|im_end|>' + ('' if message.role == 'assistant' else '\\n')"
    )
    models = [
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / f"{name}-hf") for name in ("policy", "reference")
    ]
    settings = trl.DPOConfig(
        str(tmp_path / "trl"), beta=0.3, use_cpu=True, bf16=False, report_to=[], per_device_eval_batch_size=6
    )
    data = datasets.Dataset.from_list(PAIRS)
    trainer = trl.DPOTrainer(*models, args=settings, train_dataset=data, eval_dataset=data, processing_class=theirs)
    rows = read_preferences(Source.find(lines(tmp_path / "pairs.jsonl", PAIRS)))
    batch = pack(preference._examples(ChatFormat(tokenizer), rows, 128), 192)
    assert objective(**tensors(batch))[0].item() / 6 == pytest.approx(trainer.evaluate()["eval_loss"], abs=1e-4)


@pytest.mark.parametrize("lora", [None, 4])
def test_preferences_move_a_chat_model_towards_the_chosen_replies(lora, tmp_path):
    base, data = saved(tmp_path / "base", tokenizer=chat_tokenizer()), lines(tmp_path / "pairs.jsonl", PAIRS)
    tuned = lmkiln.train(data, tmp_path / "tuned", base=base, lora=lora, val=data, steps=20, train={"lr": 0.003})
    training = tuned.checkpoint.manifest.training
    assert (training["task"], training["result"]["val_reward_accuracy"]) == ("preference", 1)
    assert training["result"]["first_val_loss"] == pytest.approx(math.log(2), abs=0.01)

    def margin(model):
        losses = [model.evaluate(data, answer_column=side) for side in ("rejected", "chosen")]
        return np.subtract(*(each["bits_per_byte"] * each["bytes"] for each in losses))

    assert margin(tuned) > margin(lmkiln.load(base)) + 10
    with pytest.raises(UserError, match="--from"):
        lmkiln.train(data, tmp_path / "new", task="preference", steps=1)
