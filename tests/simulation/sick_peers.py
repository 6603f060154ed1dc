"""In a calm fleet, peers that fall sick delay only their own pulls, and kill no reader."""

from pdkv.core.runtime import STUCK_CALLS
from pdkv.status import OK, Outcome, Status
from tests.simulation.world import require

_LONG, _SHORT = 60, 7  # tokens; the first overfills a crowded staging area
_NOTICED = 0.17  # seconds after which even the slowest clock has seen a read stall
_STALL = 0.65  # and before which even the quickest does not take it to hang


def check_sick_peers(fleet, requests):
    def pull(prompt, decode, num_tokens):
        """The list that its results will go to."""
        request, results = next(requests), []
        prompt.offer(request, num_tokens, 1, lambda x: decode.pull(request, x, results.append))
        return results

    world = fleet.world
    if world.crowded and world.engine != "hixl_cs":  # which has too few channels here
        _stall_two_prompt_engines(fleet, pull)
        _freeze_two_decode_engines(fleet, pull)
    if world.engine == "hixl":
        _time_out_reads(fleet.prompts, fleet.decodes[0], pull)  # whose unlinks must take turns
        world.run(2)
        _sleep_while_an_unlink_waits(fleet, pull)
        _disturb_an_unlink(fleet, pull)


def _require_soon(world, results, decode):
    world.run(0.25)
    loaded = [each.ok and not each.attempts for each in results]
    require(loaded == [True] * len(decode.processes), "a sick peer delays only its own", results)


def _stall_two_prompt_engines(fleet, pull):
    world, (*sick, healthy), decode = fleet.world, fleet.prompts, fleet.decodes[0]
    for prompt in fleet.prompts:  # so that every link is made, and up to speed
        pull(prompt, decode, _LONG)
        world.run(1)
    until = world.now + _STALL
    for prompt in sick:
        for rank in prompt.ranks:
            rank.device.stalls_from = rank.device.served + world.random.randint(1, 5)
            rank.device.stalls_until = until
        pull(prompt, decode, _LONG)
        world.run(_NOTICED)
    _require_soon(world, pull(healthy, decode, _SHORT), decode)
    world.run(2)


def _freeze_two_decode_engines(fleet, pull):
    world, (*sick, healthy), prompt = fleet.world, fleet.decodes, fleet.prompts[-1]
    for decode in sick:
        pull(prompt, decode, _LONG)
        for process in decode.processes:
            world.after(0.004 + world.random.random() * 0.004, process.pause, 1)
    world.run(0.1)
    _require_soon(world, pull(prompt, healthy, _SHORT), healthy)
    world.run(3)


def _time_out_reads(prompts, decode, pull):
    device = decode.processes[0].device
    device.times_out_once = {rank.device.cluster for prompt in prompts for rank in prompt.ranks}
    for prompt in prompts:
        pull(prompt, decode, _SHORT)


def _sleep_while_an_unlink_waits(fleet, pull):
    world, prompt, decode = fleet.world, fleet.prompts[0], fleet.decodes[1]
    reader = decode.processes[0]
    pull(prompt, decode, _SHORT)
    world.run(0.25)
    for process in prompt.processes:
        process.pause(3)
    reader.spawn(lambda: reader.node.puller.peers.unlink([prompt.name]))
    world.run(0.01)
    decode.sleep(reader)
    world.run(4)
    require(not reader.device.unlinks, "a library that has woken owes no unlink")


def _disturb_an_unlink(fleet, pull):
    """A read fails, and the hixl backend's unlink then waits for its peer's answer."""
    world, prompt, decode = fleet.world, fleet.prompts[-1], fleet.decodes[0]
    reader = decode.processes[0]
    failed = Outcome(Status.FAILED, "in the unlink")
    freeze = 2 * STUCK_CALLS * decode.policy.call_timeout

    def kill_the_peer():
        for process in prompt.processes:
            process.kill()
        return failed, 0.003

    def freeze_the_peer():
        reader.paused_for += freeze  # no pull of it can end meanwhile
        return OK, freeze

    def fail_here():
        return failed, 0.003

    fate = (kill_the_peer, freeze_the_peer, fail_here)[fleet.seed % 3]
    reader.device.during_unlink = fate
    _time_out_reads([prompt], decode, pull)
    world.run(freeze + 2)
    require(not reader.device.during_unlink, "no hang", "a failed read's link was not unlinked")
    require(fate is fail_here or not reader.runtime.dead.done, "a sick peer kills no reader")
