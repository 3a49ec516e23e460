"""Bark's three stages at Bark-small's size with random weights, beside transformers, for the same tokens.

python bench/speech.py [--seconds 3]
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import lmkiln
from lmkiln.speech.stages import Voice

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import bark


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=3, help="of speech")
    steps, voice = int(parser.parse_args().seconds * 49.9), bark.random_voice()
    model = bark.random_bark(layers=12, width=768, heads=12, spread=0)
    start = time.perf_counter()
    frames = bark.their_codes(model, [1000] * 5, voice, steps)[1].shape[1]
    theirs = time.perf_counter() - start
    with tempfile.TemporaryDirectory() as folder:
        bark.save_as_transformers(model, Path(folder))
        for precision in ("int8", "f32"):
            speaker, greedy = lmkiln.load_speaker(folder, precision=precision), lambda logits: int(logits.argmax())
            start = time.perf_counter()
            codes = speaker.codes("Hello", Voice(*voice.values()), greedy, greedy, 0, lambda *_: None, steps)
            ours = time.perf_counter() - start
            assert codes.fine.shape[1] == frames
            print(
                f"{precision}: {ours:.1f} s against {theirs:.1f} s for {frames / 75:.1f} s of speech: "
                f"{ours / theirs:.0%} of the time"
            )


if __name__ == "__main__":
    main()
