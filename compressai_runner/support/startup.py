"""Environment variables and warning filters to set before torch is imported."""

import warnings

# OpenMP's idle threads spin 300,000 times by default. When another process wants the same cores,
# that makes a step tens of times slower. This value avoids most of that, and costs about a tenth on
# idle cores. The user's own setting takes precedence.
TORCH_VARIABLES = {"GOMP_SPINCOUNT": "10000"}


def quieten_imports() -> None:
    """Silence the harmless warnings that importing CompressAI and Catalyst gives."""
    warnings.filterwarnings("ignore", ".*torch.jit.script.*")  # from CompressAI's point-cloud code
    # Python 3.12+ gives this when no bytecode is cached, and then names the module by its path.
    warnings.filterwarnings("ignore", "invalid escape sequence", SyntaxWarning, r".*/catalyst/")
