"""What a process of ours sets before it imports torch."""

import warnings

# OpenMP's idle threads spin 300,000 times by default. When another process wants the same cores,
# that makes a step tens of times slower. This value spares most of that, and costs about a tenth on
# idle cores. The user's own setting goes first.
TORCH_VARIABLES = {"GOMP_SPINCOUNT": "10000"}


def quieten_imports() -> None:
    warnings.filterwarnings("ignore", ".*torch.jit.script.*")  # by CompressAI's point-cloud code
    # From Python 3.12 on, wherever no bytecode is cached. The module is then given as its path.
    warnings.filterwarnings("ignore", "invalid escape sequence", SyntaxWarning, r".*/catalyst/")
