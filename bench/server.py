"""Measures `coli serve` against `coli run`: python3 bench/server.py COLI MODEL [ROUNDS]"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

TOKENS = 128
LONG_PROMPT_TOKENS = 2000
QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    "Give me a recipe for lentil soup.",
    "Summarise the causes of the French Revolution.",
    "Prove that there are infinitely many primes.",
    "Écris un court poème sur la mer.",
    "How do I plan a week in Japan on a budget?",
    "Explain how vaccines train the immune system.",
]


@dataclass
class Timing:
    """When a request was sent, and when its first and last tokens came."""

    sent: float
    first: float
    last: float


def stream(url: str, body: dict[str, object]) -> Timing:
    body = {"stream": True, "temperature": 0, "ignore_eos": True, **body}
    sent = time.perf_counter()
    with urllib.request.urlopen(url, json.dumps(body).encode()) as response:
        times = [time.perf_counter() for line in response if line.startswith(b"data")]
    # The first event only opens the stream.
    return Timing(sent, times[1], times[-1])


def chat(base: str, question: str) -> Timing:
    messages = [{"role": "user", "content": question}]
    url = f"{base}/v1/chat/completions"
    return stream(url, {"messages": messages, "max_tokens": TOKENS})


def decode_speed(timings: list[Timing]) -> float:
    seconds = max(t.last for t in timings) - min(t.first for t in timings)
    return len(timings) * (TOKENS - 1) / seconds


def run_speed(coli: str, flags: list[str]) -> float:
    command = [coli, "run", *flags, "--json", "--temp", "0", "--ignore-eos"]
    command += ["--ngen", str(TOKENS), QUESTIONS[0]]
    output = subprocess.run(command, capture_output=True, check=True).stdout
    return float(json.loads(output)["stats"]["decode_tok_s"])


def wait_until_ready(server: subprocess.Popen[str]) -> str:
    assert server.stderr
    base = ""
    for line in server.stderr:
        if "listening on http" in line:
            base = line.split()[-1]
        if "ready to serve" in line:
            return base
    raise SystemExit("the server did not start")


def measure(coli: str, flags: list[str], base: str, rounds: int) -> None:
    with ThreadPoolExecutor(len(QUESTIONS)) as pool:

        def crowd() -> list[Timing]:
            return list(pool.map(lambda question: chat(base, question), QUESTIONS))

        # This fills the expert cache and the prefix cache.
        crowd()
        speeds: dict[str, list[float]] = {"run": [], "one": [], "eight": []}
        for _ in range(rounds):
            speeds["run"].append(run_speed(coli, flags))
            speeds["one"].append(decode_speed([chat(base, QUESTIONS[0])]))
            speeds["eight"].append(decode_speed(crowd()))
    for name, values in speeds.items():
        print(f"{name}, tok/s:", *(f"{value:.1f}" for value in values))
    for name, base_name in [("one", "run"), ("eight", "one")]:
        ratios = [a / b for a, b in zip(speeds[name], speeds[base_name], strict=True)]
        print(f"{name} / {base_name}: median {statistics.median(ratios):.3f}")

    prompt = [1000 + index * 7919 % 20000 for index in range(LONG_PROMPT_TOKENS)]
    body: dict[str, object] = {"prompt": prompt, "max_tokens": 1}
    timings = [stream(f"{base}/v1/completions", body) for _ in range(2)]
    cold, warm = (timing.first - timing.sent for timing in timings)
    print(f"first token: {cold:.3f} s, repeated {warm:.3f} s ({warm / cold:.2%})")


def main(coli: str, model: str, rounds: str = "5") -> None:
    with tempfile.TemporaryDirectory() as state:
        flags = ["--model", model, "--threads", "2", "--state-dir", state]
        command = [coli, "serve", "--port", "0", *flags]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                base = wait_until_ready(server)
                assert server.stderr
                # A full pipe would block the server.
                ThreadPoolExecutor(1).submit(server.stderr.read)
                measure(coli, flags, base, int(rounds))
            finally:
                server.terminate()


if __name__ == "__main__":
    main(*sys.argv[1:])
