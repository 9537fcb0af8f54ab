"""Finds what looks like a credential in source code, a diff or a message.

Model code is full of `token`, `key` and hashes, so a name alone is seldom enough.
"""

import re
from collections.abc import Iterator

#: The endings of the names that make a setting or an environment variable a secret.
NAMES = r"(?:(?:api|access|secret|private)[_-]?key|secret|password|passwd|token|credentials?)"

# Model code has `pad_token`, `first_pass` and `key`, so under these names the value decides.
_VAGUE = r"token|pass|pwd"
_CERTAIN = re.compile(
    rf"(?i)(?:{NAMES.replace('|token', '')}|(?:access|auth|api|hf|hub)[_-]?token|passphrase"
    r"|authorization|(?:auth|account|client|service)[_-]?key|db[_-]?pass)\b"
)
_SUSPICIOUS = re.compile(rf"{_CERTAIN.pattern}|(?:{_VAGUE}|(?<![a-z])(?:key|auth|pat))\b")
_HARMLESS = re.compile(r"[a-z_]*|[<\[/].*|.{,5}")
_GENERATED = re.compile(r"(?<![^\W_])(?=[^\W_]{12})[^\W\d_]*\d+[^\W\d_]+\d|[0-9a-f-]{32}")
_PLACEHOLDER = re.compile(r"\$[{(]?[\w:]+[})]?|\{[^{}]*\}|<[\w -]+>")
_CODE = re.compile(r"(?:torch|nn|self|args|cfg|config|os)\.|\w*Tensor$|Optional|SecretStr")

_PROSE = re.compile(r"[a-z] ")
_NAME_START = re.compile(r"[\w-]*$")
_SCHEME = r"(?:(?i:bearer|basic|token) )?"
_QUOTED = re.compile(
    rf"""(?P<sign>
        (?:\\?["']\]?)? [ \t]{{0,9}} (?:[:=!]?=|=>|:|:[\w\[\], |.]{{1,40}}=)  # name: str = "x"
      | ["'], (?:[^\n()]{{0,80}}?\bdefault=)?                                 # get("NAME", "x")
      | \(
    ) (?:[ \t]{{0,9}}\(?\r?\n[+-]?)? [ \t]{{0,40}} [bfru]?(?P<quote>\\?["'])
    {_SCHEME.replace(" ", "[ ]")} (?P<value>[^\n]{{0,2000}}?) (?P=quote)""",
    re.VERBOSE,
)
_BARE = re.compile(
    rf"""(?P<sign>=|:[ \t]{{1,9}}|[ \t]{{1,9}}=[ \t]{{1,9}}| ){_SCHEME}"""
    r"""(?P<value>[^\s"'(),<\[\]]{6,2000})(?![^\s"'])"""
)
# The secret is in group 1.
_PLACES = [
    # Tokens of GitHub, GitLab, OpenAI, PyPI, Hugging Face, Stripe, npm, AWS and Slack, and JWTs.
    re.compile(r"\b((?:gh[pousr]_|github_pat_|glpat-|sk-|pypi-)(?=[\w-]{0,99}[A-Z\d])[\w-]{20,})"),
    re.compile(r"\b((?:hf|[rs]k_live|npm)_[A-Za-z0-9]{24,}|(?:AKIA|ASIA)[0-9A-Z]{16}\b)"),
    re.compile(r"\b((?:xox[abpors]-|hooks\.slack\.com/services/)[\w/-]{10,})"),
    re.compile(r"\b(eyJ[\w-]{8,2000}\.eyJ[\w.-]+)"),
    re.compile(r"://([^/\s@]{12,500}|[\w.+%-]{0,100}:(?!\d+/)[^\s\"']{1,200}?)@"),
    re.compile(r"""\b(?:sshpass -p ?|mysql\w{0,9} (?:[^\n]{0,200}? )?-p)["']?([^\s"']+)"""),
    re.compile(r"(?i:bearer) ((?=[\w.~+/-]{0,99}\d)[\w.~+/=-]{8,})"),
    re.compile(r"""login\(\s{0,40}(?:(?:key|token) ?= ?)?["']([^\s"']{8,2000})["']"""),
    re.compile(r"""(?i:auth)(?: ?= ?)?\(["'][^\n"']{1,99}["'], ?["']([^\n"']{1,200})["']"""),
    re.compile(r"login (?:--\w+ )?([0-9a-f]{32,})"),
    re.compile(r"login \S{1,99}\s[+-]?\s{0,9}password (\S+)"),
    re.compile(r"""curl [^\n]{0,200}?(?:-u|--user) ["']?([^\s:"']{1,99}:[^\s"']+)"""),
    re.compile(r"""PRIVATE KEY(?: BLOCK)?-----([\s\w+/=:,.\\"'-]{20,8000}?)-----END"""),
]


def find(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and the end of each credential. They may overlap, and come in any order."""
    for pattern in _PLACES:
        for found in pattern.finditer(text):
            if not _PLACEHOLDER.fullmatch(found[1].rpartition(":")[2]):
                yield found.span(1)
    for ending in _SUSPICIOUS.finditer(text):
        start, end = ending.span()
        if given := _QUOTED.match(text, end) or _BARE.match(text, end):
            name = _NAME_START.findall(text[max(0, start - 40) : end])[0]
            is_certain, head = bool(_CERTAIN.match(text, start)), end - len(name)
            in_a_sentence = _PROSE.fullmatch(text, max(0, head - 2), head) and given["sign"] == ": "
            if in_a_sentence and not is_certain and given["value"].isalpha():
                continue  # as in "the backward pass: RuntimeError"
            if _is_secret(name, is_certain, given):
                yield given.span("value")


def _is_secret(name: str, is_certain: bool, given: re.Match[str]) -> bool:
    """Return whether the value that follows a suspicious name is a secret, and is not code."""
    sign, value, is_bare = given["sign"], given["value"], given.re is _BARE
    if not value or _PLACEHOLDER.fullmatch(value):
        return False
    is_vague, is_flag = bool(re.search(rf"(?i)({_VAGUE})$", name)), name.startswith("--")
    is_variable = name.isupper() and "_" in name and (sign == "=" or "]" in sign)
    if is_bare and (_CODE.match(value) or value.rpartition(".")[2].lower() == name.lower()):
        return False
    if is_bare and sign == " ":  # a flag, or a line of a Dockerfile
        return (is_flag and (is_certain or is_vague)) or (name.isupper() and _is_generated(value))
    if is_bare and sign[0] in " \t":  # an INI file, or else code that names a variable
        return is_certain and "." not in value and not value.replace("_", "").isalpha()
    if "," in sign[:2] and not (is_flag or name.isupper()):  # the next item of a list
        return _is_generated(value)
    if is_certain or is_variable or _is_generated(value):
        return True
    is_attribute = is_bare and "." in value
    return is_vague and not (_HARMLESS.fullmatch(value) or is_attribute or value.isdigit())


def _is_generated(value: str) -> bool:
    return bool(_GENERATED.search(value))
