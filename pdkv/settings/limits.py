"""Bounds on what peers and callers can make an agent hold. All are well above real use."""

CLUSTERS_PER_CALL = 16  # LLM-DataDist's documented limit, which it does not enforce
BLOCKS_PER_CALL = 60_000  # in one direct read; the backend cuts it into calls that fit any release
OFFERS = 65_536
PULLS = 65_536
HOLDS = 65_536
PEERS = 4_096
AWAITED_NAMES = 4_096
ATTACHMENT_BYTES = 1 << 20
QUEUED_DIGESTS = 4_096
DIGEST_BYTES = 32 << 20  # in one digest of more than two rows
SAMPLE_SPOTS, SAMPLE_BYTES = 256, 4 << 20  # in the sample with which a new link proves itself
REMEMBERED_OFFERS = 8_192
FAULT_REPORTS = 16
