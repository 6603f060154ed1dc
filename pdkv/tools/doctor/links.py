"""What pdkv does around the library's links: the gate, links both ways, and the pin."""

import socket
import time

import pdkv
from pdkv.settings.parse import Address
from pdkv.tools.doctor.engine import DoctorEngine
from pdkv.tools.doctor.findings import Answer
from pdkv.tools.doctor.pair import PATHS, SMALL, SMALL_PULL, EnginePair
from pdkv.wire.messages import ADMISSION_SECONDS

_SILENCE = 0.5  # seconds without an answer, after which a port counts as shut
_SHUTTING_SECONDS = 5 * ADMISSION_SECONDS


def _answers(port: Address) -> bool:
    try:
        # Closed at once: a few idle connections to the library's port stop all linking.
        socket.create_connection(port, _SILENCE).close()
    except OSError:
        return False
    return True


def the_gate_on_the_data_port(pair: EnginePair) -> Answer:
    """Whether the library's port answers this host only while it links, and links outlast that.

    The link itself shows that the silence is the gate's, and not a firewall's.
    """
    pair.hold(SMALL, SMALL_PULL)
    pair.serve()
    if why := pair.prompt.run(DoctorEngine.why_no_gate):
        return pair.answer("skip", f"the prompt side has no gate: {why}")
    port = pair.prompt.run(DoctorEngine.data_address)
    if _answers(port):
        raise pdkv.PdkvError(f"{port} answers a host that has not proved the secret")
    pair.connect()
    linked = time.monotonic()
    pair.pull()
    while _answers(port):
        if time.monotonic() > linked + _SHUTTING_SECONDS:
            raise pdkv.PdkvError(f"{port} still answers, {_SHUTTING_SECONDS:g} s after a link")
        time.sleep(_SILENCE)
    pair.doing = "once the gate had shut"
    pair.pull()
    pair.decode.run(DoctorEngine.unlink, pair.address)
    pair.pull()
    found = "the port is shut before and after a link, which goes on reading and can be made again"
    return pair.answer("ok", found)


def both_directions_at_once(pair: EnginePair) -> Answer:
    """Two agents that each offer and pull, by each path, from links that both ask for at once."""
    pair.hold(SMALL, SMALL_PULL)
    for path in PATHS:
        _exchange(pair, path)
    found = "every byte is right by both paths, also after each side has unlinked"
    return pair.answer("ok", f"{found} (the {pair.facts['engine']} engine)")


def the_pin(pair: EnginePair) -> Answer:
    """Both directions on an engine of the hixl backend, where they need pump/pin.py.

    The user may not have chosen that engine, so it is first tried with agents that need no pin.
    """
    wanted = pair.subject.conditions.engine
    pair.hold(SMALL, SMALL_PULL)
    try:
        pair.serve()
        if (engine := pair.prompt.run(DoctorEngine.library_engine)) != wanted:
            return pair.answer("skip", f"this chip has only {engine}")
        pair.connect()
    except pdkv.PdkvError as error:
        return pair.answer("skip", f"{wanted} cannot be used here: {error}")
    pair.pull()
    pair.close_agents()
    _exchange(pair, "auto")
    return pair.answer("ok", "its call waits, holds up no link, and outlasts each side's unlink")


def _exchange(pair: EnginePair, path: str) -> None:
    """Pull both ways at once: on new links, and then after each side in turn has unlinked.

    Without the pin, an unlink frees a buffer that the other direction has bound.
    """
    pair.doing = "as two agents started that both offer and pull"
    pair.path = path
    addresses = [side.run(DoctorEngine.start, "both", path) for side in pair.sides.values()]
    engine = pair.facts["engine"] = pair.decode.run(DoctorEngine.library_engine)
    pair.doing = f"on new links, with path={path}"
    _pull_both_ways(pair)
    for (name, side), peer in zip(pair.sides.items(), reversed(addresses), strict=True):
        pair.doing = f"after the {name} side had unlinked, with path={path}"
        side.run(DoctorEngine.unlink, peer)
        _pull_both_ways(pair)
    pair.doing = ""
    for name, side in pair.sides.items():
        if engine != "default" and not side.run(DoctorEngine.pin_holds):
            raise pdkv.PdkvError(
                f"the library has ended the {name} side's waiting link call, so an unlink frees "
                f"a buffer that is in use; do not both offer and pull on {engine}"
            )
    pair.prompt.run(DoctorEngine.unlink, addresses[1])  # or it would log that it has lost its link
    pair.close_agents()


def _pull_both_ways(pair: EnginePair) -> None:
    for side in pair.sides.values():
        side.run(DoctorEngine.refill)
    moves = pair.offer_both_ways()
    for move in moves:
        move.begin()
    for move in moves:
        pair.judge(move)
