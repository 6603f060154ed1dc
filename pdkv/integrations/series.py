"""The series that pdkv adds to an engine's own /metrics, named as `pdkv monitor` names them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Series:
    help: str
    label: str | None = None
    is_histogram: bool = False  # of seconds; any other series is a counter


LATENCY = "pull_duration_seconds"
PHASES = "pull_phase_seconds"

# By name, without the prefix "pdkv_".
SERIES = {
    "loaded_tokens": Series("Tokens that every rank loaded."),
    "recomputed_tokens": Series("Tokens that pulls left for this engine to compute."),
    "repeated_prefills": Series("Requests whose lost KV was left to another prefill."),
    "skipped_tokens": Series("Tokens that pulls skipped as local prefix hits."),
    "pulled_bytes": Series("Bytes that crossed a link, kept or not."),
    "pulls": Series("Pulls, by the status of the first rank that failed.", label="status"),
    "unusable_tickets": Series("Requests that could not use their ticket, and made no pull."),
    "refused_tickets": Series("Tickets that were refused on arrival, by cause.", label="cause"),
    "reuse_tickets": Series(
        "Prefills that brought a ticket for a start of their prompt.", label="outcome"
    ),
    "offers": Series("Offers made."),
    "offers_released": Series("Offers that have ended.", label="reason"),
    "kept_requests": Series("Answers, by whether KV was kept for a next turn.", label="outcome"),
    "kept_ended": Series("Offers for a next turn that have ended.", label="reason"),
    LATENCY: Series("The time of a pull on its slowest rank.", is_histogram=True),
    PHASES: Series(
        "The part of that time in each phase that the pull went through.",
        label="phase",
        is_histogram=True,
    ),
}
