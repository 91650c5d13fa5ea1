"""Counts the refusals among real JSON schemas, and validates random replies to the others.

It needs `jsonschema`, and `cargo build --release -p coli-text --example babble`.
"""

import argparse
import collections
import importlib
import json
import re
import subprocess
from decimal import Decimal
from pathlib import Path
from typing import Any


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder of schemas, one in each JSON file")
    parser.add_argument("--babble", default="target/release/examples/babble")
    parser.add_argument("--model", default="tests/fixtures/tiny-chat", help="for its tokenizer")
    parser.add_argument("--purpose", choices=["response", "tool", "strict"], default="response")
    parser.add_argument("--replies", type=int, default=3, help="for each schema")
    parser.add_argument("--every", type=int, default=1, help="take only each nth schema")
    parser.add_argument("--verbose", action="store_true", help="name each file with a fault")
    return parser.parse_args()


def breach(schema_text: str, reply: str) -> str | None:
    """What is wrong with a reply. Decimals keep `multipleOf` exact."""
    validators = importlib.import_module("jsonschema.validators")
    schema = json.loads(schema_text, parse_float=Decimal)
    draft = validators.validator_for(schema)
    validator = draft(schema, format_checker=draft.FORMAT_CHECKER)
    try:
        errors = validator.iter_errors(json.loads(reply, parse_float=Decimal))
        return next((f"{error.validator} at {error.json_path}" for error in errors), None)
    except json.JSONDecodeError as error:
        return f"not JSON: {error}"


def main() -> None:
    args = arguments()
    files = sorted(args.corpus.rglob("*.json"))[:: args.every]
    schemas = [json.dumps(json.loads(file.read_bytes())) for file in files]
    command = [args.babble, args.model, args.purpose, str(args.replies)]
    lines = subprocess.check_output(command, input="\n".join(schemas).encode()).splitlines()
    counts = collections.Counter(schemas=len(files))
    causes = collections.Counter[str]()
    for file, schema, line in zip(files, schemas, lines, strict=True):
        outcome: dict[str, Any] = json.loads(line)
        faults = [("failed on the way", failure) for failure in outcome.get("failures", [])]
        if refusal := outcome.get("refusal"):
            faults.append(("refused", refusal))
            causes[re.sub(r"in property `.*?`, |`.*`|\S*[/#]\S*", "", refusal)[:120]] += 1
        for reply in outcome.get("replies", []):
            counts["replies"] += 1
            try:
                if wrong := breach(schema, reply):
                    faults.append(("broke the schema", f"{wrong}: {reply}"))
            except Exception as error:  # noqa: BLE001 (Python cannot read every schema in use)
                faults.append(("not checked", repr(error)))
        for kind, detail in faults:
            counts[kind] += 1
            if args.verbose:
                print(f"{kind}: {file.relative_to(args.corpus)}: {detail[:400]!r}")
    print(dict(counts), f"refused: {counts['refused'] / len(files):.1%}")
    for cause, count in causes.most_common(12):
        print(f"{count:6} {cause}")


if __name__ == "__main__":
    main()
