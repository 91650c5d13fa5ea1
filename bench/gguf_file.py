"""The Granite of --gguf, read in place: against the peers on that same file, and streamed."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from engine import first_token, peer
from harness import Figure, Setup, benchmark


def on_the_file(setup: Setup) -> Setup:
    return replace(setup, model=setup.file("gguf"))


@benchmark
def speed(setup: Setup) -> Iterator[Figure]:
    ours = on_the_file(setup)
    peers = ["llama-bench"] + ["ik-llama-bench"] * (setup.files["ik-llama-bench"] is not None)
    for what, run, test in [
        ("decode", ours.decode, "-p 0 -n 128"),
        ("prefill", ours.prefill, "-p 512 -n 0"),
    ]:
        theirs = {flag: partial(peer, setup, flag, *test.split()) for flag in peers}
        rounds = setup.alternate(coli=run, **theirs)
        ratio = min(rounds.ratio("coli", flag) for flag in peers)
        yield Figure(f"{what} × the faster peer", ratio, detail=rounds.describe())


@benchmark
def streamed(setup: Setup) -> Iterator[Figure]:
    def megabytes_a_second(of: Setup) -> float:
        flags = ("--prompt-tokens", 0, "--ngen", 64, "--cap", 8)
        stats = of.result("bench", "speed", *flags)["stats"]
        return float(stats["bytes_read"] / stats["decode_tokens"] * stats["decode_tok_s"] / 1e6)

    rounds = setup.alternate(
        gguf=partial(megabytes_a_second, on_the_file(setup)),
        container=partial(megabytes_a_second, setup),
    )
    ratio = rounds.ratio("gguf", "container")
    yield Figure("× the container, for each byte read", ratio, 0.85, detail=rounds.describe())


@benchmark
def start(setup: Setup) -> Iterator[Figure]:
    return (replace(figure, at_most=1.5) for figure in first_token(on_the_file(setup)))
