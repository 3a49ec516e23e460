"""Replies under JSON schemas, on SmolLM2-135M in int8.

python bench/schemas.py valid FOLDER    # 500 of the schemas under it, such as JSONSchemaBench's, judged by jsonschema
python bench/schemas.py speed --llama-server PATH
"""

import argparse
import json
import random
import re
import sys
import time
import urllib.request
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import jsonschema
from inference import prepare
from serving import started

import lmkiln
from lmkiln.system.hardware import usable_cores

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT, FLAG = {"type": "string", "maxLength": 40}, {"type": "boolean"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def number(most):
    return {"type": "integer", "minimum": 0, "maximum": most}


JOBS = {
    "Give the contact's details: Dr Ana Silva, 41, is a vet in Porto and takes new clients.": record(
        first_name=TEXT, last_name=TEXT, age=number(120), profession=TEXT, city=TEXT, accepts_new_clients=FLAG
    ),
    "Triage this ticket: the invoice page has shown an error since Monday, and I must pay today.": record(
        category={"enum": ["billing", "technical", "account"]},
        priority={"enum": ["low", "normal", "high"]},
        needs_human=FLAG,
        summary=TEXT,
    ),
    "List three dishes for a Portuguese dinner.": record(
        dishes={
            "type": "array",
            "items": record(name=TEXT, minutes=number(240), vegetarian=FLAG),
            "minItems": 3,
            "maxItems": 3,
        }
    ),
}


def valid(options):
    model, counts, causes = lmkiln.load(MODEL), Counter(), Counter()
    closers = {
        token: 6 for token in range(model.tokenizer.size) if re.match(rb' ?["\]},]', model.tokenizer.token_bytes(token))
    }
    for seed, path in enumerate(random.Random(0).sample(sorted(options.folder.rglob("*.json")), 500)):
        schema = json.loads(path.read_bytes())
        try:  # a lean towards closing marks has more of a small model's replies finish, and so be judged
            reply = model.chat(
                "Give an example, as JSON.", schema=schema, seed=seed, max_tokens=600, logit_bias=closers
            )
        except lmkiln.UserError as error:
            counts["refused"] += 1
            causes[str(error)[:90]] += 1
            continue
        if reply.finish_reason == "length":
            counts["unfinished"] += 1
            continue
        judge = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)(schema)
        problem = next(judge.iter_errors(reply.parsed), None)
        counts["invalid" if problem else "valid"] += 1
        if problem:
            print(path, problem.message[:200], reply.text[:300])
    print(dict(counts), *causes.most_common(), sep="\n")


def asked(port, schema_of, seeds):
    """Seconds and tokens for every job, one request at a time."""
    start, tokens = time.perf_counter(), 0
    for seed in seeds:
        for prompt, schema in JOBS.items():
            body = {"messages": [{"role": "user", "content": prompt}], "seed": seed, "temperature": 0.8, "top_k": 40}
            body |= {"top_p": 1.0, "min_p": 0.0} | schema_of(schema)
            request = urllib.request.Request(
                f"http://127.0.0.1:{port}/v1/chat/completions",
                json.dumps(body).encode(),
                {"Content-Type": "application/json"},
            )
            tokens += json.load(urllib.request.urlopen(request))["usage"]["completion_tokens"]
    return time.perf_counter() - start, tokens


def speed(options):
    def held(schema):
        return {
            "max_tokens": 400,
            "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
        }

    def free(schema):
        return {"max_tokens": 60, "ignore_eos": True}

    gguf = prepare("smollm2", Path("build/bench"))[1]["int8"]
    with ExitStack() as servers:
        ours = servers.enter_context(started(sys.executable, "-m", "lmkiln", "serve", MODEL))
        theirs = servers.enter_context(
            started(options.llama_server, "-m", gguf, "-t", usable_cores(), "--host", "127.0.0.1")
        )
        ratios = []
        for turn in range(6):
            runs = [
                asked(*each, range(4 * turn, 4 * turn + 4)) for each in ((ours, held), (theirs, held), (ours, free))
            ]
            own, peer, plain = (tokens / seconds for seconds, tokens in runs)
            print(f"tokens/s: {own:.0f} under a schema, llama-server {peer:.0f}, free {plain:.0f}")
            ratios += [(runs[1][0] / runs[0][0], own / peer, own / plain)] if turn else []
    names = ("replies a second, to llama-server", "tokens a second, to llama-server", "tokens a second, to free text")
    for name, values in zip(names, zip(*ratios, strict=True), strict=True):
        print(f"{name}: {median(values):.2f}x ({min(values):.2f} to {max(values):.2f})")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    (command := commands.add_parser("valid")).set_defaults(run=valid)
    command.add_argument("folder", type=Path)
    (command := commands.add_parser("speed")).set_defaults(run=speed)
    command.add_argument("--llama-server", required=True)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
