"""Runs the Makefile's and the README's install commands, as typed, where pip is the newest.

    python tools/install_test.py          # from the folder: about a minute
    python tools/install_test.py --all    # from a wheel and a git URL too

It needs a package index. Each command gets a new environment. To save gigabytes, that environment
is told that it has this one's packages already, but for Catalyst, whose wheel is the difficulty.
"""

import argparse
import importlib.metadata
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

REPO = Path(__file__).parents[1]
REALLY_INSTALLED = re.compile("catalyst|compressai.runner|lazy.loader|packaging|pip|setuptools|uv")
ADVISE = "from compressai_runner.support.extras import *; print(install_command('six'))"


def shell(command: str, folder: Path) -> str:
    """Run it in `folder`, with the environment there active."""
    home = folder / ".venv"
    active = {"VIRTUAL_ENV": str(home), "PATH": f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        command, shell=True, cwd=folder, env=os.environ | active, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"This failed: {command}\n{done.stdout[-2000:]}\n{done.stderr[-3000:]}")
    return done.stdout.strip()


def checkout(folder: Path) -> Path:
    """The working tree as it is now, as a git repository of its own."""
    for name in shell("git ls-files -z --cached --others --exclude-standard", REPO).split("\0"):
        if (REPO / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPO / name, folder / name)
    identity = "-c user.name=test -c user.email=test@example.invalid"
    shell(f"git init -q && git add -A && git {identity} commit -qm tree", folder)
    return folder


def new_environment(folder: Path, for_uv: bool) -> Path:
    """Returns its site-packages."""
    venv.create(folder / ".venv", with_pip=True, clear=True, symlinks=True)
    shell("python -m pip install --upgrade pip" + " uv" * for_uv, folder)
    if for_uv:  # as `uv venv` makes them
        shell("python -m pip uninstall --yes pip", folder)
    (site,) = folder.glob(".venv/lib/python*/site-packages")
    for package in importlib.metadata.distributions():
        if not REALLY_INSTALLED.fullmatch(package.name.lower()):
            record = site / f"{re.sub(r'[-.]', '_', package.name)}-{package.version}.dist-info"
            record.mkdir(exist_ok=True)
            (record / "METADATA").write_text(package.read_text("METADATA") or "", "utf-8")
    return site


def readme_commands() -> list[str]:
    section = (REPO / "README.md").read_text("utf-8").partition("## Install")[2]
    return section.split("```")[1].strip().splitlines()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="from a wheel and a git URL too")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = checkout(Path(scratch))
        sources = ["."]
        if options.all:
            shell(f"{shlex.quote(sys.executable)} -m hatchling build -t wheel", folder)
            sources += [*map(str, folder.glob("dist/*.whl")), f"git+{folder.as_uri()}"]
        typed = [line.removesuffix(".") + each for line in readme_commands() for each in sources]
        for command in ["make .venv/.installed", *typed]:
            site = new_environment(folder, for_uv=command.startswith("uv"))
            shell(command, folder)
            if not (site / "catalyst").is_dir():
                sys.exit(f"This did not install Catalyst: {command}")
            # The command that our messages give for a missing package must work there too.
            shell(shell(f"python -I -c {shlex.quote(ADVISE)}", folder), folder)
            (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
            shell("cd .venv && compressai-runner train --config quickstart --print-config", folder)
            print(f"works: {command}", flush=True)


if __name__ == "__main__":
    main()
