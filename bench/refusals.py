"""How long the command line takes to refuse input that is just past each stated limit, and the memory that it uses.

python bench/refusals.py
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sizes import CHAT, COMMAND, GPT2, MEASURED

ROW = "How is pot number {0} made?,It is thrown on the wheel and fired in kiln {0}.\n"
RECORD = '{{"question": "How is pot number {0} made?", "answer": "It is thrown on the wheel."}}\n'
WORDS = "A pot is thrown on the wheel, number {0}. "
# The limit; the file's name, first line, repeated part and number of parts; the command, with the file also on stdin.
CASES = [
    ("2,000,000 rows of CSV", "in.csv", "question,answer\n", ROW, 2_000_001, "train in.csv --out out"),
    ("500,000 rows to match against", "in.jsonl", "", RECORD, 2_000_001, "match in.jsonl a --embedder none"),
    ("2,000,000 texts to embed", "in.txt", "", ROW, 2_000_001, f"embed {GPT2} in.txt --out out"),
    ("512 MB of JSON", "in.json", "", RECORD * 100, 70_000, "train in.json --out out"),
    ("A line of 128 MB", "in.jsonl", "", WORDS * 100, 40_000, "train in.jsonl --out out"),
    ("4,194,304 characters of prompt", "in.txt", "", WORDS * 100, 40_000, f"generate {GPT2} -"),
    ("The same in a chat", "in.txt", "", WORDS * 100, 5000, f"chat {CHAT}"),
    ("1,024 tokens to look inside", "in.txt", "", WORDS * 100, 200, f"inspect {GPT2} - --out out.html"),
    ("20,000 characters of a question", "in.txt", "", WORDS, 1000, "match faq.csv --queries in.txt --embedder none"),
    (
        "The memory to train in",
        "in.txt",
        "",
        WORDS,
        1000,
        "train in.txt --out out --model.layers 200 --model.width 16384",
    ),
]


def main():
    print("| Past the limit of | Refused in | Peak memory |\n|---|---|---|")
    for limit, name, head, part, count, command in CASES:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "faq.csv").write_text("question,answer\n" + ROW)
            with Path(folder, name).open("w+") as file:
                file.writelines(
                    [head, *map(part.format, range(min(count, 10**6)))] + [part.format(0)] * (count - 10**6)
                )
                file.seek(0)
                start, arguments = time.perf_counter(), [sys.executable, "-c", MEASURED + COMMAND, *command.split()]
                done = subprocess.run(arguments, cwd=folder, stdin=file, capture_output=True)
                seconds = time.perf_counter() - start
        assert done.returncode == 2, done.stderr.decode()
        print(done.stderr.decode().splitlines()[-1], file=sys.stderr)
        print(f"| {limit} | {seconds:.1f} s | {int(done.stdout.split()[-1]) / 1e6:,.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
