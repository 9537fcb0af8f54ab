"""Reads sets.yaml, the one catalogue of standard sets: how to recognise and to fetch each."""

import re
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

import yaml


@dataclass(frozen=True)
class Download:
    """Says how to fetch a set: its `files` under its `address`, each with its SHA-256 if known."""

    #: The name of the set's folder once it is fetched.
    name: str
    description: str
    size: int
    address: str
    files: dict[str, str | None]
    #: For an archive that holds more than the set: the folder to take, and its number of images.
    folder: str | None = None
    count: int | None = None
    #: Archives of the same images that other sites serve, by name, each with its SHA-256.
    other_archives: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class StandardSet:
    """What is known of a set. `spelling` is a pattern for the other ways to write its name."""

    title: str
    spelling: str = "(?!)"
    count: int | None = None
    fingerprint: str | None = None
    size: tuple[int, int] | None = None
    #: The names of some of its files.
    members: tuple[str, ...] = ()
    noun: str = "image"
    #: For video, the frames a second at which its published bitrates are counted.
    frame_rate: float | None = None
    download: Download | None = None


def _entry(name: str, facts: dict[str, Any]) -> StandardSet:
    facts = {key: tuple(value) if type(value) is list else value for key, value in facts.items()}
    if download := facts.get("download"):
        facts["download"] = Download(**{"name": name, "description": facts["title"]} | download)
    return StandardSet(**facts)


_CATALOGUE = yaml.safe_load((resources.files(__package__) / "sets.yaml").read_bytes())
SETS = {name: _entry(name, facts) for name, facts in _CATALOGUE.items()}


def downloads() -> dict[str, Download]:
    """Return the sets that can be fetched, by the names of their folders."""
    return {each.download.name: each.download for each in SETS.values() if each.download}


def set_named_in(text: str) -> str | None:
    """Return the one set that a path or title names. A name inside a longer one does not count."""
    words = re.sub(r"[\W_]+", "-", text.lower())
    matches = {name: re.search(rf"\b({name}|{s.spelling})\b", words) for name, s in SETS.items()}
    spelt = {name: match[0] for name, match in matches.items() if match}
    found = [name for name in spelt if sum(spelt[name] in other for other in spelt.values()) == 1]
    return found[0] if len(found) == 1 else None
