"""The links to one prompt engine, and what all the pulls over them can share."""

from pdkv.core.links.link import Link
from pdkv.plan.sources import Source
from pdkv.plan.waves import KnownSupplies


class Route:
    """It serves for as long as it is `up`. The dictionaries are by each rank's cluster id."""

    def __init__(self, sources: list[Source], links: list[Link]) -> None:
        self.sources = sources
        self.links = {link.rank.cluster: link for link in links}
        self.queues = {link.rank.cluster: link.queue for link in links}
        self.models = {link.rank.cluster: link.queue.model for link in links}
        self.supplies: KnownSupplies = {}

    @property
    def up(self) -> bool:
        for link in self.links.values():  # noqa: SIM110 (a generator would cost more than the check)
            if not link.up:
                return False
        return True
