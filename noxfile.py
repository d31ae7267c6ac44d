"""Runs the tests on other releases. Arguments after `--` go to pytest."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import nox

nox.options.sessions = ["tests"]
# The oldest, the newest, and those that frameworks pin.
RELEASES = ["0.16.4", "0.16.9", "0.17.1", "0.17.6", "0.18.4", "0.18.9", "0.19.5", "0.19.9", "0.20.4"]
# The patch numbers that were published for each minor version.
PUBLISHED = {"0.16": range(4, 10), "0.17": range(7), "0.18": range(10), "0.19": range(10), "0.20": range(2, 5)}
EVERY_RELEASE = [f"{minor}.{patch}" for minor, patches in PUBLISHED.items() for patch in patches]
FRAMEWORKS = {"lightning": ["lightning==2.6.6"], "swift": ["ms-swift==4.6.0"], "ray": ["ray==2.61.0"]}
# The oldest accelerate and transformers that are supported, and releases of the others that go with them.
OLDEST_LIBRARIES = [
    "accelerate==1.8.0",
    "transformers==4.49.0",
    "peft==0.15.2",
    "tokenizers==0.21.4",
    "huggingface_hub==0.34.4",
    "datasets==4.0.0",
]
TORCH_RELEASES = [f"2.{minor}" for minor in range(6, 17)]
PYTHONS = {"2.6": "3.10", "2.11": "3.12"}  # The other releases of torch run on the current Python.


def unpack(session: nox.Session, *requirements: str) -> str:
    """Unpacks these releases beside the current environment's packages, and returns their folder."""
    first, release = requirements[0].split("==")
    folder = Path(".nox", f"{first}-{release}").resolve()
    if not (folder / first).is_dir():
        install = ["install", "--quiet", "--no-deps", "--target", str(folder), *requirements]
        session.run(sys.executable, "-m", "uv", "pip", *install, env={"DS_BUILD_OPS": "0"})
    return str(folder)


def pytest_on(session: nox.Session, release: str, *arguments: str, beside: str | None = None) -> None:
    folders = [unpack(session, f"deepspeed=={release}"), beside, os.environ.get("PYTHONPATH")]
    path = os.pathsep.join(filter(None, folders))
    session.run(sys.executable, "-m", "pytest", *arguments, *session.posargs, env={"PYTHONPATH": path})


@nox.session(python=False)
@nox.parametrize("release", RELEASES, ids=RELEASES)
def tests(session: nox.Session, release: str) -> None:
    """The tests on one DeepSpeed release."""
    pytest_on(session, release)


@nox.session(python=False)
@nox.parametrize("release", EVERY_RELEASE, ids=EVERY_RELEASE)
def releases(session: nox.Session, release: str) -> None:
    """Trains a few steps on every supported release."""
    pytest_on(session, release, "-q", "tests/integration/test_releases.py")


@nox.session(python=False)
def oldest_libraries(session: nox.Session) -> None:
    """Scripts for accelerate and the Trainer on the oldest releases of both, with the DeepSpeed that most users pin."""
    files = ["tests/integration/test_accelerate.py", "tests/integration/test_trainer.py"]
    session.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # The newer huggingface_hub has a plugin that this one lacks.
    pytest_on(session, "0.18.4", "-q", "-k", "not diffusers", *files, beside=unpack(session, *OLDEST_LIBRARIES))


def find_python(session: nox.Session, version: str) -> str:
    """Prefers the one on the PATH, and otherwise has micromamba fetch conda-forge's."""
    name = f"python{version}"
    found = shutil.which(name)
    # pyenv puts a stub on the PATH for each version that it has, and the stub fails unless that version is selected.
    if found and subprocess.run([found, "--version"], capture_output=True).returncode == 0:
        return found
    prefix = session.cache_dir.resolve() / name
    if not (prefix / "bin" / name).exists():
        if not shutil.which("micromamba"):
            session.error(f"This session needs {name} or micromamba on the PATH.")
        channel = ["--override-channels", "--channel", "conda-forge"]
        session.run("micromamba", "create", "--yes", "--quiet", "--prefix", prefix, *channel, f"python={version}")
    return str(prefix / "bin" / name)


@nox.session(python=False)
@nox.parametrize("release", TORCH_RELEASES, ids=TORCH_RELEASES)
def torch(session: nox.Session, release: str) -> None:
    """A test of each feature on one torch release, in an environment that later runs use again."""
    folder = session.cache_dir.resolve().parent / f"torch-{release}"
    python, uv = folder / "bin" / "python", [sys.executable, "-m", "uv"]
    # nox would make the environment before this function could find it a Python.
    if not python.exists():
        base = find_python(session, PYTHONS[release]) if release in PYTHONS else sys.executable
        session.run(*uv, "venv", "--quiet", "--clear", "--python", base, folder)
    packages = ["-e", ".", f"torch=={release}.*", f"deepspeed=={RELEASES[-1]}"]
    for_tests = ["accelerate", "hypothesis", "pip", "pytest", "setuptools", "transformers"]
    session.run(*uv, "pip", "install", "--quiet", "--python", python, *packages, *for_tests, env={"DS_BUILD_OPS": "0"})
    session.run(python, "-m", "pytest", *(session.posargs or ["--all", "-m", "feature"]))


@nox.session(venv_backend="uv")
def newest(session: nox.Session) -> None:
    """What a new user gets today: the newest of everything, with nothing pinned."""
    session.install("-e", ".[dev,libraries]", "mpich", "pip", "setuptools", env={"DS_BUILD_OPS": "0"})
    session.install("--no-deps", "diffsynth")
    session.run("zero3-ckpt", "check")
    session.run("python", "-m", "pytest", *session.posargs)


@nox.session(venv_backend="uv")
@nox.parametrize("name", list(FRAMEWORKS), ids=list(FRAMEWORKS))
def frameworks(session: nox.Session, name: str) -> None:
    """One recipe of docs/recipes.md, stock and patched, in an environment of its own."""
    session.install(".", "torch==2.13.0", "hypothesis", "pytest", *FRAMEWORKS[name], env={"DS_BUILD_OPS": "0"})
    session.run("python", "-m", "pytest", f"tests/frameworks/recipes.py::test_{name}", *session.posargs)
