"""Rows that share a picture. They are scored together, and count for fewer in an interval."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from trierl.core.image_store import is_stored
from trierl.data.files import Row
from trierl.model.policy import Policy
from trierl.rollouts.items import Item
from trierl.rollouts.marks import marked_digests


def pictures_of(row: Row, prompt: str) -> list[str]:
    """Their digests. Those in the row count too, as a tool or an agent may show them."""
    return marked_digests([prompt, repr(row)])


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


def chunks_by_picture(policy: Policy, pictures: Sequence[Sequence[str]]) -> list[list[int]]:
    """The places of rows, in chunks whose pictures fit in the cache of the tower's outputs.

    Scoring makes several passes over a chunk, and so runs the tower once for each picture.
    """
    vision = policy.vision
    assert vision
    room = vision.cache_bytes // 2  # tools may bring more pictures
    clusters = cluster_rows(pictures)
    chunks: list[list[int]] = [[]]
    held: set[str] = set()
    used = 0
    for place in sorted(range(len(pictures)), key=lambda x: (clusters[x], pictures[x])):
        sizes = {x: vision.bytes_of(x) for x in pictures[place] if is_stored(x)}
        added = sum(size for digest, size in sizes.items() if digest not in held)
        if held and added and used + added > room:
            chunks.append([])
            held, used, added = set(), 0, sum(sizes.values())
        chunks[-1].append(place)
        held.update(sizes)
        used += added
    return chunks
