"""Dense slices. A compute limit lets processes on one host stand in for several machines."""

import signal
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise, product

from cluster import TRANSPORTS, detour
from harness import Figure, Setup, benchmark
from processes import Cluster, free_port, serve, workers

WORKERS = 4
LIMITED: list[object] = ["--compute-limit", 0.4, "--threads", 1]
GIGABIT = 125e6


def taking_part(cluster: Cluster) -> list[object]:
    count = len(cluster.workers)
    return ["--cluster-listen", cluster.address, "--min-workers", count, "--replicas", 2]


class Runs:
    """Decodes through one set of workers, and keeps the last share of dense bytes that they took."""

    def __init__(self, setup: Setup, flags: Sequence[object], tokens: int) -> None:
        job = ["bench", "speed", "--prompt-tokens", 0, "--ngen", tokens]
        self.result = partial(setup.result, *job, *flags)
        self.share = 0.0

    def auto(self) -> float:
        stats = self.result()["stats"]
        self.share = stats["dense_remote_share"]
        return float(stats["decode_tok_s"])

    def off(self) -> float:
        return float(self.result("--dense-slices", "off")["stats"]["decode_tok_s"])


@benchmark
def limited(setup: Setup) -> Iterator[Figure]:
    described = ["--worker", f"count={WORKERS},link=10,rtt=0.1", "--replicas", 2]
    with workers(setup, [LIMITED] * WORKERS) as cluster:
        runs = Runs(setup, [*LIMITED, *taking_part(cluster)], 24)
        # The limit sets the pace, so one round is steady.
        speeds = replace(setup, rounds=1).alternate(
            alone=lambda: setup.decode(*LIMITED, tokens=6), off=runs.off, auto=runs.auto
        )
    detail = f"{runs.share:.0%} sliced; tok/s: {speeds.describe()}"
    yield Figure("four workers / one machine", speeds.ratio("auto", "alone"), 3, detail=detail)
    yield Figure("with slices / without", speeds.ratio("auto", "off"), 1.6)
    for mode in "auto", "off":
        plan = setup.result("plan", *LIMITED, *described, "--dense-slices", mode)
        predicted = plan["decode_tok_s"]["expected"]
        error = abs(predicted / speeds.median(mode) - 1)
        what = f"error of the plan with --dense-slices {mode}"
        yield Figure(what, error, at_most=0.25, detail=f"{predicted:.3g} tok/s predicted")


def auto_against_off(setup: Setup, what: str, cluster: Cluster, tokens: int) -> Figure:
    runs = Runs(setup, ["--threads", 1, *taking_part(cluster)], tokens)
    speeds = setup.alternate(off=runs.off, auto=runs.auto)
    detail = f"{runs.share:.0%} sliced; tok/s: {speeds.describe()}"
    return Figure(f"auto / off, {what}", speeds.ratio("auto", "off"), 0.97, detail=detail)


@benchmark
def unlimited(setup: Setup) -> Iterator[Figure]:
    with workers(setup, [["--threads", 1]] * WORKERS) as cluster:
        yield auto_against_off(setup, "with no limit", cluster, 128)


@benchmark
def gigabit(setup: Setup) -> Iterator[Figure]:
    port = free_port()
    with (
        detour(port, 0.002, GIGABIT) as address,
        workers(setup, [["--threads", 1, "--coordinator", address]] * WORKERS, port) as cluster,
    ):
        yield auto_against_off(setup, "over gigabit with 1 ms each way", cluster, 128)


def pause(setup: Setup, transport: str, fault: signal.Signals) -> float:
    """The longest time between two tokens, when a worker fails after the second."""
    with (
        workers(setup, [[*LIMITED, "--transport", transport]] * WORKERS) as cluster,
        serve(setup, *LIMITED, *taking_part(cluster), "--prefix-disk", 0, "--draft", 0) as server,
    ):
        if not all(worker["held_slice_bytes"] for worker in cluster.status(setup)["workers"]):
            raise RuntimeError("a worker holds no slices")
        strike = partial(cluster.workers[0].child.send_signal, fault)
        reply = server.stream(
            "completions",
            lambda pieces: strike() if pieces == 2 else None,
            prompt="Once",
            max_tokens=12,
        )
    return max(later - earlier for earlier, later in pairwise(reply.arrivals))


@benchmark
def failover(setup: Setup) -> Iterator[Figure]:
    for fault, transport in product([signal.SIGKILL, signal.SIGSTOP], TRANSPORTS):
        what = f"longest token after {fault.name} over {transport}, s"
        yield Figure(what, pause(setup, transport, fault), at_most=3)
