"""The keys that come from a shared secret: one for each use, so that none stands in for another."""

import functools
import hashlib
import hmac
from dataclasses import dataclass

import zmq
from zmq.utils import z85


@dataclass(frozen=True, repr=False)
class Keys:
    ticket: bytes  # signs tickets and invitations
    link: bytes  # for the simulator's links
    # ZeroMQ's CURVE key pairs, for the control connections.
    server_secret: bytes
    server_public: bytes
    client_secret: bytes
    client_public: bytes


@functools.lru_cache(maxsize=16)
def derive(secret: bytes) -> Keys:
    # This is slow on purpose: with a signed ticket, any API client can test guesses at the secret.
    root = hashlib.pbkdf2_hmac("sha256", secret, b"pdkv secret 1", 100_000)

    def key(use: bytes) -> bytes:
        return hmac.digest(root, use, "sha256")

    server = z85.encode(key(b"server"))
    client = z85.encode(key(b"client"))
    return Keys(
        ticket=key(b"ticket"),
        link=key(b"link"),
        server_secret=server,
        server_public=zmq.curve_public(server),
        client_secret=client,
        client_public=zmq.curve_public(client),
    )
