"""--draft auto against --draft 0, on greedy replies of Granite and on a synthetic Qwen3.6."""

from collections.abc import Iterator
from functools import partial

from harness import Figure, Setup, benchmark

CODE = """def load_orders(path):
    orders = []
    with open(path) as handle:
        for line in handle:
            name, count, price = line.strip().split(",")
            orders.append({"name": name, "count": int(count), "price": float(price)})
    return orders


def total_by_name(orders):
    totals = {}
    for order in orders:
        amount = order["count"] * order["price"]
        totals[order["name"]] = totals.get(order["name"], 0.0) + amount
    return totals


def report(path):
    for name, amount in sorted(total_by_name(load_orders(path)).items()):
        print(f"{name:20} {amount:10.2f}")
"""
EDIT = f"Rename `amount` to `cost` in this code. Reply with the whole code.\n\n```python\n{CODE}```"
PROSE = "Write a story about a lighthouse keeper who finds a message in a bottle."
TASKS = {"copy and edit": (EDIT, 1.4), "prose": (PROSE, 0.97)}


def compare(setup: Setup, *flags: object) -> Iterator[Figure]:
    def speed(prompt: str, replies: set[str], draft: str) -> float:
        result = setup.result("run", "--temp", 0, "--ngen", 192, "--draft", draft, *flags, prompt)
        replies.add(result["text"])
        return float(result["stats"]["decode_tok_s"])

    for task, (prompt, target) in TASKS.items():
        replies: set[str] = set()
        run = partial(speed, prompt, replies)
        rounds = setup.alternate(auto=partial(run, "auto"), off=partial(run, "0"))
        assert len(replies) == 1, "drafts changed the reply"
        yield Figure(task, rounds.ratio("auto", "off"), target, detail=rounds.describe())


@benchmark
def resident(setup: Setup) -> Iterator[Figure]:
    return compare(setup)


@benchmark
def disk_limited(setup: Setup) -> Iterator[Figure]:
    return compare(setup, "--cap", 8, "--disk-limit", 2000)


@benchmark
def drafter(setup: Setup) -> Iterator[Figure]:
    """Synthetic: random weights in a fifth of Qwen3.6's layers, and guesses that are made to hold."""

    def speed(draft: object, acceptance: float, tokens: int) -> float:
        shape = ("--shape", "qwen3.6", "--shape-layers", 8, "--shape-experts", 32)
        return setup.decode(*shape, "--draft", draft, "--acceptance", acceptance, tokens=tokens)

    rounds = setup.alternate(
        right=partial(speed, "auto", 0.8, 192),
        off=partial(speed, 0, 0, 96),
        wrong=partial(speed, "auto", 0, 192),
    )
    for name, what, target in ("right", "right 80%", 1.3), ("wrong", "always wrong", 0.97):
        detail = rounds.describe(name, "off")
        yield Figure(f"synthetic Qwen3.6, {what}", rounds.ratio(name, "off"), target, detail=detail)
