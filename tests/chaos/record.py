"""What happened, which of it breaks the promise, and the report."""

import bisect
import math
import time
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from tests.chaos.fleet import PULL_TIMEOUT

CHECKS = {
    "wrong byte": "loaded tokens are right, and no other block is left written",
    "leak": "every block, slot and hold comes back",
    "leaked link": "every link has one record at each end, and none outlasts its unlinking",
    "double release": "no offer is released twice",
    "too many readers": "no more engines load an offer than it has readers",
    "late": "no pull ends more than one transport timeout past its deadline",
    "memory": "private memory is flat",
    "threads": "threads are flat",
    "descriptors": "descriptors are flat",
    "crash": "no call raises, no agent dies and no process exits",
    "recovery": "afterwards every pair of engines links and loads, unaided",
}
GROWTH_ALLOWED = {"memory": 8 << 20, "threads": 2, "descriptors": 4}
_SERVING = "prompt", "rank", "desk", "agent", "agent rank", "agent desk"
_SHOWN = 5  # violations of each check


class Pull(NamedTuple):
    prompt: object
    decode: object
    started: float
    ended: float
    tokens: int  # that it read and kept


class Record:
    def __init__(self, lateness_allowed, tell):
        self.violations = defaultdict(list)
        self.pulls, self.episodes = [], []
        self.statuses, self.releases, self.waves = Counter(), Counter(), Counter()
        self.overlaps = Counter()
        self.partial = 0
        self.contests = 0
        self.lies = 0
        self.latest = -math.inf  # past a deadline
        self.footprints = {}  # name: (before, after)
        self.lateness_allowed = lateness_allowed
        self._tell, self._started = tell, time.monotonic()

    def note(self, text):
        self._tell(f"{time.monotonic() - self._started:6.1f} s {len(self.pulls):>8,} pulls  {text}")

    def violation(self, check, text):
        assert check in CHECKS
        self.violations[check].append(text)
        if len(self.violations[check]) <= _SHOWN:
            self.note(f"{check.upper()}: {text}")

    def pull(self, prompt, device, request, answer):
        started, ended, status = answer["started"], answer["ended"], answer["status"]
        self.pulls.append(Pull(prompt, device.engine, started, ended, answer["tokens"]))
        self.statuses[status] += 1
        self.partial += status != "SUCCESS" and answer["tokens"] > 0
        subject = f"request {request} from {prompt.name} to {device.name} ({status})"
        for wrong in answer["wrong"]:
            self.violation("wrong byte", f"{subject}: {wrong}")
        stopped = sum(max(0, min(ended, b) - max(started, a)) for a, b in device.stopped)
        late = ended - started - stopped - PULL_TIMEOUT
        self.latest = max(self.latest, late)
        if late > self.lateness_allowed:
            self.violation("late", f"{subject} ended {late:.2f} s past its deadline")

    def _during(self, *kinds):
        """The pulls that started in each episode of these kinds, with the episode."""
        pulls = sorted(self.pulls, key=lambda pull: pull.started)
        starts = [pull.started for pull in pulls]
        for episode in self.episodes:
            if episode.kind in kinds:
                first, last = (bisect.bisect(starts, t) for t in (episode.start, episode.end))
                yield from ((episode, pull) for pull in pulls[first:last])

    def after_kills(self):
        """For each pull that a kill caught, or that started after it: how long it went on."""
        kinds = [f"kill {role}" for role in _SERVING]
        return [
            pull.ended - max(pull.started, episode.start)
            for episode in self.episodes
            if episode.kind in kinds
            for pull in self.pulls
            if pull.prompt is episode.victim
            and pull.ended > episode.start
            and pull.started < episode.end
        ]

    def from_the_others(self, *kinds):
        return [
            pull.ended - pull.started
            for episode, pull in self._during(*kinds)
            if episode.victim not in (pull.prompt, pull.decode)
        ]

    def loads_by_kind(self):
        """The pulls that loaded something, by the kinds of their two engines."""
        loads = (pull for pull in self.pulls if pull.tokens)
        return Counter(f"{pull.decode.kind} from {pull.prompt.kind}" for pull in loads)

    def both_ways_at_once(self):
        """By pair of agents: the loads that began while one in the other direction was running."""
        crossings = Counter()
        running_until = {}  # by (prompt, decode)
        for pull in sorted(self.pulls, key=lambda pull: pull.started):
            if not pull.tokens:
                continue
            if running_until.get((pull.decode, pull.prompt), 0) > pull.started:
                crossings[" and ".join(sorted([pull.prompt.name, pull.decode.name]))] += 1
            way = pull.prompt, pull.decode
            running_until[way] = max(running_until.get(way, 0), pull.ended)
        return crossings

    def report(self):
        faults = Counter(episode.kind for episode in self.episodes if episode.kind != "calm")
        frozen = [f"freeze {role}" for role in _SERVING]
        cut_off = self.from_the_others("partition prompt", "partition agent")
        lines = [
            f"pulls      {len(self.pulls):,}: {_counts(self.statuses)}",
            f"           {self.partial:,} kept only a part; {self.contests:,} offers had rivals",
            f"           of those for offers that grew: {_counts(self.overlaps)}",
            f"loads      {_counts(self.loads_by_kind())}",
            f"           both ways at once: {_counts(self.both_ways_at_once())}",
            f"waves      {_counts(self.waves)} (in the processes that were never killed)",
            f"           {self.lies:,} of them had wrong bytes, which verify caught",
            f"releases   {_counts(self.releases)}",
            f"faults     {_counts(faults)}",
            f"deadline   the latest pull ended {self.latest:+.2f} s from it "
            f"({self.lateness_allowed:+g} s is allowed)",
            "",
            f"{'milliseconds for a pull':48}{'pulls':>8}{'median':>8}{'99%':>8}{'most':>8}",
            _times("from a killed peer, counted from the kill", self.after_kills()),
            _times("between faults", self.from_the_others("calm")),
            _times("from the others, while a peer is frozen", self.from_the_others(*frozen)),
            _times("from the others, while a peer is cut off", cut_off),
            "",
            f"{'warm -> at the end':32}{'private MiB':>16}{'threads':>12}{'descriptors':>14}",
        ]
        for name, (before, after) in self.footprints.items():
            memory = " -> ".join(f"{each['memory'] / 2**20:.1f}" for each in (before, after))
            threads, fds = (f"{before[key]} -> {after[key]}" for key in ("threads", "descriptors"))
            lines.append(f"{name:32}{memory:>16}{threads:>12}{fds:>14}")
        lines.append("")
        for check, promise in CHECKS.items():
            broken = self.violations.get(check, [])
            lines.append(f"{f'FAILED x{len(broken)}' if broken else 'ok':12}{promise}")
            lines += [f"{'':14}{text}" for text in broken[:_SHOWN]]
        return "\n".join(lines)


def _counts(counter):
    return ", ".join(f"{count:,} {name}" for name, count in counter.most_common()) or "none"


def _times(label, seconds):
    figures = np.percentile(seconds, [50, 99, 100]) * 1000 if seconds else []
    return f"{label:48}{len(seconds):>8,}" + "".join(f"{figure:>8.1f}" for figure in figures)
