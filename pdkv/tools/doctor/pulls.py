"""Whole pulls between two real agents: by each path, verified, converted, and timed."""

import statistics

from msgspec.structs import replace

import pdkv
from pdkv.tools.doctor.cache import BLOCK_SIZE, Form
from pdkv.tools.doctor.engine import DoctorEngine
from pdkv.tools.doctor.findings import Answer
from pdkv.tools.doctor.pair import SMALL, SMALL_PULL, EnginePair

# One block of one tensor is 32 KiB, as in a 70B model over eight devices.
_SHORT = Form(tensors=16, blocks=128)
_SHORT_PULL = 96 * BLOCK_SIZE  # tokens, in 48 MiB
_LONG = Form(tensors=160, blocks=320)
_LONG_PULL = 256 * BLOCK_SIZE  # in 1.25 GiB
_PULLS = 3

_FLOAT16 = replace(SMALL, tensors=2, heads=2)
_SCALED_FLOAT16 = replace(_FLOAT16, quantised=True)
_SCALED_BFLOAT16 = replace(_SCALED_FLOAT16, floats="bfloat16")
# The prompt side's cache, and the decode side's. The last pair is vllm-ascend's C8.
CONVERSIONS = {
    "into_nz": (_FLOAT16, replace(_FLOAT16, layout="NZ")),
    "out_of_nz": (replace(_FLOAT16, layout="NZ"), _FLOAT16),
    "float16_to_int8": (_SCALED_FLOAT16, replace(_SCALED_FLOAT16, holds_int8=True)),
    "bfloat16_to_int8_in_nz": (
        _SCALED_BFLOAT16,
        replace(_SCALED_BFLOAT16, holds_int8=True, layout="NZ"),
    ),
}


def by_path(path: str, pair: EnginePair) -> Answer:
    pair.hold(_SHORT, _SHORT_PULL)
    return _pull_a_few(pair, path)


def converted(source: Form, target: Form, pair: EnginePair) -> Answer:
    """Whether the devices' copiers reorder and quantise exactly as NumPy does."""
    pair.hold(source, SMALL_PULL, target)
    return _pull_a_few(pair, "staged")


def _pull_a_few(pair: EnginePair, path: str) -> Answer:
    pair.serve()
    pair.connect(path)
    rate = max(pair.pull() for _ in range(_PULLS))
    return pair.answer("ok", f"every byte is right in {_PULLS} pulls, the best at {rate:.1f} GB/s")


def verify(pair: EnginePair) -> Answer:
    """Whether the two devices' digests agree on right bytes, and what the digests cost."""
    pair.hold(_SHORT, _SHORT_PULL)
    pair.serve()
    rates = pair.facts["gb_s"] = {}
    for setting in ("all", "sample", "off"):
        pair.connect(verify=setting)
        rates[setting] = round(max(pair.pull() for _ in range(_PULLS)), 3)
    checked = min(pull["verified_bytes"] for pull in pair.pulls[:_PULLS])
    whole = _SHORT.tensors * _SHORT.page_bytes * _SHORT_PULL // BLOCK_SIZE
    if checked < whole:
        raise pdkv.PdkvError(f"verify='all' compared only {checked:,} of {whole:,} bytes")
    speeds = ", ".join(f"{setting} {rate:.1f}" for setting, rate in rates.items())
    return pair.answer("ok", f"the two sides' digests agree; GB/s with verify: {speeds}")


def share_of_the_link(pair: EnginePair) -> Answer:
    """How close whole pulls come to the bare library's best."""
    if pair.subject.decode.npu:
        pair.hold(_LONG, _LONG_PULL)
    else:  # a simulated figure says nothing about a link, so it is not worth gigabytes of memory
        pair.hold(_SHORT, _SHORT_PULL)
    pair.serve()
    pair.connect()
    rates = {"idle": statistics.median(pair.pull() for _ in range(_PULLS))}
    for side in pair.sides.values():
        side.run(DoctorEngine.keep_busy)
    rates["busy"] = statistics.median(pair.pull() for _ in range(_PULLS))
    peak = pair.subject.peak_gb_s
    shares = {}
    phrases = []
    for activity, rate in rates.items():
        phrase = f"{rate:.1f} GB/s beside {activity} engines"
        if peak:
            shares[activity] = round(rate / peak, 3)
            phrase += f", {shares[activity]:.2f} of the peak"
        phrases.append(phrase)
    pair.facts |= {"gb_s": rates, "peak_gb_s": peak, "shares": shares}
    return pair.answer("ok", "; ".join(phrases))
