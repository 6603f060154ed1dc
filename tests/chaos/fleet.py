"""The engines, their processes, and the ledger of the blocks that are on offer."""

import asyncio
import itertools
import secrets
import socket
import time

import msgspec

from tests.chaos.worker import NUM_BLOCKS
from tests.remote import Child

# (ranks, block size, order). Unequal pairs must be staged, and equal ones go direct.
PROMPTS = [(1, 16, "NHD"), (1, 8, "HND"), (2, 16, "NHD"), (1, 16, "NHD")]
DECODES = [(1, 16, "NHD"), (1, 32, "NHD"), (2, 16, "NHD"), (1, 16, "NHD")]
LEASE = PULL_TIMEOUT = 2.0
PATIENCE = 60.0  # far longer than any fault lasts

_FIRST_PORT = 26000
_LIBRARY_FAULTS = (
    "pull:TIMEOUT,chance=0.001,landed=0.3,late,seed=1; pull:FAILED,chance=0.001,landed=0.6,seed=2;"
    "pull:DEVICE_OUT_OF_MEMORY,chance=0.003,seed=3; pull:delay=0.01,chance=0.02,landed=0.5,seed=4;"
    "pull:FEATURE_NOT_ENABLED,chance=0.001,landed=0.5,seed=5; pull:reused"
)
# These decode engines have verify="all" and links that lie. The others keep the default.
_VERIFYING = "decode-2", "decode-3"
_LIES = "pull:flip,chance=0.005,seed=6; pull:swap,chance=0.005,seed=7;"


class GoneError(Exception):
    """The process was killed before it answered."""


class Member:
    """A place in an engine, and the process that fills it now."""

    def __init__(self, engine, role, name, shape):
        self.engine, self.role, self.name, self.shape = engine, role, name, shape
        self.address = f"{engine.host}:{_FIRST_PORT + len(engine.members)}"
        self.child = None
        self.up = False
        self.stopped = []  # [from, until] for each SIGSTOP
        self._numbers = itertools.count()
        self._waiting = {}
        engine.members.append(self)

    async def start(self):
        fleet = self.engine.fleet
        env = {"CHAOS_NAME": self.name, "PDKV_SIM_FAULTS": _LIBRARY_FAULTS} | fleet.env
        if self.engine.name in _VERIFYING:
            env |= {"PDKV_VERIFY": "all", "PDKV_SIM_FAULTS": _LIES + _LIBRARY_FAULTS}
        self.child = Child("tests.chaos.worker", self.engine.prefix, env)
        stream = socket.fromfd(self.child.pipe.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
        self.child.pipe.close()
        reader, self._writer = await asyncio.open_unix_connection(sock=stream)
        self._listening = asyncio.create_task(self._listen(reader))
        await self._send(
            "start",
            role=self.role,
            shape=self.shape,
            settings=fleet.settings | {"listen": self.address},
            ranks=[device.address for device in self.engine.devices],
        )
        self.up = True

    def kill(self):
        self.up = False
        self.engine.kills += 1
        if self.child:
            self.child.kill()
            self._listening.cancel()
            self._writer.close()
        while self._waiting:
            self._waiting.popitem()[1].set_exception(GoneError())

    def tell(self, command, **arguments):
        if self.up:
            self._writer.write(msgspec.json.encode([None, command, arguments]) + b"\n")

    def ask(self, command, **arguments):
        """Send it now, and give a future for the answer."""
        if self.up:
            return self._send(command, **arguments)
        answer = asyncio.get_running_loop().create_future()
        answer.set_exception(GoneError())
        return answer

    def _send(self, command, **arguments):
        number = next(self._numbers)
        self._waiting[number] = answer = asyncio.get_running_loop().create_future()
        self._writer.write(msgspec.json.encode([number, command, arguments]) + b"\n")
        return answer

    async def _listen(self, reader):
        record = self.engine.fleet.record
        async for line in reader:
            number, answer = msgspec.json.decode(line)
            if number == "released":
                self.engine.on_release(*answer)
            elif "error" in answer:
                record.violation("crash", f"{self.name}: {answer['error']}")
                break
            else:
                self._waiting.pop(number).set_result(answer)
        else:
            record.violation("crash", f"{self.name} has exited")
        self.kill()


class Engine:
    """`head` is the desk of a prompt engine, and the first device of a decode engine."""

    def __init__(self, fleet, side, number, ranks, block_size, layout):
        self.fleet, self.name, self.block_size = fleet, f"{side}-{number}", block_size
        self.number = len(fleet.engines)
        self.host, self.prefix = fleet.network.add_host(self.number)
        self.members, self.kills = [], 0
        shape = {"block_size": block_size, "layout": layout, "world_size": ranks}
        role = "rank" if side == "prompt" and ranks > 1 else side
        self.devices = [
            Member(self, role, self.name + f".{rank}" * (ranks > 1), shape | {"rank": rank})
            for rank in range(ranks)
        ]
        self.head = Member(self, "desk", self.name, None) if role == "rank" else self.devices[0]
        self.forget_offers()
        fleet.engines.append(self)

    async def start(self):
        await asyncio.gather(*(device.start() for device in self.devices))
        if self.head.role == "desk":
            await self.head.start()

    def forget_offers(self):
        self.free = list(range(NUM_BLOCKS))  # a stack, so that the last released is the next used
        self.offered = {}  # request: (blocks, since)

    def on_release(self, request, blocks, reason):
        record = self.fleet.record
        if self.offered.pop(request, (None,))[0] != blocks:
            record.violation("double release", f"{self.name} released request {request} again")
            return
        record.releases[reason] += 1
        if self.head.role == "desk":
            for device in self.devices:
                device.tell("reuse", blocks=blocks)
        self.free += blocks

    def look_for_leaks(self, older_than):
        for request, (blocks, since) in self.offered.items():
            if time.monotonic() - since >= older_than:
                leak = f"{self.name} never released the {len(blocks)} blocks of request {request}"
                self.fleet.record.violation("leak", leak)


class Fleet:
    def __init__(self, network, record, options):
        self.network, self.record, self.engines = network, record, []
        self.env = {"CHAOS_LOG": options.log, "CHAOS_PLANT": "yes" * options.plant}
        policy = {"pull_timeout": PULL_TIMEOUT, "call_timeout": options.call_timeout}
        self.settings = {
            "secret": secrets.token_hex(32),
            "lease": LEASE,
            "staging_bytes": "1MiB",
            "allow_dial": "0.0.0.0/0",  # the names are only ever the fleet's own
            "policy": policy | {"heartbeat": 0.25, "wave_blocks": 3, "name_timeout": PULL_TIMEOUT},
        }
        self.prompts = [Engine(self, "prompt", n, *shape) for n, shape in enumerate(PROMPTS)]
        self.decodes = [Engine(self, "decode", n, *shape) for n, shape in enumerate(DECODES)]
        self.members = [member for engine in self.engines for member in engine.members]
        # These are never killed, or growth in them could not be seen.
        self.survivors = [
            engines[number].devices[0]
            for engines in (self.prompts, self.decodes)
            for number in (0, 2)
        ]
