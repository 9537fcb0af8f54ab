"""Short names for contents. They are stored in users' files, so they must never change."""

import hashlib


def short_digest(content: str | bytes, length: int = 12) -> str:
    """Return the first `length` hexadecimal digits of the content's SHA-256."""
    if isinstance(content, str):
        content = content.encode(errors="replace")
    return hashlib.sha256(content).hexdigest()[:length]
