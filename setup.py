import re
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).parent


class BuildWithStartupFile(build_py):
    """Python reads a .pth file only at the top of site-packages, where package data cannot go."""

    def run(self) -> None:
        super().run()
        top = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.mkpath(top)
        self.copy_file("zero3_ckpt/zero3_ckpt_auto.pth", top)


setup(
    name="zero3_ckpt",
    version=re.search(r'__version__ = "(.+)"', (ROOT / "zero3_ckpt/__init__.py").read_text())[1],
    description="Makes DeepSpeed ZeRO-3 correct and frugal for models that call a block more than once",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    packages=find_packages(include=["zero3_ckpt", "zero3_ckpt.*"]),
    package_data={"zero3_ckpt": ["py.typed", "*.pth"]},
    cmdclass={"build_py": BuildWithStartupFile},
    python_requires=">=3.10",
    install_requires=[
        "deepspeed>=0.16.4,<1",
        "torch>=2.6,<3",
        "filelock>=3.12",
        "hjson",
        "numpy",
        "packaging>=20",
        "psutil",
        "pydantic>=2",
        "typing_extensions",
        "wrapt>=1.14,<3",
    ],
    extras_require={
        "mpi": ["mpi4py>=4"],
        "plot": ["matplotlib>=3.6"],
        "dev": [
            "coverage>=7.10.3",
            "expecttest",
            "hypothesis",
            "matplotlib>=3.6",
            "mpi4py>=4",
            "mypy",
            "nox",
            "pytest",
            "ruff",
            "uv",
        ],
        "libraries": [
            "accelerate",
            "bitsandbytes",
            "came-pytorch",
            "datasets",
            "diffusers",
            "einops",
            "lion-pytorch",
            "peft",
            "prodigyopt",
            "pytorch_optimizer",
            "schedulefree",
            "sentence-transformers",
            "transformers",
            "trl",
        ],
    },
    entry_points={"console_scripts": ["zero3-ckpt = zero3_ckpt.diagnostics._cli:main"]},
)
