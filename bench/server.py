"""`coli serve` against `coli run`, in a crowd, and with a prompt that it has seen."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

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
        ("eight streams / one", "eight", "one", 2),
    ]:
        detail = f"tok/s: {speeds.describe(name, base)}"
        yield Figure(what, speeds.ratio(name, base), at_least=target, detail=detail)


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
