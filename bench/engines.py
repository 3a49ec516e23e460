"""lmkiln and its peers behind one call, each in a process of its own so that their thread pools never meet.

`generate(prompts, count, first)` writes `count` tokens for each prompt, with sampling and detokenizing,
and calls `first()` when the first token is there. Prefix caches are off.
"""

import ctypes
import json
import multiprocessing
import time

TEMPERATURE, TOP_K = 0.8, 40


def lmkiln_engine(files, threads, precision):
    import lmkiln

    model = lmkiln.load(
        files["hf"], precision=precision, device="cpu", threads=threads, prefix_cache=False, prompt_lookup=False
    )

    def generate(prompts, count, first):
        options = {"max_tokens": count, "temperature": TEMPERATURE, "top_k": TOP_K, "ignore_eos": True}
        if len(prompts) > 1:
            return sum(len(result.tokens) for result in model.generate(prompts, **options))
        request = model.request(prompts[0], **options)
        group = model.scheduler.submit([request])
        while not request.tokens:
            model.scheduler.step(group)
        first()
        while not request.done:
            model.scheduler.step(group)
        return len(request.result().tokens)

    return generate


def llama_cpp_engine(files, threads, precision, flash):
    """Through its C interface, which is faster than the package's own Python loop and can batch."""
    import llama_cpp as llama

    quiet = llama.llama_log_callback(lambda *_: None)
    llama.llama_log_set(quiet, None)
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(str(files[precision]).encode(), llama.llama_model_default_params())
    vocabulary, contexts = llama.llama_model_get_vocab(model), {"keeps the callback alive": quiet}
    sampler = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
    llama.llama_sampler_chain_add(sampler, llama.llama_sampler_init_top_k(TOP_K))
    llama.llama_sampler_chain_add(sampler, llama.llama_sampler_init_temp(TEMPERATURE))
    llama.llama_sampler_chain_add(sampler, llama.llama_sampler_init_dist(0))
    batch, piece = llama.llama_batch_init(4096, 0, 1), ctypes.create_string_buffer(512)

    def generate(prompts, count, first):
        shape = (len(prompts), len(prompts[0]) + count)
        if shape not in contexts:
            settings = llama.llama_context_default_params()
            settings.n_seq_max, settings.n_ctx, settings.n_batch = shape[0], shape[0] * (shape[1] + 256), 4096
            settings.n_threads = settings.n_threads_batch = threads
            settings.flash_attn_type = int(flash)
            contexts[shape] = llama.llama_init_from_model(model, settings)
        context, pending, position = contexts[shape], prompts, 0
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        for step in range(count):
            row, length = 0, len(pending[0])
            for sequence, tokens in enumerate(pending):
                for index, token in enumerate(tokens):
                    batch.token[row], batch.pos[row], batch.logits[row] = (token, position + index, index == length - 1)
                    batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
                    row += 1
            batch.n_tokens, position = row, position + length
            assert llama.llama_decode(context, batch) == 0
            pending = [[llama.llama_sampler_sample(sampler, context, last)] for last in range(length - 1, row, length)]
            for (token,) in pending:
                llama.llama_token_to_piece(vocabulary, token, piece, len(piece), 0, False)
            if step == 0:
                first()
        return count * len(prompts)

    return generate


def openvino_engine(files, threads):
    import numpy as np
    import openvino
    import openvino_genai as genai
    import tokenizers

    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching, scheduler.max_num_batched_tokens = False, 512
    pipeline = genai.LLMPipeline(str(files["int8"]), "CPU", INFERENCE_NUM_THREADS=threads, scheduler_config=scheduler)
    tokenizer = tokenizers.Tokenizer.from_file(str(files["hf"] / "tokenizer.json"))

    class Watcher(genai.StreamerBase):
        def write(self, token):
            self.first()
            return genai.StreamingStatus.RUNNING

        def end(self):
            pass

    def generate(prompts, count, first):
        ids, watcher = np.array(prompts, np.int64), Watcher()
        watcher.first = first
        inputs = genai.TokenizedInputs(openvino.Tensor(ids), openvino.Tensor(np.ones_like(ids)))
        config = genai.GenerationConfig(
            max_new_tokens=count, ignore_eos=True, do_sample=True, temperature=TEMPERATURE, top_k=TOP_K
        )
        results = pipeline.generate(inputs, config, watcher if len(prompts) == 1 else None).tokens
        tokenizer.decode_batch(results)
        return sum(map(len, results))

    return generate


def ctranslate2_engine(files, threads):
    import ctranslate2
    import tokenizers

    folder = files["hf"].with_name("ctranslate2")
    if not folder.exists():
        ctranslate2.converters.TransformersConverter(str(files["hf"])).convert(str(folder), quantization="int8")
    config = json.loads((folder / "config.json").read_text())  # it wants names for special tokens that a model lacks
    names = {name: config.get(name) or "" for name in ("bos_token", "eos_token", "unk_token")}
    (folder / "config.json").write_text(json.dumps(config | names))
    generator = ctranslate2.Generator(str(folder), compute_type="int8", intra_threads=threads)
    tokenizer = tokenizers.Tokenizer.from_file(str(files["hf"] / "tokenizer.json"))

    def generate(prompts, count, first):
        results = generator.generate_batch(
            [[tokenizer.id_to_token(token) for token in prompt] for prompt in prompts],
            max_length=count,
            end_token=[],
            include_prompt_in_result=False,
            sampling_topk=TOP_K,
            sampling_temperature=TEMPERATURE,
            callback=lambda step: bool(first()),
        )
        tokenizer.decode_batch([result.sequences_ids[0] for result in results])
        return sum(len(result.sequences_ids[0]) for result in results)

    return generate


def transformers_engine(files, threads):
    import torch
    import transformers

    torch.set_num_threads(threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(files["hf"], dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(files["hf"])

    def generate(prompts, count, first):
        ids = torch.tensor(prompts)
        options = {
            "do_sample": True,
            "temperature": TEMPERATURE,
            "top_k": TOP_K,
            "attention_mask": torch.ones_like(ids),
        }
        watch = [lambda _, scores: first() or scores]
        new = model.generate(ids, min_new_tokens=count, max_new_tokens=count, logits_processor=watch, **options)
        tokenizer.batch_decode(new[:, ids.shape[1] :])
        return new[:, ids.shape[1] :].numel()

    return generate


def _serve(connection, make, arguments):
    try:
        generate = make(*arguments)
    except Exception as error:
        connection.send(f"{type(error).__name__}: {str(error).strip().splitlines()[-1][:120]}")
        return
    connection.send(None)
    for prompts, count in iter(connection.recv, None):
        firsts, start = [], time.perf_counter()
        written = generate(prompts, count, lambda firsts=firsts: firsts.append(time.perf_counter()))
        end = time.perf_counter()
        assert written == count * len(prompts), f"{make.__name__} wrote {written} tokens"
        connection.send((end - start, end - (firsts or [start])[0]))


class Engine:
    """`problem` says why a peer cannot run this model, if it cannot."""

    def __init__(self, make, *arguments):
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, make, arguments), daemon=True)
        self._process.start()
        theirs.close()
        self.problem = self._connection.recv()

    def time(self, prompts, count):
        """Seconds in all, and seconds after the first token."""
        time.sleep(0.05)  # for the last engine's threads to stop spinning
        self._connection.send((prompts, count))
        return self._connection.recv()

    def close(self):
        self._process.kill()
