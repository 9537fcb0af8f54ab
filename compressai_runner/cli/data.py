"""List the standard image sets, or fetch some. A config then names one as data:NAME."""

import argparse

from compressai_runner.curves.result.sets import downloads
from compressai_runner.media import fetched_sets
from compressai_runner.support.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="without any, list the sets")
    source = "the archive, or a folder with the set's files: fetched by hand, or on a mirror"
    parser.add_argument("--from", dest="source", metavar="PATH_OR_URL", help=source)


def run(arguments: argparse.Namespace) -> None:
    names = [fetched_sets.set_name(name) for name in arguments.names]
    if not names:
        if arguments.source:
            raise InputError("say which set it is, as in: compressai-runner data kodak --from PATH")
        _list()
        return
    from compressai_runner.data.fetching import fetch

    for name in names:
        folder = fetch(name, arguments.source)
        print(f"{name} is in {folder}. Name it as {fetched_sets.PREFIX}{name}")


def _list() -> None:
    width = max(map(len, downloads()))
    for name, entry in downloads().items():
        state = "fetched" if fetched_sets.is_fetched(name) else ""
        print(f"{name:{width}}  {entry.size / 1e6:5,.0f} MB  {state:7}  {entry.description}")
    print(f"\nFetch one with: compressai-runner data NAME\nThey go to {fetched_sets.home()}")
    print(f"To choose another place, set {fetched_sets.HOME_VARIABLE}.")
