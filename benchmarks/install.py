"""Install as a user would, and run the README's first example: `python -m benchmarks.install`.

It needs git, a package index, and the Hugging Face hub for the README's model.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
import venv
import zipfile
from pathlib import Path

from tests.docs import stand_ins
from tests.docs.examples import ROOT, commands, examples

COMPILERS = ("cc", "c++", "gcc", "g++", "clang", "cl", "as", "ld", "rustc")
PIP = ("-m", "pip", "--quiet", "--disable-pip-version-check")
PRELUDE = """\
import pickle, sys, fusewright
assert fusewright.__file__.startswith(sys.prefix), fusewright.__file__
globals().update(pickle.load(open("names.pickle", "rb")))
"""


def build_wheel(folder: Path) -> Path:
    """It must hold every file of the package that git tracks, and not just the modules."""
    subprocess.run([sys.executable, *PIP, "wheel", "--no-deps", "-w", folder, ROOT], check=True)
    (wheel,) = folder.glob("*.whl")
    tracked = subprocess.check_output(["git", "ls-files"], cwd=ROOT / "src", text=True).split()
    with zipfile.ZipFile(wheel) as archive:
        if missing := set(tracked) - set(archive.namelist()):
            sys.exit(f"The wheel lacks {sorted(missing)}.")
    data = [Path(name).name for name in tracked if not name.endswith(".py")]
    print(f"The wheel is {wheel.stat().st_size / 1e3:.0f} kB, and holds {', '.join(data)}.")
    return wheel


def try_out(title: str, requirement: str, folder: Path) -> None:
    """In a new environment, whose own programs and git are all that is on the PATH."""
    venv.create(folder / "venv", with_pip=True)
    programs = folder / "venv" / "bin"
    (programs / "git").symlink_to(shutil.which("git") or sys.exit("This needs git."))
    settings = os.environ | {"PATH": str(programs), "FUSEWRIGHT_CACHE": str(folder / "cache")}
    settings.pop("PYTHONPATH", None)
    assert not any(shutil.which(name, path=settings["PATH"]) for name in COMPILERS)

    def run(step: str, program: str, *arguments: str) -> None:
        began = time.perf_counter()
        command = [programs / program, *arguments]
        done = subprocess.run(command, cwd=folder, env=settings, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{title}: {step} FAILED.\n{done.stdout}{done.stderr}")
        print(f"{title}: {step} passed in {time.perf_counter() - began:.0f} s.")

    with contextlib.chdir(folder):
        names = {k: v for k, v in stand_ins.make().items() if k not in ("fw", "np", "model", "b")}
    (folder / "names.pickle").write_bytes(pickle.dumps(names))
    first = {each.language: each.text for each in reversed([*examples(ROOT / "README.md")])}
    run("installing", "python", *PIP, "install", requirement)
    run("the README's first command", "fusewright", *commands(first["sh"])[0][1])
    run("its first Python example", "python", "-c", PRELUDE + first["python"])
    run("a report page", "fusewright", "verify", "model.onnx", "--html", "report.html")


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.install", description=__doc__).parse_args()
    with tempfile.TemporaryDirectory(prefix="fusewright-") as scratch:
        folder = Path(scratch)
        try_out("From the wheel", str(build_wheel(folder)), folder / "wheel")
        try_out("From git", f"git+{ROOT.as_uri()}", folder / "git")


if __name__ == "__main__":
    main()
