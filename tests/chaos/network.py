"""Where the engines live: each on a loopback address, or each in a network namespace."""

import os
import subprocess


class Loopback:
    """Addresses that follow from the pid, so that two runs at once do not meet."""

    can_partition = False

    def add_host(self, number):
        """The host's address, and the words that run a command on it."""
        pid = os.getpid()
        return f"127.{64 + (pid >> 8) % 64}.{pid % 256}.{number + 1}", ()

    def close(self):
        pass


class Namespaces:
    """Hosts on a bridge, which is in a namespace too, so nothing here has a way out.

    The namespaces have no names. Each lasts as long as a process that waits on a pipe from this
    one, so they go however the run ends.
    """

    can_partition = True

    def __init__(self):
        self._keepers = []
        self._switch = self._add_namespace()
        self._ip(self._switch, "link add bridge0 up type bridge")

    def _add_namespace(self):
        command = ["unshare", "--net", "sh", "-c", "echo && exec cat"]
        keeper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._keepers.append(keeper)
        if not keeper.stdout.readline():
            raise SystemExit(
                "cannot make a network namespace: run as root, or under `unshare -r`, or pass "
                "--network loopback"
            )
        return keeper.pid

    def _inside(self, namespace):
        return "nsenter", "--target", str(namespace), "--net"

    def _ip(self, namespace, *commands):
        batch = [*self._inside(namespace), "ip", "-batch", "-"]
        subprocess.run(batch, input="\n".join(commands) + "\n", text=True, check=True)

    def add_host(self, number):
        host, address = self._add_namespace(), f"10.77.0.{number + 1}"
        self._ip(
            self._switch,
            f"link add port{number} type veth peer name eth0 netns {host}",
            f"link set port{number} master bridge0 up",
        )
        self._ip(host, "link set lo up", f"address add {address}/24 dev eth0", "link set eth0 up")
        return address, self._inside(host)

    def cut(self, number):
        """The host keeps its carrier, and its packets vanish."""
        self._ip(self._switch, f"link set port{number} nomaster")

    def heal(self, number):
        self._ip(self._switch, f"link set port{number} master bridge0")

    def close(self):
        for keeper in self._keepers:
            keeper.communicate()
