"""Make a new Aim repo from the run folders. The old one is kept aside."""

import argparse

from compressai_runner.cli._options import add_shared
from compressai_runner.support.files import typed_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared(parser, "root")


def run(arguments: argparse.Namespace) -> None:
    from compressai_runner.loggers.rebuild import rebuild

    rebuild(typed_path(arguments.root))
