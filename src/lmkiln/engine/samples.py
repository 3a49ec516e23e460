"""Texts that a model writes from nothing, which stand in for its training data when its weights are rounded."""

import numpy as np

from lmkiln.core.executor import Chunk, Executor
from lmkiln.core.sampling import Sampling
from lmkiln.core.tokenizer import Tokenizer
from lmkiln.engine.sampler import Sampler, Workspace
from lmkiln.system.progress import progress_bar

_TEXTS, _LENGTH, _TOGETHER = 96, 256, 32
_SMALL_MODEL = 5_000_000  # parameters; so few are fitted on one batch of texts
_COMMON_TOKENS = 4096  # vocabularies list their most frequent tokens first


def own_samples(executor: Executor, tokenizer: Tokenizer) -> list[list[int]]:
    """They are the same each time. Half open with any common token, unless the model always needs its own first."""
    spec, random = executor.spec, np.random.default_rng(0)
    count, length = _TEXTS if spec.num_parameters() > _SMALL_MODEL else _TOGETHER, min(_LENGTH, spec.context)
    firsts = random.integers(min(_COMMON_TOKENS, spec.vocab_size), size=count).tolist()
    opening = tokenizer.start % spec.vocab_size  # a stage of Bark has other tokens than its tokenizer's
    texts = [[opening if number % 2 or tokenizer.frame[0] else first] for number, first in enumerate(firsts)]
    sampler = Sampler(Workspace(spec.vocab_size), Sampling(temperature=1.0, top_k=0), 0, ())
    with progress_bar("Sampling") as update:
        for start in range(0, count, _TOGETHER):
            batch = [(text, executor.new_cache(length)) for text in texts[start : start + _TOGETHER]]
            for position in range(1, length):
                logits = executor.run([Chunk(text[-1:], cache) for text, cache in batch])
                for (text, _), row in zip(batch, logits, strict=True):
                    text.append(sampler.draw(row))
                    sampler.take(text[-1])
                update((start + len(batch) * position / length) / count, "texts to fit the 4-bit weights to")
    return texts
