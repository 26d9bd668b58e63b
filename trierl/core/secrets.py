"""Masking secrets in text from users' code, before it is shown, saved or read by a model."""

import os
import re
import time
from functools import lru_cache
from urllib.parse import quote

MASK = "[secret]"
SECRET_NAME = re.compile(
    r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIAL|_PASS|_PWD|AUTH)S?($|_)", re.I
)
SHORTEST = 8  # characters; a shorter value, such as `true`, would match ordinary text
URL_PASSWORD = re.compile(r"(://[^\s/:@]{0,256}:)([^\s/]{1,512})(?=@)")
SIGN = re.compile("://|=|Bearer |sk-|hf_|ghp_")  # whatever a pattern matches has one
PATTERNS = (  # each keeps its first group
    URL_PASSWORD,
    re.compile(r"(://)[\w-]{20,512}(?=@)"),  # a token in place of the user's name
    re.compile(
        r"([?&](?:(?:api|access|auth|client|x-amz|x-amz-security|x-goog)[-_]?)?"
        r"(?:key|token|secret|password|credential|signature|sig|appid)=)[^\s&#'\"\\<>]{8,}",
        re.I,
    ),
    re.compile(r"(\bBearer )[\w.~+/=-]{16,}"),
    re.compile(r"()\b(?:sk-|hf_|ghp_)(?=[\w-]{0,200}\d)[\w-]{20,}"),
)


def masked(text: str) -> str:
    """Without the secrets of this process's environment, those of URLs, and common API keys."""
    _environment_secrets.cache_clear()
    return masked_output(text)


def masked_output(text: str) -> str:
    """`masked`, for the many texts of a step. Reading the environment for each would be slow.

    So it is read once a second, and whenever a variable is added.
    """
    for secret in _environment_secrets(int(time.monotonic()), len(os.environ)):
        text = text.replace(secret, MASK)
    if SIGN.search(text):
        for pattern in PATTERNS:
            text = pattern.sub(rf"\1{MASK}", text)
    return text


@lru_cache(maxsize=1)
def _environment_secrets(*cache_key: int) -> list[str]:
    """Longest first, as one may hold another."""
    found = set()
    for name, value in os.environ.items():
        if SECRET_NAME.search(name) and not os.path.exists(value):  # noqa: PTH110 (it never raises)
            found.add(value.strip())
        found.update(password for _, password in URL_PASSWORD.findall(value))
    secrets = {secret for secret in found if len(secret) >= SHORTEST}
    spellings = secrets | {quote(x, safe="", errors="replace") for x in secrets}
    spellings |= {repr(x)[1:-1] for x in secrets}
    return sorted(spellings, key=len, reverse=True)
