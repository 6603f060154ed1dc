"""Bounds on what peers and callers can make an agent hold. docs/api.md says what happens past each.

All are well above real use.
"""

# ---- One request
#
# The longest contexts that are served have about 10 million tokens. In blocks of one token, such a
# prompt fits with six groups; and in blocks of 16, a prompt of ten times that length fits with ten.

TOKENS = 1 << 27
BLOCKS = 1 << 26  # the entries of its block tables, over all groups
# An iterator may be endless, which shows only once so many of its items have been read and stored.
ITERATOR_ITEMS = 1 << 24
# A pull from a pool has an entry for each block that it skips. It may skip so many, or as many as
# the cache has.
SKIPPED_BLOCKS = 1 << 20
NAME_CHARACTERS = 1024
IDENTITY_PARTS = 32  # with the name of the weights, which the agent may add
ATTACHMENT_BYTES = 1 << 20
REPORT_BYTES = 8 << 20  # enough for a million block ids
CONTEXT_BYTES = 1 << 30  # only its digest travels

# ---- One agent

MEMORY_BYTES = 1 << 50  # in any size that is given; far less is refused by the system
LAYERS = 65_536
CACHE_BLOCKS = 1 << 28  # in a pool, or a cache that we allocate: 256 GiB, in blocks of 1 KiB
OFFERS = 65_536
PULLS = 65_536
HOLDS = 65_536
TICKETS_PER_INVITATION = 16  # one for each prefill that a router starts for the request
UNCOLLECTED = 1 << 18  # ended offers that wait for `released()`; callbacks that wait to be run
REPORTS = 65_536  # that a rank has yet to deliver; that wait for `reports()`
LISTINGS = 65_536  # the names that a front keeps for other engines
PEERS = 4_096
AWAITED_NAMES = 4_096  # readers that wait for an offer of some name to be made
LOOKUPS = 256  # of host names at once; each takes a thread
RECLAIMS = 16  # calls of one pool's `reclaim` that have not returned; each takes a thread
QUEUED_DIGESTS = 4_096
LOG_LINES = 16_384  # that wait for the program's log handlers
LOG_LINE_CHARACTERS = 16_384
SPANS = 4_096  # of pulls and offers, that wait for the program's tracer
SPAN_PARTS = 32  # in one span: its phases, and its events of each kind
REMEMBERED_OFFERS = 8_192  # offers that have ended, so that a late reader can be told why
FAULT_REPORTS = 16  # the newest ones, which `stats()` shows

# ---- One message, or one call

# Anyone who can reach a control port can send a request, but replies come only from peers that we
# have dialled. The largest has an offer's block ids, at five bytes each.
REQUEST_BYTES = 16 << 20
REPLY_BYTES = REQUEST_BYTES + 5 * BLOCKS
PREFIXES = 1024  # whose digests a partial pull compares at once
CLUSTERS_PER_CALL = 16  # LLM-DataDist's documented limit, which it does not enforce
BLOCKS_PER_CALL = 60_000  # in one direct read; the pump cuts it into calls that fit any release
DIGEST_BYTES = 32 << 20  # that one digest covers, unless it has only one or two rows
SAMPLE_SPOTS = 256  # in the sample with which a new link proves itself
SAMPLE_BYTES = 4 << 20  # in that sample
