"""About ten times the usual job: time and memory must grow no faster than the job does."""

import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import Figure, Setup, benchmark, seconds
from processes import serve, token_ids, workers

FIXTURES = Path(__file__).parent.parent / "tests/fixtures"

Cost = tuple[float, int]
"""Seconds, and peak resident bytes."""


def growth(
    what: str, cost: Callable[[int], Cost], small: int, large: int, work: Callable[[int], int] = int
) -> Iterator[Figure]:
    (short, little), (long, much) = cost(small), cost(large)
    yield Figure(
        f"time, {large:,} / {small:,} {what}",
        long / short,
        at_most=round(work(large) / work(small), 1),
        detail=f"{long:.3g} s and {short:.3g} s",
    )
    yield Figure(
        f"peak RSS, {large:,} / {small:,} {what}",
        much / little,
        at_most=round(large / small, 1),
        detail=f"{much / 1e6:.0f} MB and {little / 1e6:.0f} MB",
    )


@benchmark
def long_prompt(setup: Setup) -> Iterator[Figure]:
    """On the two-layer test model, since Granite takes many minutes over 32,000 tokens."""
    for part in "granitemoe", "tiny-chat":
        shutil.copytree(FIXTURES / part, setup.scratch / "tiny", dirs_exist_ok=True)

    def cost(tokens: int) -> Cost:
        with serve(setup, "--model", setup.scratch / "tiny") as server:
            prompt = token_ids(tokens, seed=tokens // 1000, vocabulary=100)
            reply = server.stream("completions", prompt=prompt, max_tokens=1)
            return reply.wait(), server.process.peak_bytes()

    def multiplications(tokens: int) -> int:
        """In one layer: each token meets its weights, and a key and a value of each before it."""
        width, key_width, inner, routed = 96, 48, 64, 2
        weights = width * (2 * width + 2 * key_width + routed * 3 * inner)
        return tokens * weights + tokens * tokens * width

    yield from growth("prompt tokens (synthetic model)", cost, 3200, 32_000, multiplications)


@benchmark
def queue(setup: Setup) -> Iterator[Figure]:
    def cost(requests: int) -> Cost:
        flags = ["--max-running", 4, "--prefix-disk", 0]
        with serve(setup, *flags) as server, ThreadPoolExecutor(requests) as pool:

            def ask(seed: int) -> None:
                server.stream("completions", prompt=token_ids(24, seed), max_tokens=8)

            # This waits for the experts to load.
            server.stream("completions", prompt=token_ids(256, requests), max_tokens=1)
            elapsed = seconds(lambda: list(pool.map(ask, range(requests))))
            return elapsed, server.process.peak_bytes()

    yield from growth("requests at once, four running", cost, 6, 64)


@benchmark
def many_workers(setup: Setup) -> Iterator[Figure]:
    """The same 64 tokens; memory is that of the coordinator and all workers together."""

    def cost(count: int) -> Cost:
        with workers(setup, [["--threads", 1]] * count) as cluster:
            job = ["--prompt-tokens", 0, "--ngen", 64]
            stats = setup.result("bench", "speed", *job, *cluster.flags())["stats"]
            theirs = sum(worker.peak_bytes() for worker in cluster.workers)
            return 64 / stats["decode_tok_s"], stats["peak_rss_bytes"] + theirs

    yield from growth("workers on one machine", cost, 2, 16)
