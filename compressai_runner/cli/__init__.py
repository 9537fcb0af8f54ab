"""The command line. Each command imports torch only once its input has been checked."""

import argparse
import importlib
import io
import pkgutil
import sys
from collections.abc import Sequence

from compressai_runner.support.console import surviving_closed_output
from compressai_runner.support.errors import InputError, RunError, explained, is_out_of_memory
from compressai_runner.support.secrets import redact
from compressai_runner.support.startup import quieten_imports

# A command is a module here with `add_arguments` and `run`. Its docstring is its help.
_COMMANDS = {
    found.name: importlib.import_module(f"{__name__}.{found.name}")
    for found in pkgutil.iter_modules(__path__)
    if not found.name.startswith("_")
}
_OTHER_COMPRESSAI = (
    "The `compressai` that Python finds is not a current release. If it is a paper's copy, take it "
    "off PYTHONPATH or uninstall it, and install CompressAI. The paper's model will still use it."
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Return 0 when done, 2 for bad input, 1 for a failure, or 130 after Ctrl-C."""
    parser = argparse.ArgumentParser(
        prog="compressai-runner", description="Train, evaluate and compare learned codecs."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").strip()
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    words = list(sys.argv[1:] if argv is None else argv)
    if not words or words[0] not in _COMMANDS:
        parser.parse_args(words)  # prints the help or the error, and exits
    # Only a command's own parser can take overrides on both sides of an option.
    arguments = commands.choices[words[0]].parse_intermixed_args(words[1:])
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name must not end a run in any locale
        sys.stdout.reconfigure(errors="backslashreplace")
    quieten_imports()
    try:
        with surviving_closed_output():
            _COMMANDS[words[0]].run(arguments)
    except InputError as error:
        return _fail(error, 2)
    except RunError as error:
        return _fail(error, 1)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        return _fail(RunError(place + explained(error)) if error.strerror else error, 1)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if isinstance(error, ImportError) and (error.name or "").startswith("compressai."):
            return _fail(InputError(f"{error}. {_OTHER_COMPRESSAI}"), 2)
        if not is_out_of_memory(error):
            raise
        return _fail(error, 1)
    return 0


def _fail(error: Exception, status: int) -> int:
    with surviving_closed_output():
        print(redact(f"error: {str(error) or type(error).__name__}"), file=sys.stderr)
    return status
