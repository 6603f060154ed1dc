"""Puts a gate in front of the library's data port, or says why an agent must not start without.

The library's handshake has no authentication, and whoever links can read and write the whole cache.
core/links/admissions.py decides whom the gate admits.
"""

import errno

from pdkv import _native
from pdkv.errors import PdkvError
from pdkv.settings.parse import is_loopback
from pdkv.settings.settings import Settings
from pdkv.status import Status


def set_gate(host: str, port: int, settings: Settings, *, simulated: bool) -> _native.Gate | None:
    """Gate `host:port`, where the library has just begun to listen. None if it needs no gate."""
    if not settings.secret or settings.data_port_fenced:
        return None
    try:
        return _native.Gate(host, port)
    except (OSError, MemoryError) as error:
        # The simulator is safe without a gate, since its own handshake asks for the secret.
        if simulated or settings.insecure or is_loopback(host):
            return None
        raise PdkvError(
            f"whoever reaches the library's data port, {host}:{port}, can read and write the whole "
            f"cache, and pdkv cannot put a gate in front of it ({error}); {remedy_for(error)}",
            status=Status.FEATURE_NOT_ENABLED,
        ) from None


def remedy_for(error: Exception) -> str:
    fence = "let only your engines reach the ports in ports=, and then set data_port_fenced=True"
    if getattr(error, "errno", None) == errno.EPERM:
        return f"give this process the capability CAP_NET_ADMIN; or {fence}"
    return fence
