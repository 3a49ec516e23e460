"""Options and output that several commands share."""

import json
from typing import Annotated, Any, Literal

from cyclopts import Parameter

ModelName = Annotated[str, Parameter(help="A folder that train wrote, a Hugging Face folder or hub id, or a .gguf file.")]
Device = Annotated[str, Parameter(help="auto, cpu, cuda or mps.")]
Threads = Annotated[int | None, Parameter(help="CPU threads. By default, all the cores allowed.")]
Precision = Annotated[
    Literal["int8", "int4", "bf16", "f32"] | None, Parameter(help="int8 by default on a CPU. f32 is exact.")
]
Json = Annotated[bool, Parameter(name="--json", help="Print the result as JSON, and nothing else on stdout.")]
Column = Annotated[str | None, Parameter(help="The column of a table that holds the text. By default it is found.")]
Encoding = Annotated[str | None, Parameter(help="The files' encoding, such as cp1252. By default it is detected.")]
ModelSettings = Annotated[
    dict[str, str] | None, Parameter(name="--model", help="An architecture setting, such as `--model.layers 6`.")
]


def print_json(value: Any) -> None:
    print(json.dumps(value, ensure_ascii=False))
