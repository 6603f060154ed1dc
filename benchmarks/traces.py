"""Reads a request trace: a JSON object on each line, of which two keys are used."""

from typing import Annotated

import click
import msgspec

MOST_TOKENS = 1 << 21  # the caches are sized to hold the longest request


class Request(msgspec.Struct, frozen=True):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e18)]  # milliseconds
    input_length: Annotated[int, msgspec.Meta(ge=1, le=MOST_TOKENS)]  # tokens


def read_trace(path, most):
    """The first `most` requests to arrive. Every line is checked, whether it is used or not."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise click.ClickException(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise click.ClickException(f"{path}, line {line}: not UTF-8; save it as UTF-8") from None
    requests = []
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip():
            continue
        try:
            requests.append(msgspec.json.decode(line, type=Request, strict=False))
        except msgspec.DecodeError as error:
            raise click.ClickException(
                f"{path}, line {number}: {error}; each line must be one object, such as "
                '{"timestamp": 1500, "input_length": 4096}'
            ) from None
    if not requests:
        raise click.ClickException(f"{path} has no requests")
    first = sorted(requests, key=lambda request: request.timestamp)[:most]
    if first[0].timestamp == first[-1].timestamp:
        remedy = "raise --requests" if len(first) < len(requests) else "add a later request"
        raise click.ClickException(
            f"{path}: every request to replay ({len(first)} of {len(requests)}) has the timestamp "
            f"{first[0].timestamp:.15g}, so there is no rate to scale to a load; {remedy}"
        )
    return first
