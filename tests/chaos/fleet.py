"""The engines, their processes, and the ledger of the blocks that are on offer."""

import asyncio
import itertools
import secrets
import socket
import time

import msgspec

from pdkv.tools.rig.child import ChildProcess
from tests.chaos import worker

# (ranks, block size, order). Unequal pairs must be staged, and equal ones go direct.
PROMPTS = [(1, 16, "NHD"), (1, 8, "HND"), (2, 16, "NHD"), (1, 16, "NHD")]
DECODES = [(1, 16, "NHD"), (1, 32, "NHD"), (2, 16, "NHD"), (1, 16, "NHD")]
AGENTS = [(1, 16, "NHD"), (1, 8, "HND"), (2, 16, "NHD"), (1, 16, "NHD")]  # these offer and pull
BACKENDS = {
    "default": {},
    "hixl": {"transfer_backend": "hixl"},
    "hixl_cs": {"transfer_backend": "hixl", "local_comm_res": '{"version": "1.3"}'},
}
LEASE = 2.0
PULL_TIMEOUT = 2.0
LONGEST_FAULT = 2 * LEASE
PATIENCE = 60.0  # far longer than any fault lasts

# For each kind of engine with several devices: the role of a device, and that of its desk.
_ROLES_OVER_RANKS = {
    "prompt": ("rank", "desk"),
    "decode": ("decode", None),
    "agent": ("agent rank", "agent desk"),
}
_FIRST_PORT = 26000
_LIBRARY_FAULTS = (
    "pull:TIMEOUT,chance=0.001,landed=0.3,late,seed=1; pull:FAILED,chance=0.001,landed=0.6,seed=2;"
    "pull:DEVICE_OUT_OF_MEMORY,chance=0.003,seed=3; pull:delay=0.01,chance=0.02,landed=0.5,seed=4;"
    "pull:FEATURE_NOT_ENABLED,chance=0.001,landed=0.5,seed=5; pull:reused;"
    # Slow links and unlinks give the other end time to cross them with its own.
    "link:LINK_FAILED,chance=0.03,seed=8; link:delay=0.02,chance=0.3,seed=9;"
    "unlink:delay=0.02,chance=0.3,seed=10"
)
# These engines have verify="all" and links that lie. The others keep the default.
_VERIFYING = "decode-2", "decode-3", "agent-2"
_LIES = "pull:flip,chance=0.005,seed=6; pull:swap,chance=0.005,seed=7;"


class GoneError(Exception):
    """The process was killed before it answered."""


class Member:
    """A place in an engine, and the process that fills it now."""

    def __init__(self, engine, role, name, shape):
        self.engine = engine
        self.role = role
        self.name = name
        self.shape = shape
        self.address = f"{engine.host}:{_FIRST_PORT + len(engine.members)}"
        self.child = None
        self.up = False
        self.stopped = []  # [from, until] for each SIGSTOP
        self.lock = asyncio.Lock()  # held while it is being struck or restarted
        self._numbers = itertools.count()
        self._waiting = {}
        engine.members.append(self)

    async def start(self):
        fleet = self.engine.fleet
        env = {"CHAOS_NAME": self.name, "PDKV_SIM_FAULTS": _LIBRARY_FAULTS} | fleet.env
        if self.engine.name in _VERIFYING:
            env |= {"PDKV_VERIFY": "all", "PDKV_SIM_FAULTS": _LIES + _LIBRARY_FAULTS}
        self.child = ChildProcess(worker.main, env=env, prefix=self.engine.prefix)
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

    def kill_and_forget(self):
        """Kills it in the middle of a run. A head's offers go with it."""
        self.kill()
        if self is self.engine.head:
            self.engine.look_for_leaks(older_than=PATIENCE / 2)
            self.engine.forget_offers()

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
    """The processes of one engine, whose `kind` is prompt, decode, or agent (which does both).

    `head` is the one that offers and holds: its desk over ranks, or else its first device.
    """

    def __init__(self, fleet, kind, number, shape):
        ranks, block_size, layout = shape
        self.fleet = fleet
        self.kind = kind
        self.name = f"{kind}-{number}"
        self.block_size = block_size
        self.number = len(fleet.engines)
        self.host, self.prefix = fleet.network.add_host(self.number)
        self.members = []
        self.kills = 0
        device_role, desk_role = _ROLES_OVER_RANKS[kind] if ranks > 1 else (kind, None)
        self.devices = []
        for rank in range(ranks):
            name = f"{self.name}.{rank}" if ranks > 1 else self.name
            cache = {"block_size": block_size, "layout": layout, "world_size": ranks, "rank": rank}
            self.devices.append(Member(self, device_role, name, cache))
        self.head = Member(self, desk_role, self.name, None) if desk_role else self.devices[0]
        self.forget_offers()
        fleet.engines.append(self)

    async def start(self):
        await asyncio.gather(*(device.start() for device in self.devices))
        if self.head not in self.devices:
            await self.head.start()

    def forget_offers(self):
        self.free = list(worker.OFFER_BLOCKS)  # a stack, so that the last released is the next used
        self.offered = {}  # request: (blocks, since)

    def on_release(self, request, blocks, reason):
        record = self.fleet.record
        if self.offered.pop(request, (None,))[0] != blocks:
            record.violation("double release", f"{self.name} released request {request} again")
            return
        record.releases[reason] += 1
        if self.head not in self.devices:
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
        self.network = network
        self.record = record
        self.engines = []
        self.one_way = options.backend != "default"  # whether a link serves only its dialler
        self.env = {
            "CHAOS_LOG": options.log,
            "CHAOS_PLANT": "yes" if options.plant else "",
            "OPENBLAS_NUM_THREADS": "1",  # or NumPy starts a thread for each core
        }
        policy = {"pull_timeout": PULL_TIMEOUT, "call_timeout": options.call_timeout}
        self.settings = {
            "secret": secrets.token_hex(32),
            "backend_options": BACKENDS[options.backend],
            "lease": LEASE,
            "staging_bytes": "1MiB",
            "allow_dial": "0.0.0.0/0",  # the names are only ever the fleet's own
            "policy": policy | {"heartbeat": 0.25, "wave_blocks": 3, "name_timeout": PULL_TIMEOUT},
        }
        prompts = [Engine(self, "prompt", n, shape) for n, shape in enumerate(PROMPTS)]
        decodes = [Engine(self, "decode", n, shape) for n, shape in enumerate(DECODES)]
        self.agents = [Engine(self, "agent", n, shape) for n, shape in enumerate(AGENTS)]
        # An agent is the prompt side of some requests and the decode side of others.
        self.prompts = prompts + self.agents
        self.decodes = decodes + self.agents
        self.pairs = [(p, d) for p in self.prompts for d in self.decodes if p is not d]
        self.members = [member for engine in self.engines for member in engine.members]
        # These are never killed, or growth in them could not be seen.
        self.survivors = []
        for engines in (prompts, decodes, self.agents):
            self.survivors += [engines[0].devices[0], engines[2].devices[0]]

    async def change_links(self, decode, command, prompts):
        """Has each live device of `decode` "link" to those engines, or "unlink" from them."""
        addresses = [prompt.head.address for prompt in prompts if prompt is not decode]
        await answers_of(device.ask(command, addresses=addresses) for device in decode.devices)


async def answers_of(futures):
    """Each future's answer, or None from a process that was killed."""
    given = []
    for future in list(futures):
        try:
            given.append(await future)
        except GoneError:
            given.append(None)
    return given
