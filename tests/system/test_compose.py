"""The shipped Compose files: the manual's commands on Granite, and workers broken mid-reply.

No image is pulled: the base comes from debootstrap. $COMPOSE is the Compose command.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import threading
import urllib.error
from pathlib import Path

import pytest
import yaml
from processes import free_port
from support import BINARY, ROOT, eventually, fetch, request, run, tiny_model

PROJECT = f"coli-test-{os.getpid()}"
TOKENS = 160
JOB = {"prompt": "Once upon a time", "ignore_eos": True, "temperature": 1, "seed": 7}


def compose_command(file="compose.yaml", project=PROJECT):
    command = shlex.split(os.environ.get("COMPOSE", "docker-compose"))
    settings = ["--env-file", ROOT / "tests/system/empty.env"]
    return [*command, *settings, "-p", project, "-f", ROOT / "deploy" / file]


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Builds the images, and gives the variables that name them."""
    archive = Path(os.environ.get("COLI_CI_TOOLS", tmp_path_factory.getbasetemp())) / "base.tar"
    if not archive.exists():
        base, certificates = tmp_path_factory.mktemp("base"), "/etc/ssl/certs/ca-certificates.crt"
        run("debootstrap", "--variant=minbase", "bookworm", base)
        run("install", "-D", certificates, f"{base}{certificates}")
        unused = ["*.deb", "./usr/share/doc", "./usr/share/locale", "./var/lib/apt/lists"]
        run("tar", "-C", base, *(f"--exclude={name}" for name in unused), "-cf", f"{base}.tar", ".")
        shutil.move(f"{base}.tar", archive)
    base, prebuilt = f"{PROJECT}-base", f"deploy/bin/{PROJECT}"
    arguments = {"BUILDER_IMAGE": base, "RUNTIME_IMAGE": base, "PREBUILT": prebuilt}
    run("docker", "import", archive, base)
    run("install", "-D", "-s", BINARY, ROOT / prebuilt)
    try:
        build = ["docker", "build", "--force-rm", "-f", "deploy/Dockerfile", "."]
        build += [f"--build-arg={name}={value}" for name, value in arguments.items()]
        run(*build, "--target", "build", "-t", f"{PROJECT}-build", cwd=ROOT)
        yield arguments | {"COLI_IMAGE": PROJECT}
    finally:
        (ROOT / prebuilt).unlink()
        subprocess.run(
            ["docker", "rmi", PROJECT, f"{PROJECT}-build", base], check=False, capture_output=True
        )


def test_the_secrets_have_no_defaults():
    bare = {name: value for name, value in os.environ.items() if not name.startswith("COLI_")}
    done = subprocess.run(
        [*compose_command(), "config"], env=bare, check=False, capture_output=True, text=True
    )
    assert "set it in deploy/.env" in done.stderr


@pytest.mark.parametrize("file", ["compose.yaml", "compose.worker.yaml"])
@pytest.mark.parametrize(("card", "way_in"), [("mesa", "devices"), ("nvidia", "deploy")])
def test_a_card_goes_to_one_service_with_its_loader(file, card, way_in):
    names = ["COLI_API_KEY", "COLI_CLUSTER_TOKEN", "COLI_COORDINATOR"]
    variables = os.environ | dict.fromkeys(names, "set") | {"COLI_CARD": card}
    services = yaml.safe_load(run(*compose_command(file), "config", env=variables))["services"]
    (arguments,) = [service["build"]["args"] for service in services.values() if way_in in service]
    assert "libvulkan1" in arguments["PACKAGES"].split()
    # An empty argument would replace the Dockerfile's default.
    dockerfile = (ROOT / "deploy/Dockerfile").read_text()
    for name in ["BUILDER_IMAGE", "RUNTIME_IMAGE"]:
        assert f"ARG {name}={arguments[name]}\n" in dockerfile


def test_the_manuals_commands_answer_with_granite(images, granite, coli):
    section = (ROOT / "docs/deployment.md").read_text().split("## Docker Compose")[1]
    start, rest = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)[:2]
    *ask_and_grow, stop, down = rest.splitlines()
    folder = shutil.copytree(ROOT / "deploy", coli.folder / "deploy")
    address = f"127.0.0.1:{free_port()}"
    settings = images | {
        "COMPOSE_PROJECT_NAME": f"{PROJECT}-manual",
        "COLI_MODELS": str(granite),
        "COLI_MODEL": "/models",
        "COLI_API_ADDRESS": address,
        "COLI_CLUSTER_ADDRESS": "127.0.0.1:",
        # A value with spaces must not trouble the commands that read the file.
        "COLI_SERVE_FLAGS": "--no-local-experts --threads 1 --ngen 8",
    }
    outside = {name: value for name, value in os.environ.items() if not name.startswith("COLI_")}

    def shell(script):
        script = script.replace("docker compose", os.environ.get("COMPOSE", "docker-compose"))
        script = script.replace("127.0.0.1:8000", address).replace("curl", "curl --noproxy '*'")
        return run("sh", "-ec", script, cwd=folder, env=outside)

    # The copy has no sources beside it, so the image is built from the checkout.
    run(*compose_command(), "build", env=os.environ | images | {"COLI_API_KEY": "unused"})
    enter, write_secrets, up = start.splitlines()
    shell(f"cd ..; {enter}; {write_secrets}")
    with (folder / ".env").open("a") as file:
        file.writelines(f"{name}={value}\n" for name, value in settings.items())
    coli.callback(shell, "docker compose logs --no-color --tail 10; docker compose down --volumes")
    shell(up)
    eventually(lambda: fetch(f"http://{address}/ready"))

    reply = json.loads(shell("\n".join(ask_and_grow)))
    assert "sky" in reply["choices"][0]["message"]["content"]
    workers = shell("docker compose ps -q worker").split()
    shell(up)
    assert len(workers) == 3 and shell("docker compose ps -q worker").split() == workers
    shell(stop)
    coordinator = shell("docker compose ps -a -q coordinator").strip()
    assert run("docker", "inspect", "-f", "{{.State.ExitCode}}", coordinator) == "0\n"
    shell(down)


def test_the_build_stage_holds_a_whole_workspace(images, tmp_path):
    docker = ["docker", "run", "--rm", "--network", "none", "-v", f"{tmp_path}:/copy"]
    run(*docker, f"{PROJECT}-build", "cp", "-r", "/src", "/copy")
    run("cargo", "tree", "--locked", "--manifest-path", tmp_path / "src/Cargo.toml")


def test_a_reply_survives_losing_two_workers(images, coli):
    key, model = coli.run("cluster", "token").strip(), tiny_model(coli.folder / "models/tiny")
    run("chmod", "-R", "a+rX", model.parent)
    flags = ["--raw", "--ignore-eos", "--temp", 1, "--seed", 7, "--ngen", TOKENS, JOB["prompt"]]
    expected = coli.json("run", "--model", model, *flags)["text"]
    coli.environment |= images | {
        "COLI_API_KEY": key,
        "COLI_MODEL": "/models/tiny",
        "COLI_MODELS": str(model.parent),
        "COLI_API_ADDRESS": "127.0.0.1:",
        "COLI_CLUSTER_ADDRESS": "127.0.0.1:",
        "COLI_MIN_WORKERS": "2",
        "COLI_REPLICAS": "2",
        "COLI_SERVE_FLAGS": "--no-local-experts --threads 1",
        # Slow disks make the reply last long enough to be interrupted.
        "COLI_WORKER_FLAGS": "--threads 1 --cap 0 --disk-limit 0.25",
    }

    def compose(*words, **which):
        return run(*compose_command(**which), *words, env=coli.environment)

    def lone(*words):
        return compose(*words, file="compose.worker.yaml", project=f"{PROJECT}-lone")

    def ready_workers():
        lines = fetch(f"{url}/metrics", key=key).splitlines()
        return sum(float(one.split()[-1]) for one in lines if one.startswith("coli_worker_ready"))

    def status():
        """The workers by their containers' short ids, after which they are named."""
        return {one["name"][:12]: one for one in coli.json("cluster", "status")["workers"]}

    compose("build", "--force-rm")
    coli.callback(compose, "down", "--volumes", "--timeout", 5)
    coli.callback(lambda: print(compose("logs", "--no-color", "--tail", 10)))
    compose("up", "-d")
    coordinator = compose("ps", "-q", "coordinator").strip()
    url = f"http://{run('docker', 'port', coordinator, 8000).strip()}"
    eventually(lambda: fetch(f"{url}/ready", key=key))
    (short,) = json.loads(fetch(f"{url}/v1/completions", JOB | {"max_tokens": 8}, key))["choices"]
    assert short["text"] and expected.startswith(short["text"])
    with pytest.raises(urllib.error.HTTPError, match="401"):
        fetch(f"{url}/v1/models", key="wrong")
    assert run("docker", "exec", coordinator, "id", "-u").strip() != "0"

    coli.environment["COLI_WORKERS"] = "5"
    compose("up", "-d")
    coli.environment["COLI_COORDINATOR"] = run("docker", "port", coordinator, "9100/tcp").strip()
    coli.callback(lone, "down", "--volumes", "--timeout", 5)
    lone("up", "-d")
    eventually(lambda: ready_workers() == 6)
    workers = [container[:12] for container in compose("ps", "-q", "worker").split()]
    health = ["docker", "inspect", "-f", "{{.State.Health.Status}}", coordinator, *workers]
    eventually(lambda: set(run(*health, lone("ps", "-q").strip()).split()) == {"healthy"})

    pieces = []

    def stream():
        body = JOB | {"max_tokens": TOKENS, "stream": True}
        with request(f"{url}/v1/completions", body, key) as lines:
            for line in lines:
                if line.startswith(b"data: {"):
                    pieces.append(json.loads(line.removeprefix(b"data: "))["choices"][0]["text"])

    def busiest():
        """The scaled worker that does most for the next ten tokens."""
        before, wanted = status(), len(pieces) + 10
        eventually(lambda: len(pieces) >= wanted)
        after = status()
        return max(
            workers, key=lambda one: after[one]["expert_calls"] - before[one]["expert_calls"]
        )

    client = threading.Thread(target=stream, daemon=True)
    client.start()
    eventually(lambda: pieces)
    run("docker", "kill", busiest())
    run("docker", "network", "disconnect", f"{PROJECT}_default", busiest())
    assert len(pieces) < TOKENS - 20, "the reply was all but over before the faults"
    client.join()
    assert "".join(pieces) == expected
    eventually(lambda: ready_workers() == 4)
    lost = [worker for worker in status().values() if worker["state"] != "ready"]
    assert sum(worker["failovers"] for worker in lost) > 0, "neither fault hit a call"
