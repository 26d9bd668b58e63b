"""What `trierl inspect` says of a run."""

from dataclasses import dataclass

from trierl.core.trends import Change


@dataclass(frozen=True)
class Finding:
    """A warning says that something looks wrong. A note says what could not be told."""

    kind: str  # a short title
    text: str
    is_warning: bool = True


def as_shares(change: Change) -> str:
    return f"{change.late:.0%} of late answers, against {change.early:.0%} of early ones"
