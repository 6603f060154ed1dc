"""Bounds on what peers and callers can make an agent hold. All are well above real use."""

CLUSTERS_PER_CALL = 16  # LLM-DataDist's documented limit, which it does not enforce
BLOCKS_PER_CALL = 60_000  # in one direct read; the pump cuts it into calls that fit any release
OFFERS = 65_536
PULLS = 65_536
HOLDS = 65_536
TICKETS_PER_INVITATION = 16  # one for each prefill that a router starts for the request
PEERS = 4_096
AWAITED_NAMES = 4_096  # readers that wait for an offer of some name to be made
LOOKUPS = 256  # of host names at once; each takes a thread
ATTACHMENT_BYTES = 1 << 20
QUEUED_DIGESTS = 4_096
DIGEST_BYTES = 32 << 20  # that one digest covers, unless it has only one or two rows
SAMPLE_SPOTS = 256  # in the sample with which a new link proves itself
SAMPLE_BYTES = 4 << 20  # in that sample
REMEMBERED_OFFERS = 8_192  # offers that have ended, so that a late reader can be told why
FAULT_REPORTS = 16  # the newest ones, which `stats()` shows
