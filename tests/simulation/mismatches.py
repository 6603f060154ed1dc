"""A decode engine of another model, or on another backend, meets a fleet that has become calm."""

from msgspec.structs import replace

from pdkv.core.links.mismatches import FORGET_AFTER
from pdkv.status import Status
from tests.simulation.caches import Quantised
from tests.simulation.pools import loads
from tests.simulation.world import require

_ENGINES = "default", "hixl", "hixl_cs"


def check_mismatches(fleet, prompt, requests):
    """`prompt` and the last decode engine are healthy."""
    world, desk, decode = fleet.world, prompt.desk, fleet.decodes[-1]
    device = decode.boot_device(0, "decode", "stranger")
    # By the seed and not by chance, so that 24 seeds in a row meet every pair of backends.
    stranger, device.engine = device.process, _ENGINES[fleet.seed % len(_ENGINES)]
    field = "dtype" if device.engine == world.engine else "transfer_backend"
    tensors = device.layout.tensors
    if field == "dtype" and world.quantises and Quantised.LAYER in device.layers:
        field = "int8_offset"
        tensors = tuple(
            replace(each, int8_digests=(1,) * len(each.int8_digests)) for each in tensors
        )
    elif field == "dtype":
        tensors = tuple(replace(each, dtype="float64") for each in tensors)
    device.layout = replace(device.layout, tensors=tensors)
    stranger.node.start_puller(device.puller_config())

    def complains(process):
        process.step(lambda: None)  # which brings its clock up to date
        return process.node.health().reason == "peer_incompatible"

    outcomes = []
    stranger.spawn(lambda: stranger.node.puller.peers.connect(desk.address), outcomes.append)
    world.run(0.01)
    refused = [outcome.status for outcome in outcomes] == [Status.CACHE_INCOMPATIBLE]
    require(refused and complains(stranger), "a mismatch shows", outcomes)
    require(f"{field} differs" in outcomes[0].message, "a mismatch shows", outcomes)
    require(complains(desk), "a mismatch shows", "not on the prompt side")
    world.seen["mismatch", field] += 1

    request, tickets = next(requests), []
    prompt.offer(request, 7, 1, tickets.append)
    world.run(0.01)
    served = tickets and loads(fleet, decode, request, tickets[0])
    require(served, "a stranger fails no other's request", request)

    world.run(FORGET_AFTER / min(desk.rate, stranger.rate))
    require(not (complains(desk) or complains(stranger)), "a mismatch is forgotten")
