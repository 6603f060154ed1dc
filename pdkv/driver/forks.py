"""A forked child has its parent's agents, but none of their threads."""

import os

from pdkv.errors import AgentDeadError

depth = 0  # the forks since pdkv was imported; reading it is cheaper than asking for the process id


def _count() -> None:
    global depth
    depth += 1


os.register_at_fork(after_in_child=_count)


def check(made_at: int) -> None:
    if made_at != depth:
        raise AgentDeadError(
            "this process was forked from the one that made the agent, and only that one can use "
            "it or its pulls; make a new agent here"
        )
