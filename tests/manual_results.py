"""What the README's and the guides' examples imply, beyond the output that they show. It is checked at full size.

Each check is found by how its command starts, and gets what that printed. It runs in the examples' folder.
"""

import csv
import json
import re
from pathlib import Path

import lmkiln

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def result(folder):
    return lmkiln.load(folder).checkpoint.manifest.result


def rows(file):
    return list(csv.DictReader(Path(file).open(encoding="utf-8-sig")))


def bits_per_byte(output):
    return float(re.search(r"bits per byte\s+([\d.]+)", output)[1])


def is_spelt_like_the_book(output):
    known, words = (
        set(re.findall("[a-z]+", Path("book.txt").read_text("utf-8").lower())),
        re.findall("[a-z]+", output.lower()),
    )
    return len(words) > 10 and sum(word in known for word in words) > 0.8 * len(words)


def study(output):
    summary = json.loads(Path("study/results.json").read_bytes())
    reported = summary["conclusion"] in output and Path("study/table.tex").exists()
    return reported and summary["informative"] and all(each["interval"] for each in summary["variants"][1:])


def routes_rightly(_):
    routed = rows("routed.csv")
    return sum(row["prediction"] == row["intent"] for row in routed) >= 0.9 * len(routed) > 0


def tuning_helps(_):
    tuned, base = (lmkiln.load(name).evaluate("held-out.txt")["bits_per_byte"] for name in ("my-tuned-model", CHAT))
    return tuned < base


def exports_the_same_bot(_):
    return "bags of 10 kg" in lmkiln.load("my-bot.gguf").chat("Do you sell clay?", temperature=0).text


CHECKS = {
    "match examples/faq.csv": lambda output: "Cards and bank transfers" in output,
    "match manuals/": lambda output: "nine hours" in output,
    "eval asked.csv": lambda _: [row["outcome"] == "answer" for row in rows("results.csv")] == [True, False],
    "train examples/faq.csv --out my-bot": lambda _: result("my-bot").recalled == result("my-bot").stored_answers,
    "chat my-bot": lambda output: "bags of 10 kg" in output,
    "train examples/faq.csv --from": lambda _: result("my-tuned-bot").recalled >= 20,
    "train examples/bookings.jsonl": lambda _: result("my-extractor").val_exact_match >= 0.9,
    "generate my-extractor": lambda output: json.loads(output)["name"] == "Lena",
    "train intents.csv": lambda _: result("my-router").val_accuracy >= 0.9,
    "predict my-router": routes_rightly,
    "train book.txt --out my-model": lambda _: result("my-model").val_bits_per_byte < 2.2,
    "generate my-model": is_spelt_like_the_book,
    "eval my-model": lambda output: 1.2 < bits_per_byte(output) < 2.2,
    f"eval {CHAT}": lambda output: bits_per_byte(output) < 1.2,
    "train book.txt --from": tuning_helps,
    "inspect my-model": lambda _: '"attention":[["' in Path("inside.html").read_text("utf-8"),
    "export my-bot": exports_the_same_bot,
    "compare": study,
    "generate study/runs/shift": is_spelt_like_the_book,
}


def check(command, output):
    (holds,) = (holds for start, holds in CHECKS.items() if command.startswith(start))
    assert holds(output), (command, output)
