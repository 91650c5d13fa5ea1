"""Servers and workers in the background, for the benchmarks and the system tests."""

import json
import os
import re
import secrets
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import Setup, output_of

PATIENCE_SECONDS = 300

os.environ["COLI_CLUSTER_TOKEN"] = secrets.token_hex(32)


@dataclass(frozen=True)
class Process:
    child: subprocess.Popen[bytes]
    log: Path
    stdout: Path

    def logged(self, pattern: str) -> str:
        """Waits for the log to match, and gives the pattern's group."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (found := re.search(pattern, self.log.read_text())):
            if self.child.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"no {pattern!r} in:\n{self.log.read_text()[-2000:]}")
            time.sleep(0.02)
        return found[1]

    def output(self) -> str:
        """Waits for the process to succeed, and gives what it printed."""
        if self.child.wait(PATIENCE_SECONDS) != 0:
            raise RuntimeError(f"it failed:\n{self.log.read_text()[-2000:]}")
        return self.stdout.read_text()

    def peak_bytes(self) -> int:
        status = Path(f"/proc/{self.child.pid}/status").read_text()
        return 1024 * int(status.split("VmHWM:")[1].split()[0])


@contextmanager
def background(command: list[str], env: Mapping[str, str] | None = None) -> Iterator[Process]:
    with (
        tempfile.NamedTemporaryFile() as log,
        tempfile.NamedTemporaryFile() as out,
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=out, stderr=log, env=env
        ) as child,
    ):
        try:
            yield Process(child, Path(log.name), Path(out.name))
        finally:
            child.kill()


@dataclass(frozen=True)
class Reply:
    """When a request was sent, and when each piece of its answer came."""

    sent: float
    arrivals: list[float]

    def wait(self) -> float:
        return self.arrivals[0] - self.sent


@dataclass(frozen=True)
class Server:
    process: Process
    url: str

    def stream(
        self, route: str, on_piece: Callable[[int], None] = lambda _: None, **fields: object
    ) -> Reply:
        body = {"stream": True, "temperature": 0, "ignore_eos": True, **fields}
        reply = Reply(time.perf_counter(), [])
        with urllib.request.urlopen(f"{self.url}/v1/{route}", json.dumps(body).encode()) as lines:
            for line in lines:
                if not line.startswith(b"data: {"):
                    continue
                (choice,) = json.loads(line.removeprefix(b"data: "))["choices"]
                # Other events only open the stream or keep it alive.
                text = choice["delta"].get("content") if "delta" in choice else choice["text"]
                if text or choice["finish_reason"]:
                    reply.arrivals.append(time.perf_counter())
                    on_piece(len(reply.arrivals))
        return reply


@contextmanager
def serve(setup: Setup, *flags: object) -> Iterator[Server]:
    with background(setup.command("serve", "--port", 0, *flags)) as process:
        url = process.logged(r"listening on (http://\S+)\s")
        process.logged("(ready to serve)")
        yield Server(process, url)


@dataclass(frozen=True)
class Cluster:
    address: str
    workers: list[Process]

    def flags(self) -> list[object]:
        """For a coordinator that leaves the experts to these workers."""
        count = len(self.workers)
        return ["--cluster-listen", self.address, "--min-workers", count, "--no-local-experts"]

    def status(self, setup: Setup) -> Any:
        words = ["cluster", "status", "--json", "--coordinator", self.address]
        return output_of([str(setup.coli), *words])


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def workers(setup: Setup, each: Sequence[Sequence[object]], port: int = 0) -> Iterator[Cluster]:
    """A worker on the model's own folder for each list of flags. They wait for a coordinator."""
    address = f"127.0.0.1:{port or free_port()}"
    with ExitStack() as stack:

        def start(flags: Sequence[object]) -> Process:
            dial = [] if "--coordinator" in flags else ["--coordinator", address]
            return stack.enter_context(background(setup.command("worker", *dial, *flags)))

        yield Cluster(address, [start(flags) for flags in each])


def token_ids(count: int, seed: int = 0, vocabulary: int = 20_000) -> list[int]:
    """A varied prompt that shares no prefix with another seed's."""
    return [10 + (seed + index * 7919) % (vocabulary - 10) for index in range(count)]
