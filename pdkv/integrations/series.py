"""The series that pdkv adds to an engine's own /metrics. The names are `pdkv monitor`'s."""

# The name after "pdkv_": its label, if any, and its help.
COUNTERS = {
    "loaded_tokens": ("", "Tokens that every rank loaded."),
    "recomputed_tokens": ("", "Tokens that pulls left to recompute."),
    "skipped_tokens": ("", "Tokens that pulls skipped as local prefix hits."),
    "pulled_bytes": ("", "Bytes that crossed a link, kept or not."),
    "pulls": ("status", "Pulls, by the status of the rank that loaded least."),
    "unusable_tickets": ("", "Requests that could not use their ticket, and made no pull."),
    "refused_tickets": ("cause", "Tickets that were refused on arrival, by cause."),
    "offers": ("", "Offers made."),
    "offers_released": ("reason", "Offers that have ended."),
}
LATENCY, PHASES = "pull_duration_seconds", "pull_phase_seconds"
HISTOGRAMS = {
    LATENCY: ("", "The time of a pull on its slowest rank."),
    PHASES: ("phase", "The part of that time in each phase that the pull went through."),
}
