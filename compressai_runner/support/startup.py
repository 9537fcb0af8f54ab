"""Environment variables, warning filters and the module path, to set before torch is imported."""

import sys
import warnings
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

# OpenMP's idle threads spin 300,000 times by default. When another process wants the same cores,
# that makes a step tens of times slower. This value avoids most of that, and costs about a tenth on
# idle cores. The user's own setting takes precedence.
TORCH_VARIABLES = {"GOMP_SPINCOUNT": "10000"}


def quieten_imports() -> None:
    """Silence the harmless warnings that CompressAI and Catalyst give, most as they load."""
    warnings.filterwarnings("ignore", ".*torch.jit.script.*")  # from CompressAI's point-cloud code
    # Python 3.12+ gives this when no bytecode is cached, and then names the module by its path.
    warnings.filterwarnings("ignore", "invalid escape sequence", SyntaxWarning, r".*/catalyst/")
    warnings.filterwarnings("ignore", "Inference on GPU is not recommended")


def put_unbuilt_fork_last() -> None:
    """Move the first folder of `sys.path` to its end, if it holds a paper's copy of CompressAI.

    `python -m` puts that folder first on the path. A copy without its compiled coder cannot be
    imported, and would hide the installed one. `user_code/forks.py` loads it for the paper's model.
    """
    fork = Path(*sys.path[:1], "compressai")
    is_built = any((fork / f"ans{suffix}").exists() for suffix in EXTENSION_SUFFIXES)
    if (fork / "__init__.py").is_file() and not is_built:
        sys.path.append(sys.path.pop(0))
