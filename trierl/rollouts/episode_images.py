"""Images that tools and agents make. Unlike a row's, they are stored on one machine, for one run.

So they are sent to ranks on other machines, and saved with the rollouts in flight.
"""

from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping

from trierl.core import ranks
from trierl.core.errors import together
from trierl.core.image_store import add_image, digests_in, image_bytes, is_stored
from trierl.core.trajectory import Trajectory
from trierl.rollouts.marks import marked_digests, shown_to_model


def made_in(episodes: Iterable[Trajectory]) -> list[str]:
    """The digests of the images that these episodes showed, and that their rows lack."""
    found: set[str] = set()
    for episode in episodes:
        if episode.messages:  # it has tools or an agent
            shown = marked_digests([episode.prompt, *shown_to_model(episode.messages)])
            found |= {*shown} - {*digests_in(episode.row)}
    return sorted(found)


def pack_images(digests: Iterable[str]) -> dict[str, str]:
    """Those that are stored here, in base64."""
    return {x: b64encode(image_bytes(x)).decode() for x in digests if is_stored(x)}


def unpack_images(images: Mapping[str, str]) -> None:
    for digest, content in images.items():
        if not is_stored(digest):
            add_image(b64decode(content))


def share_images(episodes: Iterable[Trajectory]) -> None:
    """Every rank calls this with the same episodes, and gets the images that it lacks."""
    digests = made_in(episodes) if ranks.count() > 1 else []
    if not digests:
        return
    lacking = ranks.gather([digest for digest in digests if not is_stored(digest)])
    wanted = {digest for own in lacking for digest in own}
    if wanted:
        for images in together(lambda: pack_images(wanted)):
            unpack_images(images)
