"""What a CPU can check of the GPU path, and the parity tests for where there is a GPU."""

import json
import signal

import numpy as np
import pytest
import torch
from helpers import RESIDUALS, english, random_model, random_tokens, tiny_checkpoint, tiny_model, tiny_spec
from saved_files import written

import lmkiln
from lmkiln.core.presets import PRESETS
from lmkiln.engine import runtime
from lmkiln.nn import devices
from lmkiln.training import distributed
from lmkiln.training.data.batches import Batch
from lmkiln.training.distributed import World
from lmkiln.training.machine import Machine
from lmkiln.training.memory import fit_batch
from lmkiln.training.objective import NextToken
from lmkiln.training.settings import TrainSettings
from lmkiln.training.step import StepRunner

GREEDY = {"temperature": 0, "repetition_penalty": 1, "ignore_eos": True}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.fixture
def graphs(monkeypatch):
    """torch.compile that refuses any break in a graph, generates no code, and lists the graphs."""
    traced, compile_ = [], torch.compile
    torch.compiler.reset()

    def strict(function, dynamic, mode):
        return compile_(
            function, dynamic=dynamic, fullgraph=True, backend=lambda graph, _: traced.append(graph) or graph
        )

    monkeypatch.setattr(torch, "compile", strict)
    return traced


def batch():
    return Batch.predicting(*np.random.default_rng(0).integers(300, size=(2, 4, 32)))


def first_losses(spec, device="cpu", **settings):
    objective, losses = NextToken(random_model(spec).train()), []
    with StepRunner(objective, TrainSettings(**settings), torch.device(device), 2, World()) as runner:
        for step in range(3):
            losses.append(runner.find_gradients(batch(), step))
            runner.update(step + 1, 0.1)
    return torch.stack(losses)


@pytest.mark.parametrize("residual", RESIDUALS)
def test_a_training_step_never_reads_a_value_back(residual):
    """Tensors on the meta device have none, so any wait for a device would be an error."""
    assert first_losses(tiny_spec(residual=residual), "meta", micro_batch_size=2).shape == (3,)


@pytest.mark.parametrize("preset", ["kiln", "gated"])
def test_a_training_step_compiles_to_one_graph(preset, graphs):
    torch.testing.assert_close(
        first_losses(tiny_spec(preset), compile=True), first_losses(tiny_spec(preset)), rtol=1e-3, atol=0
    )
    assert len(graphs) == 1


@pytest.mark.parametrize("preset", ["kiln", "gpt2"])
def test_decoding_compiles_to_one_graph_for_each_size_of_batch(preset, graphs, monkeypatch):
    prompts = [[1, 2, 3], [4, 5], [6, 7, 8, 9]]
    expected = tiny_model(preset).generate(prompts, max_tokens=20, **GREEDY)
    monkeypatch.setenv("LMKILN_COMPILE", "1")
    model = tiny_model(preset, backend="torch", prefix_cache=False)
    assert (
        model.generate(prompts, max_tokens=20, **GREEDY) == expected == model.generate(prompts, max_tokens=20, **GREEDY)
    )
    assert len(graphs) == 1


def test_the_pool_keeps_its_content_as_it_grows_and_is_compacted():
    model, options = tiny_model(backend="torch", context=300), GREEDY | {"max_tokens": 200}
    early = model.stream([1, 2], **options)
    next(early)
    first = model.stream(random_tokens(model.spec, 40).tolist(), **options)
    next(first)
    early.close()
    for count in (2, 5, 9):
        prompts = [random_tokens(model.spec, 30 * count, seed=seed).tolist() for seed in range(count)]
        model.generate(prompts, max_tokens=2, **GREEDY)
    assert first.result() == tiny_model(context=300).generate(random_tokens(model.spec, 40).tolist(), **options)


def test_the_torch_executor_keeps_to_its_threads_and_leaves_torch_as_it_was(monkeypatch):
    spec, seen, before = tiny_spec(), set(), torch.get_num_threads()
    model = lmkiln.Model(tiny_checkpoint(spec), runtime.Runtime.choose(spec, "f32", "cpu", before + 1, "torch"))
    hidden = lmkiln.nn.Transformer.hidden
    monkeypatch.setattr(
        lmkiln.nn.Transformer,
        "hidden",
        lambda *given, **named: (seen.add(torch.get_num_threads()), hidden(*given, **named))[1],
    )
    model.generate([1], max_tokens=3)
    model.attention([1, 2])
    assert (seen, torch.get_num_threads()) == ({before + 1}, before)


@pytest.mark.parametrize("device", ["mps", "cpu"])
def test_no_copy_from_unpinned_memory_is_left_running(device, monkeypatch):
    runner = StepRunner(NextToken(random_model(tiny_spec())), TrainSettings(), torch.device("cpu"), 1, World())
    runner.device, waits = torch.device(device), []
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, _, non_blocking=False: waits.append(not non_blocking))
    runner._upload(np.zeros(3))
    assert waits == [True]


def test_masked_attention_asks_for_nothing_that_rules_out_the_fused_kernel(monkeypatch):
    """On CUDA only the memory-efficient kernel takes a mask, and it needs as many key heads as query heads."""
    calls, attend = [], torch.nn.functional.scaled_dot_product_attention

    def spy(query, key, value, attn_mask=None, **options):
        calls.append((query.shape[1] == key.shape[1] and not options.get("enable_gqa"), attn_mask))
        return attend(query, key, value, attn_mask, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    model = random_model(spec := tiny_spec(heads=4, kv_heads=2))
    model(random_tokens(spec, 1, 9), segments=torch.arange(9)[None] // 4)
    assert len({id(mask) for _, mask in calls}) == 1 and calls[0][1].is_floating_point()  # one for all layers
    tiny_model(backend="torch", heads=4, kv_heads=2).generate([1, 2, 3], max_tokens=3, **GREEDY)
    assert len(calls) == 4 * spec.layers and all(ungrouped for ungrouped, _ in calls)


def test_attention_over_a_cache_never_asks_cudnn_for_a_plan(monkeypatch):
    allowed = []
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda query, *_, **__: (allowed.append(torch.backends.cuda.cudnn_sdp_enabled()), query)[1],
    )
    random_model(spec := tiny_spec())(random_tokens(spec, 1, 3), cache=lmkiln.nn.Cache(spec))
    assert allowed == [False] * spec.layers and torch.backends.cuda.cudnn_sdp_enabled()


def test_the_memory_plan_counts_what_grows_with_the_square_of_the_length():
    spec, chosen = tiny_spec(context=8192, heads=8, layers=8), {"batch_size": 64, "recompute": False}
    with pytest.raises(lmkiln.UserError, match="sequences of 8192"):  # 8 layers of 8 heads of 8192 x 8192 floats
        fit_batch(Machine("mps", "f32", 4, 1, 16 << 30, None), spec, 8192, 10**6, chosen)
    fitting = fit_batch(Machine("cuda", "bf16", 4, 1, 8 << 30, None), spec, 8192, 10**6, chosen)["micro_batch_size"]
    assert 0 < fitting * 3 * 8192**2 < 0.5 * (8 << 30)  # the masks


def test_processes_take_only_devices_that_are_there_and_can_be_shared_out(pretend_gpu, tmp_path, monkeypatch):
    class Joined(Exception):
        pass

    def join(backend):
        raise Joined(backend)

    for name, value in {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "1", "RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.distributed, "init_process_group", join)
    monkeypatch.setattr(torch.cuda, "set_device", (taken := []).append)
    data = (written(tmp_path / "a.txt", "text"), tmp_path / "model")
    pretend_gpu()
    with pytest.raises(lmkiln.UserError, match=r"1 GPU for 2 processes.*--nproc-per-node 1"):
        lmkiln.train(*data)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(Joined, match="nccl"):
        lmkiln.train(*data)
    assert taken == [torch.device("cuda:1")]
    pretend_gpu(cuda_build=False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    with pytest.raises(lmkiln.UserError, match="cannot train on mps"):
        lmkiln.train(*data, device="mps")
    assert distributed.own_device("auto") == torch.device("cpu")


@pytest.fixture
def pretend_gpu(monkeypatch):
    def install(native_bf16=True, cuda_build=True):
        for module in (runtime, devices):
            monkeypatch.setattr(module, "has_nvidia_driver", lambda: True)
        monkeypatch.setattr(torch.version, "cuda", "13.0" if cuda_build else None)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda_build)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: int(cuda_build))
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: native_bf16)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)

    return install


def test_device_and_precision_follow_the_model_and_the_card(pretend_gpu, caplog):
    small, large = tiny_spec(), tiny_spec(layers=40, width=1024)

    def chosen(spec, precision=None, device="auto"):
        return str(runtime.Runtime.choose(spec, precision, device, None))

    pretend_gpu()
    assert chosen(small) == chosen(large, "int8") == chosen(large, device="cpu") == "int8 on cpu (numba)"
    assert chosen(large) == chosen(small, device="cuda") == "bf16 on cuda (torch)"
    with pytest.raises(lmkiln.UserError, match="no device cuda:1"):
        chosen(small, device="cuda:1")
    pretend_gpu(native_bf16=False)
    assert chosen(large) == "f16 on cuda (torch)"
    pretend_gpu(cuda_build=False)
    assert chosen(large) == "int8 on cpu (numba)" and "built without CUDA" in caplog.text
    with pytest.raises(lmkiln.UserError, match="built without CUDA"):
        chosen(small, device="cuda")


def interrupted_run(folder, monkeypatch, device):
    text, find = written(folder / "a.txt", english(30_000)), StepRunner.find_gradients
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            StepRunner,
            "find_gradients",
            lambda *given: (given[2] == 9 and signal.raise_signal(signal.SIGINT), find(*given))[1],
        )
        lmkiln.train(text, folder / "model", steps=40, device=device, model={"layers": 1, "width": 64})
    return text


def test_a_run_from_another_kind_of_device_goes_on_in_this_ones_precision(tmp_path, monkeypatch, caplog):
    text, manifest = interrupted_run(tmp_path, monkeypatch, "cpu"), tmp_path / "model" / "lmkiln.json"
    fields = json.loads(manifest.read_text())
    fields["training"]["device"], fields["training"]["settings"]["precision"] = "cuda", "f16"
    manifest.write_text(json.dumps(fields))
    caplog.set_level("INFO")
    lmkiln.train(text, tmp_path / "model", resume=True, device="cpu")
    assert f", {devices.fast_precision(torch.device('cpu'))};" in caplog.text and "Trained for 40 steps" in caplog.text


@pytest.mark.gpu
@needs_cuda
class TestOnCuda:
    @pytest.mark.parametrize("preset", PRESETS)
    def test_logits_tokens_and_vectors_are_the_cpus(self, preset):
        cpu, prompts = tiny_model(preset), [[1], [4, 5, 6], list(range(20))]
        exact, fast = (
            lmkiln.Model(tiny_checkpoint(cpu.spec), runtime.Runtime.choose(cpu.spec, each, "cuda", None))
            for each in ("f32", None)
        )
        np.testing.assert_allclose(exact.logits(prompts[2]), cpu.logits(prompts[2]), atol=1e-3)
        np.testing.assert_allclose(exact.embed(prompts), cpu.embed(prompts), atol=1e-3)
        np.testing.assert_allclose(fast.logits(prompts[2]), cpu.logits(prompts[2]), atol=0.25)
        assert exact.generate(prompts, max_tokens=40, **GREEDY) == cpu.generate(prompts, max_tokens=40, **GREEDY)

    def test_captured_decoding_gives_the_same_tokens(self, monkeypatch):
        monkeypatch.setenv("LMKILN_COMPILE", "1")
        cpu = tiny_model()
        captured = lmkiln.Model(cpu.checkpoint, runtime.Runtime.choose(cpu.spec, "f32", "cuda", None))
        assert captured.generate([1, 2], max_tokens=25, **GREEDY) == cpu.generate([1, 2], max_tokens=25, **GREEDY)

    @pytest.mark.parametrize("settings", [{}, {"precision": "bf16"}, {"precision": "f16"}, {"compile": True}])
    def test_training_gives_the_cpus_losses(self, settings):
        torch.testing.assert_close(
            first_losses(tiny_spec(), "cuda", **settings).cpu(), first_losses(tiny_spec()), rtol=0.01, atol=0
        )

    @pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda")])
    def test_a_run_resumes_on_the_other_device(self, first, second, tmp_path, monkeypatch):
        model = lmkiln.train(
            interrupted_run(tmp_path, monkeypatch, first), tmp_path / "model", resume=True, device=second
        )
        assert model.checkpoint.manifest.training["result"]["val_loss"] < 5
