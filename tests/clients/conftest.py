"""Each client runs in a process of its own, which starts once. The float folders are made once."""

import contextlib
import json
import os
import select
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
PATIENCE = 300  # seconds for one reply


@contextlib.contextmanager
def started(*command):
    """Yield a function that calls one of the process's own by name."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(command, cwd=HERE.parents[1], env=env, **pipes) as process:

        def call(name, *arguments):
            print(json.dumps([name, arguments], default=str), file=process.stdin, flush=True)
            assert select.select([process.stdout], [], [], PATIENCE)[0], f"{name} took too long."
            line = process.stdout.readline()
            assert line, f"{command[-1]} ended with status {process.wait()}."
            reply = json.loads(line)
            if "error" in reply:
                pytest.fail(reply["error"], pytrace=False)
            return reply["value"]

        try:
            yield call
        finally:
            process.kill()


def in_own_python(client):
    variable = f"QWRIGHT_{client.upper()}_PYTHON"
    if not os.environ.get(variable):
        needs = f"tests/clients/requirements-{client}.txt"
        pytest.fail(f"Set {variable} to a Python that has {needs} installed.", pytrace=False)
    return started(Path(os.environ[variable]).absolute(), "-m", f"tests.clients.with_{client}")


@pytest.fixture(scope="session")
def optimum():
    with in_own_python("optimum") as call:
        yield call


@pytest.fixture(scope="session")
def genai():
    with in_own_python("genai") as call:
        yield call


@pytest.fixture(scope="session")
def transformers_js():
    if not (HERE / "node_modules").exists():
        pytest.fail("Run `npm ci --prefix tests/clients`.", pytrace=False)
    with started("node", HERE / "with_transformers.js") as call:
        yield call


def exported(client, name, tmp_path_factory):
    folder = tmp_path_factory.mktemp(name) / name
    client(f"export_{name}", folder)
    return folder


@pytest.fixture(scope="session")
def t5(optimum, tmp_path_factory):
    return exported(optimum, "t5", tmp_path_factory)


@pytest.fixture(scope="session")
def gpt2(optimum, tmp_path_factory):
    return exported(optimum, "gpt2", tmp_path_factory)


@pytest.fixture(scope="session")
def bert(optimum, tmp_path_factory):
    return exported(optimum, "bert", tmp_path_factory)


@pytest.fixture(scope="session")
def llama(genai, tmp_path_factory):
    return exported(genai, "llama", tmp_path_factory)
