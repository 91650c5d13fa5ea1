"""What the benchmarks share. A benchmark is a function that takes a Setup and yields Figures."""

import json
import os
import random
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


class Unavailable(Exception):
    """A benchmark needs something that this run was not given."""


@dataclass(frozen=True)
class Setup:
    coli: Path
    model: Path
    """Granite in int4."""
    scratch: Path
    """An empty folder on a real disk, for this benchmark alone."""
    rounds: int
    threads: int
    files: Mapping[str, Path | None]
    """The optional files of the command line, by flag."""

    def file(self, flag: str) -> Path:
        path = self.files[flag]
        if path is None:
            raise Unavailable(f"it needs --{flag}")
        return path

    def command(self, *words: object) -> list[str]:
        """A coli command line. The model, threads and state folder are ours unless it has them."""
        line = [str(self.coli), *map(str, words)]
        defaults = {"--threads": self.threads, "--state-dir": self.scratch / "state"}
        if "--shape" not in line:
            defaults["--model"] = self.model
        for flag, value in defaults.items():
            if flag not in line:
                line += [flag, str(value)]
        return line

    def result(self, *words: object) -> Any:
        """What a coli command prints with --json."""
        return output_of([*self.command(*words), "--json"])

    def decode(self, *flags: object, tokens: int = 128) -> float:
        result = self.result("bench", "speed", "--prompt-tokens", 0, "--ngen", tokens, *flags)
        return float(result["stats"]["decode_tok_s"])

    def reply(self, *flags: object, tokens: int = 128) -> float:
        """The decode speed of a greedy answer to a question."""
        job = ("--temp", 0, "--ignore-eos", "--ngen", tokens, "--draft", 0, "Why is the sky blue?")
        return float(self.result("run", *job, *flags)["stats"]["decode_tok_s"])

    def prefill(self, *flags: object, tokens: int = 512) -> float:
        result = self.result("bench", "speed", "--prompt-tokens", tokens, "--ngen", 0, *flags)
        return float(result["stats"]["prefill_tok_s"])

    def alternate(self, **runs: Callable[[], float]) -> "Rounds":
        """Takes the runs in turn, so that a noisy spell hits all of them alike.

        Each round has its own order, since a process that ends can slow whatever runs soon after.
        """
        draw = random.Random(0)
        orders = [draw.sample(list(runs), len(runs)) for _ in range(self.rounds)]
        rounds = [{name: runs[name]() for name in order} for order in orders]
        return Rounds({name: [each[name] for each in rounds] for name in runs})


@dataclass(frozen=True)
class Rounds:
    values: Mapping[str, list[float]]

    def median(self, name: str) -> float:
        return statistics.median(self.values[name])

    def ratio(self, name: str, base: str) -> float:
        """The median of the ratios within each round."""
        pairs = zip(self.values[name], self.values[base], strict=True)
        return statistics.median(value / other for value, other in pairs)

    def describe(self, *names: str) -> str:
        return ", ".join(
            f"{name} {self.median(name):.4g} ({min(values):.4g} to {max(values):.4g})"
            for name, values in self.values.items()
            if name in names or not names
        )


@dataclass(frozen=True)
class Figure:
    what: str
    value: float
    at_least: float | None = None
    at_most: float | None = None
    detail: str = ""

    def target(self) -> str:
        if self.at_least is not None:
            return f"≥ {self.at_least:g}" + (", missed" if self.value < self.at_least else "")
        if self.at_most is not None:
            return f"≤ {self.at_most:g}" + (", missed" if self.value > self.at_most else "")
        return ""


Benchmark = Callable[[Setup], Iterator[Figure]]
BENCHMARKS: dict[str, Benchmark] = {}


def benchmark(function: Benchmark) -> Benchmark:
    """Lists a function for targets.py, as MODULE.FUNCTION."""
    BENCHMARKS[f"{function.__module__}.{function.__name__}"] = function
    return function


def output_of(command: list[str]) -> Any:
    """Runs a command that prints JSON."""
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
    )
    if done.returncode != 0:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout)


def forget(weights: Path) -> None:
    """Drops a file, or a folder's files, from the page cache."""
    for path in weights.iterdir() if weights.is_dir() else [weights]:
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
