"""Workers on loopback: the cost of a hop, what more of them add, and what losing one costs."""

import math
import signal
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise, product
from queue import SimpleQueue

from harness import Figure, Setup, benchmark
from processes import free_port, serve, token_ids, workers

TRANSPORTS = ["grpc", "quic"]
LAYERS, WIDTH, EXPERTS_PER_TOKEN = 24, 1024, 8


def decode(setup: Setup, each: Sequence[Sequence[object]], tokens: int, port: int = 0) -> float:
    with workers(setup, each, port) as cluster:
        return setup.decode(*cluster.flags(), "--replicas", 2, tokens=tokens)


@benchmark
def one_worker(setup: Setup) -> Iterator[Figure]:
    runs = {name: partial(decode, setup, [["--transport", name]], 128) for name in TRANSPORTS}
    speeds = setup.alternate(alone=setup.decode, **runs)
    for name in TRANSPORTS:
        hop = 1e6 * (1 / speeds.median(name) - 1 / speeds.median("alone")) / LAYERS
        yield Figure(
            f"decode with one worker over {name} / alone",
            speeds.ratio(name, "alone"),
            at_least=0.8,
            detail=f"{hop:.0f} µs a layer; tok/s: {speeds.describe('alone', name)}",
        )


@benchmark
def slow_disks(setup: Setup) -> Iterator[Figure]:
    def worker(limit: int) -> list[object]:
        return ["--disk-limit", limit, "--cap", 3, "--threads", 1]

    four = [worker(100)] * 4
    # The limit sets the pace, so one round is steady.
    speeds = replace(setup, rounds=1).alternate(
        one=lambda: decode(setup, four[:1], 24),
        four=lambda: decode(setup, four, 24),
        five=lambda: decode(setup, [*four, worker(20)], 24),
    )
    for what, name, base, target in [
        ("four workers at 100 MB/s and --cap 3 / one", "four", "one", 3.5),
        ("with a fifth at 20 MB/s / four", "five", "four", 0.95),
    ]:
        detail = f"{speeds.median(name):.3g} and {speeds.median(base):.3g} tok/s"
        yield Figure(what, speeds.ratio(name, base), at_least=target, detail=detail)


@dataclass
class Wire:
    """One direction of a link that several connections share."""

    delay: float
    rate: float
    """Bytes a second."""
    free_at: float = 0
    lock: threading.Lock = field(default_factory=threading.Lock)

    def arrival(self, size: int) -> float:
        with self.lock:
            self.free_at = max(self.free_at, time.monotonic()) + size / self.rate
            return self.free_at + self.delay


def relay(source: socket.socket, sink: socket.socket, wire: Wire) -> None:
    """Copies one direction of a connection, each piece when the wire would deliver it."""
    pieces: SimpleQueue[tuple[float, bytes]] = SimpleQueue()

    def receive() -> None:
        with suppress(OSError):
            while piece := source.recv(1 << 16):
                pieces.put((wire.arrival(len(piece)), piece))
        pieces.put((0, b""))

    def send() -> None:
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for due, piece in iter(pieces.get, (0, b"")):
                time.sleep(max(0, due - time.monotonic()))
                sink.sendall(piece)
            sink.shutdown(socket.SHUT_WR)

    for half in receive, send:
        threading.Thread(target=half, daemon=True).start()


@contextmanager
def detour(port: int, round_trip: float, rate: float = math.inf) -> Iterator[str]:
    """An address that leads to a local TCP port the long way round."""
    inward, outward = Wire(round_trip / 2, rate), Wire(round_trip / 2, rate)
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def accept() -> None:
            with suppress(OSError):
                while near := listener.accept()[0]:
                    with suppress(ConnectionRefusedError):
                        far = socket.create_connection(("127.0.0.1", port))
                        relay(near, far, inward)
                        relay(far, near, outward)
                    del near

        threading.Thread(target=accept, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"


@benchmark
def distant_worker(setup: Setup) -> Iterator[Figure]:
    port, near = free_port(), [["--threads", "1"]] * 4
    with detour(port, 0.020) as address:
        far = ["--threads", "1", "--transport", "grpc", "--coordinator", address]
        speeds = setup.alternate(
            four=lambda: decode(setup, near, 96, port),
            five=lambda: decode(setup, [*near, far], 96, port),
        )
    yield Figure(
        "four resident workers and a fifth 20 ms away / four",
        speeds.ratio("five", "four"),
        at_least=0.95,
        detail=f"tok/s: {speeds.describe()}",
    )


def pause(setup: Setup, transport: str, fault: signal.Signals, phase: str) -> float:
    """The delay when the only worker fails, and the coordinator's disk has to take over."""
    with (
        workers(setup, [["--transport", transport]]) as cluster,
        serve(setup, *cluster.flags(), "--prefix-disk", 0, "--draft", 0) as server,
    ):
        strike = partial(cluster.workers[0].child.send_signal, fault)
        if phase == "decode":
            reply = server.stream(
                "completions",
                lambda pieces: strike() if pieces == 4 else None,
                prompt="Once upon a time",
                max_tokens=16,
            )
            return max(later - earlier for earlier, later in pairwise(reply.arrivals))
        usual = server.stream("completions", prompt=token_ids(256), max_tokens=1).wait()
        threading.Timer(usual / 3, strike).start()
        return server.stream("completions", prompt=token_ids(256, 1), max_tokens=1).wait() - usual


@benchmark
def failover(setup: Setup) -> Iterator[Figure]:
    for fault, phase in product([signal.SIGKILL, signal.SIGSTOP], ["prefill", "decode"]):
        pauses = {name: pause(setup, name, fault, phase) for name in TRANSPORTS}
        yield Figure(
            f"pause after {fault.name} in {phase}, s",
            max(pauses.values()),
            at_most=3,
            detail=", ".join(f"{name} {seconds:.2f}" for name, seconds in pauses.items()),
        )


@benchmark
def wire(setup: Setup) -> Iterator[Figure]:
    tokens = 256
    with workers(setup, [[]]) as cluster, serve(setup, *cluster.flags()) as server:
        server.stream("completions", prompt=token_ids(tokens), max_tokens=1)
        (worker,) = cluster.status(setup)["workers"]
    values = tokens * LAYERS * WIDTH
    yield Figure("bytes sent for an input value", worker["sent_bytes"] / values)
    received = worker["received_bytes"] / (values * EXPERTS_PER_TOKEN)
    yield Figure("bytes received for an output value", received)
