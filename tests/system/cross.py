"""Cargo for the other platforms, with the Rust that `.ci/install` names in $COLI_CROSS_RUST."""

import os
from pathlib import Path

from support import ROOT, run

ARM = "aarch64-unknown-linux-gnu"
QEMU = ["qemu-aarch64", "-cpu", "max", "-L", "/usr/aarch64-linux-gnu"]
# Optimising these takes longer than it saves on the tiny models that run here.
UNOPTIMISED = ["coli-checkpoint", "coli-device", "coli-image", "derivre", "llguidance"]


def toolchain() -> Path:
    return Path(os.environ["COLI_CROSS_RUST"])


def cargo(command: str, target: str, *words: object, **variables: str) -> str:
    own = {
        "PATH": f"{toolchain() / 'bin'}:{os.environ['PATH']}",
        "CARGO_TARGET_DIR": str(toolchain() / "target"),
        "CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER": "aarch64-linux-gnu-gcc",
        "CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER": " ".join(QEMU),
    }
    plain = [f"--config=profile.dev.package.{name}.opt-level=0" for name in UNOPTIMISED]
    words = ("cargo", command, "--locked", "--target", target, *plain, *words)
    return run(*words, cwd=ROOT, env=os.environ | own | variables)


def built(target: str, name: str) -> Path:
    return toolchain() / "target" / target / "debug" / name
