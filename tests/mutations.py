"""Damaged copies of a file: in its bytes, or in the structure that its format has."""

import gzip
import io
import json
import re
import zipfile

_ODD = [None, True, -1, 0, 1, 3, 0.5, 1e30, 60_000, 2**20, 2**31, 2**64, "", "x", "\ud800", [], [0], [[]], {}, {"a": 1}]
_PIECES = [b"\0", b"\xff" * 4, b"\xff\xff\xff\x7f", b'"', b"\n", b",", b";", b"[" * 3000, b"9" * 12, b"\r", b"\xc3"]


def mutated(name, content, random):
    kind = name.rpartition(".")[2]
    if random.random() < 0.25:
        return _in_bytes(content, random)
    if kind == "json":
        return _in_json(content, random)
    if kind == "jsonl":
        lines = content.splitlines()
        lines[at] = _in_json(lines[at := random.randrange(len(lines))], random)
        return b"\n".join(lines)
    if kind == "toml":
        values = ["0", "-1", "1e30", "true", '""', '"x"', "[]", "[1]", "{}", "{a = 1}", "2024-03-09", "nan", "99999999"]
        found = random.choice(list(re.finditer(rb"(?m)= (.*)$", content)))
        return content[: found.start(1)] + random.choice(values).encode() + content[found.end(1) :]
    if kind == "safetensors":
        return _in_safetensors(content, random)
    if kind == "gz":
        return gzip.compress(mutated(name.removesuffix(".gz"), gzip.decompress(content), random))
    return _in_zip(content, random) if content.startswith(b"PK") else _in_bytes(content, random)


def _in_bytes(content, random):
    data = bytearray(content)
    for _ in range(random.choice([1, 1, 2, 5])):
        at = random.randrange(min(len(data), random.choice([200, 6000, 10**9])) + 1)  # headers come first
        at = len(data) - at if random.random() < 0.2 else at
        numbers = list(re.finditer(rb"\d+", data[:20_000]))
        match random.randrange(6):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + random.choice([1, 8, 100])]
            case 2:
                data[at:at] = random.choice(_PIECES)
            case 3 if numbers:
                data[slice(*random.choice(numbers).span())] = b"%d" % random.choice([0, 1, 7, 2**20, 2**31, 2**63])
            case _:
                piece = random.choice([*_PIECES[:3], random.randbytes(1), random.randbytes(1), random.randbytes(1)])
                data[at : at + len(piece)] = piece
    return bytes(data)


def _in_json(content, random):
    parent, key = (root := [json.loads(content)]), 0
    while isinstance(node := parent[key], list | dict) and node and random.random() < 0.9:
        parent, key = node, random.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if parent is not root and random.random() < 0.2:
        del parent[key]
    else:
        parent[key] = random.choice(_ODD)
    return json.dumps(root[0]).encode()


def _in_safetensors(content, random):
    """The container stays valid, so that what is in it reaches our code."""
    size = int.from_bytes(content[:8], "little")
    header, data = json.loads(content[8 : 8 + size]), bytearray(content[8 + size :])
    name = "run_state" if "run_state" in header and random.random() < 0.6 else random.choice(list(header))
    entry = header[name]
    if name == "run_state":  # bytes come last in the file
        data[entry["data_offsets"][0] :] = text = _in_json(bytes(data[entry["data_offsets"][0] :]), random)
        entry |= {"shape": [len(text)], "data_offsets": [entry["data_offsets"][0], len(data)]}
    elif name != "__metadata__":
        start, end = entry["data_offsets"]
        match random.randrange(4):
            case 0:
                header[name + "x"] = header.pop(name)
            case 1:
                entry["shape"] = random.choice([entry["shape"][::-1], [1, *entry["shape"]], [(end - start) // 4]])
            case 2:
                entry |= random.choice([{"dtype": "I32"}, {"dtype": "F8_E4M3", "shape": [end - start]}])
            case 3:
                data[start : start + 4] = random.choice([b"\xff" * 4, b"\0\0\x80\x7f", b"\xff\xff\x7f\x7f"])
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def _in_zip(content, random):
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(buffer := io.BytesIO(), "w") as new:
        names = old.namelist()
        chosen = random.choice(
            names + [name for name in names if name.endswith(".pkl") or "sheet" in name] * len(names)
        )
        for name in names:
            new.writestr(name, _in_bytes(old.read(name), random) if name == chosen else old.read(name))
    return buffer.getvalue()
