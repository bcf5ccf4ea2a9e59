"""A verifier from docs/reference/records/record-format.md that imports nothing of Stateward. It raises on damage."""

import hashlib
import json
import re
from datetime import datetime

from cryptography.hazmat.primitives.serialization import load_pem_public_key

SHAPE = re.compile(rb'\{"hash":"([0-9a-f]{64})",(?:"signature":"([0-9a-f]{128})",)?("n":.*)\n')
FIXED = "status role sender answers call outcome refused fault calls attribution meanwhile verified run attempt"


def load_keys(pem):
    keys = map(load_pem_public_key, re.findall(rb"(?s)-----BEGIN.*?END PUBLIC KEY-----", pem))
    return {key.public_bytes_raw().hex(): key for key in keys}


def retired_in(chain):
    retired = set()
    for line in chain:
        assert line["key"] not in retired
        assert "erased" not in line
        if line["entry"]["kind"] == "rotated":
            retired.update(line["entry"]["retired"])
    return retired


def check_lines(raw_lines, previous, keys, *, first=0, all_signed=True):
    parsed = []
    for number, raw in enumerate(raw_lines, first):
        digest, signature, body = SHAPE.fullmatch(raw).groups()
        line = json.loads(raw)
        assert line["n"] == number
        signed = hashlib.sha256(previous + (digest if "erased" in line else b"") + body).hexdigest().encode()
        assert "erased" in line or signed == digest
        if all_signed or signature or "erased" in line or line["entry"]["kind"] == "sealed":
            assert line["key"] in keys
            keys[line["key"]].verify(bytes.fromhex(signature.decode()), b"stateward 1 " + signed)
        parsed.append(line)
        previous = digest
    return parsed


def check_files(files, pins, keys, chain):
    retired = retired_in(chain)
    erasures = [line["entry"] for line in chain if line["entry"]["kind"] == "erased"]
    erased = {(file["part"], file["id"]): file["hash"] for link in erasures for file in link.get("files", [])}
    assert {(pin["part"], pin["id"]) for pin in pins} == set(files)
    for (part, id_), raw_lines in files.items():
        lines = check_lines(raw_lines, f"{part} {id_}".encode(), keys, all_signed=part != "journal")
        pinned = {pin["entry"]: pin["hash"] for pin in pins if (pin["part"], pin["id"]) == (part, id_)}
        assert all(lines[entry]["hash"] == digest for entry, digest in pinned.items())
        assert len(lines) - 1 in pinned
        assert all(line["n"] in pinned for line in lines if line.get("key") in retired and "erased" not in line)
        erased_lines = b"".join(raw for raw, line in zip(raw_lines, lines, strict=True) if "erased" in line)
        assert hashlib.sha256(erased_lines).hexdigest() == erased.get((part, id_), hashlib.sha256().hexdigest())
        if part == "journal":
            assert [line["n"] for line in lines if line["entry"]["kind"] == "sealed"] == [len(lines) - 1]
            check_outline(lines)


def check_outline(lines):
    *before, seal = lines
    assert "erased" not in seal
    outline = ""
    for line in before:
        entry = line["entry"]
        if "erased" in line and entry["kind"] == "identified":
            assert re.fullmatch(r"\[erased:[0-9a-f]{8}\]", entry["subject"])
        fixed = json.dumps([entry.get(name) for name in FIXED.split()], separators=(",", ":"))
        outline += f"{line['hash']} {line['time']} {entry['kind']} {fixed}\n"
    assert seal["entry"].get("outline") in (None, hashlib.sha256(outline.encode()).hexdigest())


def read_lines(file):
    with file.open("rb") as stream:
        return stream.readlines()


def verify_home(folder, pem):
    """Return the head. It expects no open trial."""
    keys = load_keys(pem)
    chain = check_lines(read_lines(folder / "chain.jsonl"), b"chain", keys)
    links = [line["entry"] for line in chain]
    pruned = {
        each for link in links if link["kind"] == "pruned" for each in link.get("trials", []) + link.get("runs", [])
    }
    files = {("run", file.stem): read_lines(file) for file in folder.glob("runs/*.jsonl")}
    for file in folder.glob("trials/*/*.jsonl"):
        files["added" if ".added." in file.name else "journal", file.name.split(".")[0]] = read_lines(file)
    check_files(
        files,
        [link for link in links if link["kind"] == "pinned" and link["id"] not in pruned],
        keys,
        chain,
    )
    return chain[-1]["hash"]


def verify_bundle(file, pem):
    keys = load_keys(pem)
    first, *raw_lines = read_lines(file)
    header, files = json.loads(first), {}
    section = stretch = []
    for raw in raw_lines:
        if raw.startswith(b'{"file":'):
            section = files[tuple(json.loads(raw).values())] = []
        else:
            section.append(raw)
    if header["of"] == "span":
        return verify_pack(header, check_lines(stretch, b"chain", keys), files, keys)
    chain = check_lines(stretch, header["previous"].encode(), keys, first=header["from"])
    assert (header["bundle"], chain[-1]["hash"]) == (1, header["head"])
    opening = chain[0]["entry"]
    assert (opening["part"], opening["id"], opening["entry"]) == (
        {"run": "run", "trial": "journal"}[header["of"]],
        header["id"],
        0,
    )
    pins = [line["entry"] for line in chain if line["entry"]["kind"] == "pinned"]
    ids = {header["id"], *(pin["id"] for pin in pins if pin.get("run") == header["id"])}
    pins = [pin for pin in pins if pin["id"] in ids]
    assert list(files) == list(dict.fromkeys((pin["part"], pin["id"]) for pin in pins))
    check_files(files, pins, keys, chain)
    return header["head"]


def verify_pack(header, chain, files, keys):
    span = chain[-1]["entry"]
    assert (header["bundle"], header["exported"], span["kind"]) == (1, span, "exported")
    since, until = map(datetime.fromisoformat, (span.get("since", "0001-01-01T00:00:00Z"), span["until"]))
    links = [{**line["entry"], "at": datetime.fromisoformat(line["time"])} for line in chain]
    pins = [link for link in links if link["kind"] == "pinned"]
    ended = {pin["id"] for pin in pins if pin["of"] == "sealed" and pin["at"] < since}
    openings = [pin for pin in pins if pin["of"] == "opened" and pin["at"] <= until and pin["id"] not in ended]
    ids = {each for pin in openings for each in (pin["id"], pin.get("run"))}
    ids |= {pin["id"] for pin in pins if pin["part"] == "run" and since <= pin["at"] <= until}
    ids -= {
        each for link in links if link["kind"] == "pruned" for each in link.get("trials", []) + link.get("runs", [])
    }
    pins = [pin for pin in pins if pin["id"] in ids]
    assert list(files) == list(dict.fromkeys((pin["part"], pin["id"]) for pin in pins))
    check_files(files, pins, keys, chain)
    return chain[-1]["hash"]
