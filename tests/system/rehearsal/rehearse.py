"""Tries coli on sparse files with the names, shapes and shards of GLM-5.2 and Kimi K3."""

import argparse
import json
import math
import os
import struct
import subprocess
import time
from pathlib import Path
from typing import Any

import glm
import kimi
import planted
from sparse import Folder

MOST_BYTES = 1e9


def measured(command: list[Any]) -> tuple[Any, float, int]:
    """What a command prints as JSON, its seconds, and its peak memory in bytes."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, (command, printed)
    return json.loads(printed), time.perf_counter() - start, usage.ru_maxrss * 1024


def describe(coli: Path, model: Path, *flags: str) -> tuple[Any, Any]:
    """Runs the three commands within the memory limit, and returns what info and plan say."""
    results = {}
    for name, rest in ("info", ()), ("doctor", flags), ("plan", flags):
        results[name], seconds, peak = measured([coli, name, "--json", "--model", model, *rest])
        print(f"{model.name}: {name} took {seconds:.1f} s and {peak / 1e6:.0f} MB")
        assert peak < MOST_BYTES
    assert results["plan"]["disk"]["model"] == results["info"]["file_bytes"]
    assert results["plan"]["decode_tok_s"]["expected"] > 0
    return results["info"], results["plan"]


def expect(found: Any, **published: int) -> None:
    assert {key: found[key] for key in published} == published, found


def split_experts(folder: Folder) -> list[tuple[int, int]]:
    def file(layer: int, expert: int, part: str) -> str:
        return folder.places[f"model.layers.{layer}.mlp.experts.{expert}.{part}_proj.weight"].file

    every = ((layer, expert) for layer in range(3, glm.LAYERS) for expert in range(glm.EXPERTS))
    return [ids for ids in every if file(*ids, "down") != file(*ids, "up")]


def write(scratch: Path) -> None:
    glm.write_fp8(scratch / "glm-5.2-fp8")
    folder = glm.write(scratch / "glm-5.2")
    split = split_experts(folder)
    assert len(split) == 86
    assert folder.places["model.layers.78.mlp.experts.99.down_proj.weight"].offset > 8 << 30
    experts = [planted.glm_expert(folder, *ids) for ids in (max(split), (78, 99))]
    folder.write_json("planted.json", experts)
    folder.write_json("first-logits.json", planted.route_through(folder, experts[0]))
    folder.link_to_blobs()

    folder = kimi.write(scratch / "kimi-k3")
    # Expert 99 comes last in a shard of 17 GB.
    folder.write_json("planted.json", [planted.kimi_expert(folder, 92, 99)])
    folder.link_to_blobs()


def check(coli: Path, scratch: Path) -> None:
    info, plan = describe(coli, scratch / "glm-5.2", "--ram", "20")
    expect(info, tensors=116_915 + 1563, file_bytes=419_296_541_560 + 9_959_321_520)
    expect(info, dense_bytes=11_595_965_440, bytes_per_expert=18_874_368 + 2_359_296)
    expect(plan, routed_parameters=19_200 * 3 * glm.HIDDEN * glm.INNER)

    info, _ = describe(coli, scratch / "glm-5.2-fp8", "--ram", "32")
    expect(info, files=141, tensors=118_629, tensor_bytes=755_617_140_416)
    expect(info, parameters=753_329_940_480, bytes_per_expert=37_757_952)

    info, plan = describe(coli, scratch / "kimi-k3", "--ram", "128")
    expect(info, tensors=497_220, bytes_per_expert=17_547_264, expert_bytes=82_432 * 17_547_264)
    # Our vision tower is made up, so the files' total is not the published one.
    shards = (scratch / "kimi-k3").glob("*.safetensors")
    expect(info, file_bytes=sum(shard.stat().st_size for shard in shards))
    embedding = 2 * kimi.VOCAB * kimi.HIDDEN
    assert round((info["dense_bytes"] - embedding) / 1e9, 1) == 111.2
    # What a token reads is published as two parts, each rounded to 0.1 GB.
    assert abs(plan["bytes_per_token"] / 1e9 - (111.2 + 25.8)) <= 0.1


def decode(coli: Path, scratch: Path) -> None:
    model, tokens, logits = scratch / "glm-5.2", scratch / "tokens.json", scratch / "logits.f32"
    tokens.write_text("[0]")
    flags: list[Any] = ["--model", model, "--tokens", tokens, "--logits", logits, "--ram", "20"]
    result, seconds, peak = measured([coli, "score", "--json", *flags])
    print(f"glm-5.2: a token took {seconds:.0f} s with loading, and {peak / 1e9:.1f} GB")
    assert peak < 20e9 and result["stats"]["bytes_read"] >= 75 * 8 * 21_233_664
    expected = json.loads((model / "first-logits.json").read_text())
    found = struct.unpack_from(f"<{len(expected)}f", logits.read_bytes())
    directions = ([value / math.hypot(*row) for value in row] for row in (found, expected))
    assert math.dist(*directions) < 0.04, (found, expected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    # Each is a process of its own, since a child's peak memory starts at its parent's.
    parser.add_argument("step", choices=["write", "check", "decode"])
    parser.add_argument("coli", type=Path)
    parser.add_argument("scratch", type=Path)
    args = parser.parse_args()
    if args.step == "write":
        write(args.scratch)
    else:
        {"check": check, "decode": decode}[args.step](args.coli, args.scratch)


if __name__ == "__main__":
    main()
