"""Measures every speed target on an idle machine, and prints a Markdown table."""

import argparse
import importlib
import subprocess
import tempfile
from pathlib import Path

from harness import BENCHMARKS, GRANITE, Setup, Unavailable

FILES = {
    "ik-llama-bench": "ik_llama.cpp's llama-bench",
    "llama-bench": "llama.cpp's llama-bench",
    "gguf": "Granite in Q4_0, for the peers",
    "tokens": "a JSON list of 4,096 of Granite's token ids from English text",
    "logprobs": "a JSON list of a reference's log-probabilities for those ids, from the second on",
}


def absolute(text: str) -> Path:
    return Path(text).absolute()


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coli", type=absolute, default="target/release/coli")
    parser.add_argument("--model", type=absolute, help="int4 Granite [default: converted afresh]")
    parser.add_argument("--only", nargs="+", default=[""], help="beginnings of benchmarks' names")
    parser.add_argument("--list", action="store_true", help="name the benchmarks and stop")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--scratch", default="/var/tmp", help="a folder on the disk to measure")
    for flag, meaning in FILES.items():
        parser.add_argument(f"--{flag}", dest=flag, metavar="FILE", type=absolute, help=meaning)
    return parser.parse_args()


def report(name: str, setup: Setup) -> None:
    try:
        for figure in BENCHMARKS[name](setup):
            cells = [name, figure.what, f"{figure.value:.4g}", figure.target(), figure.detail]
            print("|", " | ".join(cells), "|", flush=True)
    except Unavailable as reason:
        print(f"| {name} | not run: {reason} | | | |", flush=True)


def main() -> None:
    args = arguments()
    for file in sorted(Path(__file__).parent.glob("*.py")):
        importlib.import_module(file.stem)
    names = [name for name in BENCHMARKS if name.startswith(tuple(args.only))]
    if not names:
        raise SystemExit("no benchmark's name begins so; --list names them")
    if args.list:
        print(*names, sep="\n")
        return
    files = {flag: getattr(args, flag) for flag in FILES}
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        model = args.model or Path(folder, "model")
        if args.model is None:
            subprocess.run([args.coli, "convert", "--repo", GRANITE, "--model", model], check=True)
        print("| Benchmark | Figure | Value | Target | Detail |\n|---|---|---|---|---|")
        for name in names:
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                setup = Setup(args.coli, model, Path(scratch), args.rounds, args.threads, files)
                report(name, setup)


if __name__ == "__main__":
    main()
