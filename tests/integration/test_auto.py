"""ZERO3_CKPT_AUTO, with the package installed outside the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

import zero3_ckpt
from tests.support import commands
from tests.support.commands import ROOT, TWO_RANKS
from tests.support.ranks import slow

PROBE = "import deepspeed, zero3_ckpt; print('found', zero3_ckpt.__file__, zero3_ckpt.is_installed())"


def install(folder, way):
    """Makes an environment that has only this package, and borrows the rest from the current one."""
    source, home = folder / "source", folder / "environment"
    for name in ("zero3_ckpt", "launch", "examples", "ds_configs"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Snapshot"]):
        subprocess.run(["git", *identity, *words], cwd=source, check=True)
    venv.create(home, symlinks=True)
    site, python = next(home.glob("lib/*/site-packages")), home / "bin/python"
    # This name sorts last, so the other packages are not yet on the path when the package's own .pth file is read.
    (site / "zz_borrowed.pth").write_text("\n".join(path for path in sys.path if path and path != str(ROOT)))
    pip, wanted = [python, "-m", "pip"], [f"git+{source.as_uri()}"] if way == "git" else ["-e", source]
    options = ["--no-deps", "--no-build-isolation"]
    if way == "wheel":
        subprocess.run([*pip, "wheel", "-q", *options, "-w", folder, source], check=True)
        wanted = list(folder.glob("*.whl"))
    subprocess.run([*pip, "install", "-q", "--ignore-installed", *options, *wanted], check=True, cwd=folder)
    if way != "editable":
        shutil.rmtree(source / "zero3_ckpt")
    launcher = "#!/bin/sh\nexec python -c 'from deepspeed.launcher.runner import main; main()' \"$@\"\n"
    (home / "bin/deepspeed").write_text(launcher)
    (home / "bin/deepspeed").chmod(0o755)

    def run(*words, **variables):
        path = f"{home / 'bin'}:{sysconfig.get_path('scripts')}:/usr/bin:/bin"
        return commands.command("env", "-u", "PYTHONPATH", f"PATH={path}", *words, cwd=source, **variables)

    return run


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return install(tmp_path_factory.mktemp("git"), "git")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"ZERO3_CKPT_AUTO": "1"}, "/site-packages/zero3_ckpt/__init__.py True"),
        *slow(({"ZERO3_CKPT_AUTO": "1", "ZERO3_CKPT": "0"}, "py False"), ({"ZERO3_CKPT_AUTO": "0"}, "py False")),
        *slow(({"ZERO3_CKPT_AUTO": "maybe"}, "ZERO3_CKPT_AUTO='maybe' is neither on nor off")),
    ],
)
def test_the_variable_decides(installed, variables, expected):
    assert expected in installed("python", "-c", PROBE, **variables)[1]


@pytest.mark.parametrize(("value", "expected"), [("", "[]"), ("1", "['zero3_ckpt']")])
def test_what_start_up_imports(installed, value, expected):
    source = "import sys; print([name for name in ('zero3_ckpt', 'wrapt', 'torch') if name in sys.modules])"
    assert installed("python", "-c", source, ZERO3_CKPT_AUTO=value) == (0, expected + "\n")


@pytest.mark.parametrize("first", ["zero3_ckpt.install()", *slow("import zero3_ckpt.patch", "zero3_ckpt.check_ranks")])
def test_a_script_that_uses_the_package_itself_is_patched_once(installed, first):
    callbacks = "zero3_ckpt._engine.constructors._callbacks"
    source = f"import zero3_ckpt\n{first}\nprint([callback.__name__ for callback in {callbacks}])"
    assert "['attach', 'observe']" in installed("python", "-c", source, ZERO3_CKPT_AUTO="1")[1]


@pytest.mark.slow
def test_the_other_variables_work_with_it(installed, tmp_path):
    variables = {"ZERO3_CKPT_AUTO": "1", "SCRIPT": str(ROOT / "tests/support/foreign_job.py"), **TWO_RANKS}
    more = {"ZERO3_CKPT_UNEVEN_RANKS": "1", "ZERO3_CKPT_WATCH": str(tmp_path / "reports")}
    code, output = installed("launch/deepspeed.sh", "diverge", **variables, **more)
    assert code == 0 and zero3_ckpt.Report.load(tmp_path / "reports/rank1.json").steps == 2, output
    code, output = installed("launch/deepspeed.sh", "diverge", **variables, ZERO3_CKPT_CHECK_RANKS="30")
    assert code != 0 and "rank 1 is about to gather blocks.1" in output, output


@pytest.mark.parametrize("way", slow("git", "wheel", "editable"))
def test_each_way_of_installing_honours_the_variable_and_runs_the_demo(way, tmp_path):
    run = install(tmp_path, way)
    assert "__init__.py True" in run("python", "-c", PROBE, ZERO3_CKPT_AUTO="1")[1]
    assert "__init__.py True" in run("zero3-ckpt", "run", "python", "-c", PROBE)[1]
    if way != "editable":
        code, output = run("python", "examples/demo.py", timeout=600)
        assert code == 0 and "crashes in backward" in output and output.count("patched") == 2, output
