"""`coli serve` against `coli run`, through each API, in a crowd, and with a prompt that it has seen."""

import json
import re
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from harness import Figure, Setup, benchmark
from processes import Server, serve, token_ids

TOKENS = 96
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


def decode_speed(server: Server, questions: list[str]) -> float:
    """The total of these questions, asked at once."""

    def arrivals(question: str) -> list[float]:
        messages = [{"role": "user", "content": question}]
        return server.stream("chat/completions", messages=messages, max_tokens=TOKENS).arrivals

    with ThreadPoolExecutor(len(questions)) as pool:
        times = [time for reply in pool.map(arrivals, questions) for time in reply]
    return len(questions) * (TOKENS - 1) / (max(times) - min(times))


@benchmark
def streams(setup: Setup) -> Iterator[Figure]:
    def run() -> float:
        result = setup.result("run", "--temp", 0, "--ignore-eos", "--ngen", TOKENS, QUESTIONS[0])
        return float(result["stats"]["decode_tok_s"])

    with serve(setup) as server:
        # This fills the expert cache and the prefix cache.
        decode_speed(server, QUESTIONS)
        speeds = setup.alternate(
            run=run,
            one=lambda: decode_speed(server, QUESTIONS[:1]),
            eight=lambda: decode_speed(server, QUESTIONS),
        )
    for what, name, base, target in [
        ("one stream over HTTP / coli run", "one", "run", 0.97),
        ("eight streams / one", "eight", "one", 2.5),
    ]:
        detail = f"tok/s: {speeds.describe(name, base)}"
        yield Figure(what, speeds.ratio(name, base), at_least=target, detail=detail)


@benchmark
def apis(setup: Setup) -> Iterator[Figure]:
    """Both sides are the engine's own figure, while a client on this machine parses each piece."""
    tokens, question = 64, QUESTIONS[0]
    routes = {
        "chat": "v1/chat/completions",
        "responses": "v1/responses",
        "anthropic": "v1/messages",
        "ollama": "api/chat",
    }
    body = {"messages": [{"role": "user", "content": question}], "input": question}
    settings = {"stream": True, "temperature": 0, "ignore_eos": True, "max_tokens": tokens}

    def streamed(server: Server, route: str) -> float:
        sent = json.dumps({**body, **settings}).encode()
        with urllib.request.urlopen(f"{server.url}/{route}", sent) as lines:
            for line in lines:
                if (data := line.removeprefix(b"data: ")).startswith(b"{"):
                    json.loads(data)
        return float(re.findall(r"at (\S+) tok/s", server.process.log.read_text())[-1])

    with serve(setup, "--draft", 0) as server:
        streamed(server, routes["chat"])
        speeds = setup.alternate(
            run=partial(setup.reply, tokens=tokens),
            **{name: partial(streamed, server, route) for name, route in routes.items()},
        )
    for name, route in routes.items():
        what, detail = f"streaming /{route} / coli run", f"tok/s: {speeds.describe(name, 'run')}"
        yield Figure(what, speeds.ratio(name, "run"), at_least=0.97, detail=detail)


@benchmark
def repeated_prompt(setup: Setup) -> Iterator[Figure]:
    with serve(setup) as server:
        replies = [
            server.stream("completions", prompt=token_ids(2000), max_tokens=1) for _ in range(2)
        ]
    first, again = (reply.wait() for reply in replies)
    yield Figure(
        "first token of a 2,000-token prompt, repeated / new",
        again / first,
        at_most=0.05,
        detail=f"{again:.3f} s and {first:.2f} s",
    )
