"""Resident Granite against its peers, and on a crowded machine."""

import ctypes
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from harness import Figure, Setup, Unavailable, benchmark, output_of

DEPTH = 4096
TOKENS_AT_DEPTH = 64
PR_SET_THP_DISABLE = 41


def peer(setup: Setup, flag: str, *test: object) -> float:
    """Tokens a second in one of llama-bench's tests."""
    command = [setup.file(flag), "-m", setup.file("gguf"), "-t", setup.threads, "-r", 1, *test]
    if flag == "ik-llama-bench":
        command += ["-rtr", 1]
    return float(output_of([*map(str, command), "-o", "json"])[0]["avg_ts"])


def against_peers(
    setup: Setup, ours: Callable[[], float], test: str, over_ik: float, over_llama: float
) -> Iterator[Figure]:
    for name, flag, target in [
        ("ik_llama.cpp", "ik-llama-bench", over_ik),
        ("llama.cpp", "llama-bench", over_llama),
    ]:
        rounds = setup.alternate(coli=ours, peer=partial(peer, setup, flag, *test.split()))
        yield Figure(f"× {name}", rounds.ratio("coli", "peer"), target, detail=rounds.describe())


@benchmark
def decode(setup: Setup) -> Iterator[Figure]:
    return against_peers(setup, setup.decode, "-p 0 -n 128", 1.65, 1.4)


@benchmark
def prefill(setup: Setup) -> Iterator[Figure]:
    return against_peers(setup, setup.prefill, "-p 512 -n 0", 1.8, 2.5)


@benchmark
def depth(setup: Setup) -> Iterator[Figure]:
    test = ("-p", 0, "-n", 0, "-gp", f"{DEPTH},{TOKENS_AT_DEPTH}")
    rounds = setup.alternate(
        coli=lambda: setup.decode("--depth", DEPTH, tokens=TOKENS_AT_DEPTH),
        ik=lambda: peer(setup, "ik-llama-bench", *test),
    )
    yield Figure("× ik_llama.cpp", rounds.ratio("coli", "ik"), 2.6, detail=rounds.describe())


@contextmanager
def busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            os.sched_setaffinity(process.pid, {min(os.sched_getaffinity(0))})
            yield
        finally:
            process.kill()


@benchmark
def crowded(setup: Setup) -> Iterator[Figure]:
    def beside_a_busy_process() -> float:
        with busy_core():
            return setup.decode()

    rounds = setup.alternate(
        idle=setup.decode,
        busy=beside_a_busy_process,
        many=lambda: setup.decode("--threads", 4 * setup.threads),
    )
    yield Figure("a busy core", rounds.ratio("busy", "idle"), 0.5, detail=rounds.describe())
    yield Figure("four threads for each core", rounds.ratio("many", "idle"), 0.8)


@benchmark
def huge_pages(setup: Setup) -> Iterator[Figure]:
    def decode(disabled: bool) -> float:
        # Children inherit the setting.
        if ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, disabled, 0, 0, 0):
            raise Unavailable("the system cannot switch huge pages off")
        return setup.decode()

    rounds = setup.alternate(small=lambda: decode(True), huge=lambda: decode(False))
    yield Figure("decode with / without", rounds.ratio("huge", "small"), detail=rounds.describe())


@benchmark
def first_token(setup: Setup) -> Iterator[Figure]:
    def wait() -> float:
        start = time.perf_counter()
        command = setup.command("run", "--ngen", 4, "Why is the sky blue?")
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
            assert run.stdout and run.stdout.read(1)
            return time.perf_counter() - start

    # This puts the files in the page cache.
    wait()
    rounds = setup.alternate(seconds=wait)
    yield Figure("seconds", rounds.median("seconds"), at_most=1, detail=rounds.describe())
