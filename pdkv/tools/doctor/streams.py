"""Pulls beside an engine's own work on its NPU: seconds of queued operators, and graphs."""

import pdkv
from pdkv.tools.doctor.engine import DoctorEngine
from pdkv.tools.doctor.findings import Answer
from pdkv.tools.doctor.pair import PATHS, SMALL, SMALL_PULL, EnginePair

_LEAST_LOAD = 0.5  # seconds for which the task queue must stay loaded, far longer than a pull
_EMPTY = 0.05  # seconds; a queue that empties sooner may have been empty already


def the_pump_beside_a_loaded_task_queue(pair: EnginePair) -> Answer:
    """Whether gathers, scatters and digests overtake the engine's operators, as they are meant to.

    One side is loaded at a time. If its queue is still loaded after the pull, they did.
    """
    pair.hold(SMALL, SMALL_PULL)
    for name, side in pair.sides.items():
        side.run(DoctorEngine.launch_backlog)
        lasts = side.run(DoctorEngine.wait_for_task_queue)
        side.run(DoctorEngine.finish_backlog)
        pair.facts[name] = {"queue_seconds": lasts}
        if lasts < _LEAST_LOAD:
            found = f"the task queue empties in {lasts:.2f} s; is TASK_QUEUE_ENABLE 0?"
            return pair.answer("warn", f"unanswered: {found}")
    phrases = []
    for name, side in pair.sides.items():
        facts = pair.facts[name]
        pair.serve()
        pair.connect("staged", verify="all")
        for _ in range(2):  # the first also proves the link
            pair.pull()
        alone = facts["pull_seconds_alone"] = pair.pulls[-1]["seconds"]

        pair.doing = f"with the {name} side's task queue loaded"
        pair.decode.run(DoctorEngine.refill)
        side.run(DoctorEngine.launch_backlog)
        move = pair.offer()
        move.begin()
        pair.decode.run(DoctorEngine.wait_for_pull)
        left = facts["queue_seconds_left"] = side.run(DoctorEngine.wait_for_task_queue)
        side.run(DoctorEngine.finish_backlog)
        pair.judge(move)
        taken = facts["pull_seconds"] = pair.pulls[-1]["seconds"]
        if left < _EMPTY:
            raise pdkv.PdkvError(f"a pull ended only once the queue was empty, after {taken:.2f} s")
        phrases.append(f"the {name} side's in {taken * 1000:,.0f} ms ({alone * 1000:,.0f} alone)")
        pair.close_agents()
    return pair.answer("ok", f"a staged pull overtakes each queue: {', '.join(phrases)}")


def pulls_wait_for_the_engines_stream(pair: EnginePair) -> Answer:
    """Whether a pull comes after the writes that either engine has queued to its blocks.

    A read that is early gets the prompt side's old bytes. A write that is early is overwritten.
    """
    pair.hold(SMALL, SMALL_PULL)
    pair.serve()
    in_time = True
    for path in PATHS:
        pair.connect(path)
        pair.pull()  # so that the link has proved itself, and nothing else holds a pull back
        for name, side in pair.sides.items():
            pair.doing = f"in a {path} pull behind the {name} side's queued writes"
            pair.decode.run(DoctorEngine.refill)
            side.run(DoctorEngine.refill_behind_a_backlog)
            move = pair.offer()
            in_time &= side.run(DoctorEngine.backlog_runs)
            move.begin()
            pair.judge(move)
            side.run(DoctorEngine.finish_backlog)
    if not in_time:
        return pair.answer("warn", "unanswered: the engine's work ended before a pull began")
    return pair.answer("ok", "by both paths, on both sides")


def graphs_beside_an_agent(pair: EnginePair) -> Answer:
    """vLLM captures its graphs once the agents have started, and replays them during pulls.

    A capture forbids some calls on every thread, and takes streams, as the library does.
    """
    pair.hold(SMALL, SMALL_PULL)
    try:
        for side in pair.sides.values():
            side.run(DoctorEngine.capture_graph)
    except pdkv.PdkvError as error:
        return pair.answer("skip", f"no graph can be captured, even with no agent: {error}")
    before = pair.decode.run(DoctorEngine.free_streams)
    pair.serve()
    pair.connect("staged")
    pair.pull()
    after = pair.decode.run(DoctorEngine.free_streams)
    pair.facts["free_streams"] = {"before": before, "linked": after}
    pair.doing = "in a capture beside a linked agent"
    for side in pair.sides.values():
        side.run(DoctorEngine.capture_graph)
    pair.doing = "in a pull beside replays"
    pair.decode.run(DoctorEngine.refill)
    move = pair.offer()
    move.begin()
    for side in (pair.decode, pair.prompt):
        side.run(DoctorEngine.replay_graph)
    pair.judge(move)
    for name, side in pair.sides.items():
        if not side.run(DoctorEngine.graph_counts_rightly):
            raise pdkv.PdkvError(f"the {name} side's graph computes wrong results")
    found = "a graph is captured and replayed rightly"
    if before is not None and after is not None:
        found += f"; a linked agent takes {before - after} of {before} free streams"
    return pair.answer("ok", found)
