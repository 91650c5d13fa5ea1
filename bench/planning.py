"""`coli plan` against measurement, and the speeds of quantising and of a later start."""

import os
import shutil
import subprocess
from collections.abc import Iterator

from harness import GRANITE, Figure, Setup, benchmark, forget, output_of, seconds

TOLERANCE = 0.25


def compare(setup: Setup, what: str, tokens: int, *flags: object) -> Figure:
    # A trained router sends random tokens to fewer experts than it does text.
    speed = setup.decode if "--shape" in flags else setup.reply
    rounds = setup.alternate(
        measured=lambda: speed(*flags, tokens=tokens),
        predicted=lambda: float(setup.result("plan", *flags)["decode_tok_s"]["expected"]),
    )
    error = abs(rounds.ratio("predicted", "measured") - 1)
    return Figure(f"{what}: error", error, at_most=TOLERANCE, detail=rounds.describe())


@benchmark
def granite(setup: Setup) -> Iterator[Figure]:
    yield compare(setup, "resident", 128)
    yield compare(setup, "a quarter cached, 300 MB/s", 32, "--cap", 8, "--disk-limit", 300)


def shape(setup: Setup, name: str, layers: int = 4) -> Iterator[Figure]:
    flags = ("--shape", name, "--shape-layers", layers, "--shape-experts", 32)
    yield compare(setup, "resident", 16, *flags)
    yield compare(setup, "a quarter cached, 500 MB/s", 6, *flags, "--cap", 8, "--disk-limit", 500)


@benchmark
def glm(setup: Setup) -> Iterator[Figure]:
    yield from shape(setup, "glm-5.2")


@benchmark
def kimi(setup: Setup) -> Iterator[Figure]:
    yield from shape(setup, "kimi-k3", layers=2)


@benchmark
def deepseek(setup: Setup) -> Iterator[Figure]:
    yield from shape(setup, "deepseek-v4-flash")


@benchmark
def qwen(setup: Setup) -> Iterator[Figure]:
    yield from shape(setup, "qwen3.6")


@benchmark
def quantising(setup: Setup) -> Iterator[Figure]:
    out = setup.scratch / "converted"
    source = output_of([str(setup.coli), "info", "--json", GRANITE])["file_bytes"]

    def per_core() -> float:
        shutil.rmtree(out, ignore_errors=True)
        before = os.times()
        command = [str(setup.coli), "convert", "--repo", GRANITE, "--model", str(out)]
        subprocess.run(command, capture_output=True, check=True)
        after = os.times()
        return float(source / 1e6 / (sum(after[2:4]) - sum(before[2:4])))

    rounds = setup.alternate(speed=per_core)
    what = "MB of BF16 to int4 in a second of processor time"
    yield Figure(what, rounds.median("speed"), 150, detail=rounds.describe())


@benchmark
def later_start(setup: Setup) -> Iterator[Figure]:
    """The dense part of Kimi K3's shape, from the container that --quant has left."""
    flags = ("--shape", "kimi-k3", "--shape-layers", 2, "--shape-experts", 16, "--quant", "int4")
    setup.decode(*flags, tokens=1)
    [container] = (setup.scratch / "state/converted").iterdir()
    [model] = (setup.scratch / "state/shapes").iterdir()
    size = sum(path.stat().st_size for path in container.iterdir())
    tokens = setup.scratch / "tokens.json"
    tokens.write_text("[0]")

    def start() -> float:
        forget(container)
        command = ("score", "--tokens", tokens, "--model", model, "--quant", "int4", "--cap", 0)
        results = []
        whole = seconds(lambda: results.append(setup.result(*command)))
        return float(size / 1e6 / (whole - sum(results[0]["stats"]["seconds"].values())))

    def disk() -> float:
        command = [str(setup.coli), "bench", "disk", "--json", "--model", str(model)]
        return float(output_of([*command, "--seconds", "2"])["direct_mb_s"])

    rounds = setup.alternate(start=start, disk=disk)
    yield Figure(
        "share of the disk's speed", rounds.ratio("start", "disk"), 0.7, detail=rounds.describe()
    )
