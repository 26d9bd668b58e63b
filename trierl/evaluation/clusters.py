"""Rows that share a picture. Their outcomes are not independent, so they count for fewer rows."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from trierl.data.files import Row
from trierl.rollouts.items import Item
from trierl.rollouts.marks import digests_in


def pictures_of(row: Row, prompt: str) -> list[str]:
    """Their digests. Those in the row count too, as a tool or an agent may show them."""
    return digests_in([prompt, repr(row)])


def cluster_rows(pictures: Sequence[Collection[str]]) -> list[int]:
    """For each row, the first row that it is linked to by shared pictures."""
    rows_of = defaultdict(list)
    for row, own in enumerate(pictures):
        for digest in own:
            rows_of[digest].append(row)
    clusters: dict[int, int] = {}
    for first in range(len(pictures)):
        waiting = [first]
        while waiting:
            row = waiting.pop()
            if row not in clusters:
                clusters[row] = first
                for digest in pictures[row]:
                    waiting += rows_of.pop(digest, [])
    return [clusters[row] for row in range(len(pictures))]


def clusters_of(items: Sequence[Item]) -> list[int]:
    """A picture in every row of a source, such as a worked example, links no rows."""
    pictures = [set(pictures_of(item.row, item.prompt)) for item in items]
    by_source = defaultdict(list)
    for item, own in zip(items, pictures, strict=True):
        by_source[item.source].append(own)
    in_every_row = {name: set.intersection(*sets) for name, sets in by_source.items()}
    pairs = zip(items, pictures, strict=True)
    return cluster_rows([own - in_every_row[item.source] for item, own in pairs])
