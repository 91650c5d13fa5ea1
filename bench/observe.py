"""What it costs to be watched: by the dashboard, by Prometheus, and by a collector that is down."""

import os
import shutil
import signal
import socket
import subprocess
import threading
import time
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from unittest.mock import patch

from harness import Figure, Rounds, Setup, Unavailable, benchmark
from processes import Server, serve
from server import QUESTIONS, decode_speed

# Seconds between requests. Prometheus's own default is a minute; the page's are those of main.js.
SCRAPES = {"/metrics": 1.0}
PAGE_POLLS = {"/dashboard/state": 1.0, "/dashboard/experts": 1.0, "/dashboard/routed": 0.3}
BROWSER_START_SECONDS = 5


def speed(server: Server, polls: Mapping[str, float] | None = None) -> float:
    """The decode speed of one reply, while these paths are asked for at their intervals."""
    done = threading.Event()

    def poll(path: str, interval: float) -> None:
        while not done.is_set():
            with urllib.request.urlopen(server.url + path) as response:
                response.read()
            done.wait(interval)

    for arguments in (polls or {}).items():
        threading.Thread(target=poll, args=arguments).start()
    try:
        return decode_speed(server, QUESTIONS[:1])
    finally:
        done.set()


def cost(what: str, speeds: Rounds) -> Figure:
    ratio = speeds.ratio("with", "without")
    return Figure(f"decode, {what} / without", ratio, 0.98, detail=f"tok/s: {speeds.describe()}")


@contextmanager
def chromium(setup: Setup, url: str) -> Iterator[int]:
    """Shows the page, and gives the browser's process group."""
    program = shutil.which("chromium")
    if program is None:
        raise Unavailable("it needs chromium")
    flags = ["--headless", "--no-sandbox", "--remote-debugging-port=0", "--window-size=1280,800"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    command = [program, *flags, f"--user-data-dir={setup.scratch / 'chromium'}", url]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True) as browser:
        try:
            time.sleep(BROWSER_START_SECONDS)
            yield browser.pid
        finally:
            os.killpg(browser.pid, signal.SIGKILL)


@benchmark
def remote_page(setup: Setup) -> Iterator[Figure]:
    """The server's part alone, as when the browser is on another machine."""
    with serve(setup) as server:
        speed(server)
        runs = {
            "without": lambda: speed(server),
            "with": lambda: speed(server, SCRAPES | PAGE_POLLS),
        }
        yield cost("answering a page's requests and scrapes", setup.alternate(**runs))


@benchmark
def local_page(setup: Setup) -> Iterator[Figure]:
    """The browser draws on this machine's cores too. It is frozen for the runs without it."""
    with serve(setup) as server, chromium(setup, server.url) as browser:

        def beside(state: signal.Signals, polls: Mapping[str, float]) -> float:
            os.killpg(browser, state)
            # The page learns that the engine is busy at its next poll, and only then flashes.
            server.stream("completions", prompt="1, 2,", max_tokens=48)
            return speed(server, polls)

        speed(server)
        runs = {
            "without": lambda: beside(signal.SIGSTOP, {}),
            "with": lambda: beside(signal.SIGCONT, SCRAPES),
        }
        yield cost("with the page in Chromium here and scrapes", setup.alternate(**runs))


@benchmark
def dead_collector(setup: Setup) -> Iterator[Figure]:
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{refusing.getsockname()[1]}"
        with (
            serve(setup) as plain,
            patch.dict(os.environ, OTEL_EXPORTER_OTLP_ENDPOINT=endpoint),
            serve(setup) as tracing,
        ):
            runs = {"without": lambda: speed(plain), "with": lambda: speed(tracing)}
            for server in plain, tracing:
                speed(server)
            speeds = setup.alternate(**runs)
            tracing.process.logged("(traces are being dropped)")
    yield cost("tracing to a dead collector", speeds)
