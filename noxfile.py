"""`nox` runs the tests on each supported DeepSpeed release. Arguments after `--` go to pytest.

The releases share the current environment's torch and libraries, and each is unpacked into a folder of its own.
"""

import os
import sys
from pathlib import Path

import nox

RELEASES = ["0.16.4", "0.16.9", "0.17.6", "0.18.9", "0.19.9", "0.20.3"]


@nox.session(python=False)
@nox.parametrize("release", RELEASES, ids=RELEASES)
def tests(session: nox.Session, release: str) -> None:
    folder = Path(".nox", f"deepspeed-{release}").resolve()
    if not (folder / "deepspeed").is_dir():
        install = ["install", "--quiet", "--no-deps", "--target", str(folder), f"deepspeed=={release}"]
        session.run(sys.executable, "-m", "pip", *install, env={"DS_BUILD_OPS": "0"})
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    session.run(sys.executable, "-m", "pytest", *session.posargs, env={"PYTHONPATH": path})
