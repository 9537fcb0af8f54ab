"""The repository's own CompressAI, of which only the changed part is here."""
