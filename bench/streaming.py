"""Experts read from disk: memory, hit rates, overlap, mirrors, and a peer in the same container."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness import Figure, Setup, Unavailable, benchmark, forget, output_of
from processes import token_ids

CONTAINER_BYTES = 450_000_000
OVERLAP_TOKENS = 96


def score(setup: Setup, tokens: list[int], *flags: object) -> Any:
    """The stats of decoding these ids, with no heat from earlier runs."""
    shutil.rmtree(setup.scratch / "state", ignore_errors=True)
    file = setup.scratch / "tokens.json"
    file.write_text(json.dumps(tokens))
    return setup.result("score", "--tokens", file, "--chunk", 1, *flags)["stats"]


@benchmark
def memory(setup: Setup) -> Iterator[Figure]:
    job = ["--prompt-tokens", 0, "--depth", 1000, "--ngen", 256]
    stats = setup.result("bench", "speed", *job, "--ram", 0.4)["stats"]
    yield Figure(
        "peak RSS at --ram 0.4 through 1,000 + 256 tokens, MB",
        stats["peak_rss_bytes"] / 1e6,
        at_most=400,
        detail=f"{stats['decode_tok_s']:.3g} tok/s, hit rate {stats['hit_rate']:.2f}",
    )


@benchmark
def hit_rate(setup: Setup) -> Iterator[Figure]:
    tokens = json.loads(setup.file("tokens").read_text())[:512]
    for cap, target in [(8, 0.45), (3, 0.20)]:
        # The page cache shortens the run, and changes no count.
        stats = score(setup, tokens, "--cap", cap, "--direct", "off")
        yield Figure(f"hit rate from cold at --cap {cap}", stats["hit_rate"], at_least=target)


@benchmark
def overlap(setup: Setup) -> Iterator[Figure]:
    for cap in 26, 20:
        yield from overlap_at(setup, cap)


def overlap_at(setup: Setup, cap: int) -> Iterator[Figure]:
    def stats(*flags: object) -> Any:
        shutil.rmtree(setup.scratch / "state", ignore_errors=True)
        job = ["--prompt-tokens", 0, "--depth", 64, "--ngen", OVERLAP_TOKENS]
        return setup.result("bench", "speed", *job, *flags)["stats"]

    def seconds(*flags: object) -> float:
        return float(1 / stats(*flags)["decode_tok_s"])

    # Without lookahead, exactly what a token needs is read.
    needed = stats("--cap", cap, "--no-lookahead")["bytes_read"] / OVERLAP_TOKENS
    disk = min(seconds(), seconds())
    limit = needed / disk / 1e6
    streamed = ["--cap", cap, "--disk-limit", limit]
    times = setup.alternate(
        compute_plus_disk=lambda: seconds() + disk,
        lookahead=lambda: seconds(*streamed),
        without=lambda: seconds(*streamed, "--no-lookahead"),
    )
    yield Figure(
        "a token's time / its compute time plus its disk time",
        times.ratio("lookahead", "compute_plus_disk"),
        at_most=0.7,
        detail=f"--cap {cap} --disk-limit {limit:.0f}; s: {times.describe()}",
    )
    yield Figure("speed there with lookahead / without", times.ratio("without", "lookahead"))


@benchmark
def lookahead(setup: Setup) -> Iterator[Figure]:
    """Where guessing can gain least: the disk is always busy, or never the limit."""
    cases: list[tuple[int, list[object]]] = [
        (24, ["--cap", 8, "--disk-limit", 600]),
        (48, ["--cap", 8]),
        (128, ["--cap", 31]),
    ]
    for tokens, flags in cases:

        def speed(*more: object, tokens: int = tokens, flags: list[object] = flags) -> float:
            shutil.rmtree(setup.scratch / "state", ignore_errors=True)
            return setup.decode(*flags, *more, tokens=tokens)

        speeds = setup.alternate(on=speed, off=lambda: speed("--no-lookahead"))
        yield Figure(
            f"with lookahead / without, at {' '.join(map(str, flags))}",
            speeds.ratio("on", "off"),
            at_least=0.97,
            detail=f"tok/s: {speeds.describe()}",
        )


@benchmark
def mirror(setup: Setup) -> Iterator[Figure]:
    copy = shutil.copytree(setup.model, setup.scratch / "copy")
    os.sync()

    def speed(*flags: object) -> float:
        stats = score(setup, token_ids(4), "--cap", 0, "--disk-limit", 100, *flags)
        return float(stats["decode_tok_s"])

    # The limit sets the pace, so one round is steady.
    speeds = replace(setup, rounds=1).alternate(one=speed, two=lambda: speed("--mirror", copy))
    yield Figure(
        "two copies at 100 MB/s each / one, at --cap 0",
        speeds.ratio("two", "one"),
        at_least=1.6,
        detail=f"{speeds.median('two'):.3g} and {speeds.median('one'):.3g} tok/s",
    )


@contextmanager
def image_of(*programs: Path) -> Iterator[str]:
    """A Docker image of these programs and their libraries, so that nothing is pulled."""
    if not shutil.which("docker") or subprocess.call(["docker", "ps"], stdout=subprocess.DEVNULL):
        raise Unavailable("it needs Docker")
    linked = subprocess.check_output(["ldd", *programs], text=True)
    files = {*map(str, programs), *re.findall(r"(/\S+) \(", linked)}
    archive = subprocess.check_output(["tar", "-chP", "--hard-dereference", *files])
    image = subprocess.check_output(["docker", "import", "-"], input=archive).decode().strip()
    try:
        yield image
    finally:
        subprocess.run(["docker", "rmi", image], check=False, stdout=subprocess.DEVNULL)


@benchmark
def container(setup: Setup) -> Iterator[Figure]:
    peer, gguf, tokens = setup.file("llama-bench"), setup.file("gguf"), 32
    with image_of(setup.coli, peer) as image:

        def run(weights: Path, command: list[str]) -> Any:
            forget(weights)
            limits = [f"--{flag}={CONTAINER_BYTES}" for flag in ("memory", "memory-swap")]
            mount = f"--volume={weights}:{weights}:ro"
            return output_of(
                ["docker", "run", "--rm", "--network=none", *limits, mount, image, *command]
            )

        def ours() -> float:
            job = ["--prompt-tokens", 0, "--ngen", tokens, "--json"]
            result = run(setup.model, setup.command("bench", "speed", *job))
            return float(result["stats"]["decode_tok_s"])

        def theirs() -> float:
            job = ["-p", 0, "-n", tokens, "-r", 1, "-t", setup.threads, "-o", "json"]
            # Repacked weights cannot be paged out, so with them it is killed at the limit.
            job += ["--repack", 0]
            return float(run(gguf, [*map(str, [peer, "-m", gguf, *job])])[0]["avg_ts"])

        speeds = setup.alternate(coli=ours, llama=theirs)
    yield Figure(
        "decode in a 450 MB container, coli / llama.cpp",
        speeds.ratio("coli", "llama"),
        at_least=2,
        detail=f"tok/s: {speeds.describe()}",
    )
