"""Optional packages."""

from importlib.util import find_spec

from trierl.core.errors import UserError


def require(package: str, what_for: str) -> None:
    if not find_spec(package):
        raise UserError(f"{what_for} needs a package: pip install {package.replace('_', '-')}")
