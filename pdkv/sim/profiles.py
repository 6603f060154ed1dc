"""Models of Ascend links: the time of one read, by its size.

The rates are those that Huawei publishes for reads from a remote device, in
benchmarks/performance_en.md of hicann/hixl at commit 9ed283b.
"""

from bisect import bisect_left
from dataclasses import dataclass

from pdkv.errors import InvalidArgumentError

_SIZES = tuple(16 * 1024 << doubling for doubling in range(8))  # 16 KiB to 2 MiB

# Decimal GB/s at each size. The RoCE rows are for two hosts. The HCCS rows are for one host, unless
# the name says two.
_RATES = {
    "a2-hccs": (1.39, 2.74, 5.50, 11.0, 22.0, 26.4, 27.0, 27.3),
    "a2-hccs-hixl_cs": (10.3, 15.5, 19.7, 22.8, 24.8, 25.8, 26.3, 26.8),
    "a2-roce": (0.70, 1.30, 2.71, 5.61, 11.1, 16.3, 24.0, 24.1),
    "a2-roce-hixl_cs": (18.1, 22.6, 23.3, 23.5, 23.6, 23.5, 23.5, 23.7),
    "a3-hccs": (15.0, 30.1, 52.6, 80.2, 110.3, 132.3, 143.6, 158.2),
    "a3-hccs-hixl_cs": (17.2, 34.8, 60.4, 88.5, 116.6, 136.3, 150.5, 165.3),
    "a3-hccs-two-hosts": (5.04, 10.1, 18.7, 32.6, 53.6, 78.0, 98.6, 117.5),
    "a3-roce": (10.7, 6.52, 10.6, 16.3, 22.9, 23.4, 23.4, 23.5),
    "a3-roce-hixl_cs": (17.8, 23.0, 23.5, 23.7, 23.7, 23.7, 23.7, 23.8),
}

PROFILES = tuple(_RATES)

# A2 has HCCS only inside a host. A3 has it between hosts too, where it is slower. Nothing is
# published for hixl_cs on that link, so it is charged the other engine's rates. Within one host,
# where both are published, hixl_cs is 3% to 16% faster.
_BETWEEN_HOSTS = {
    "a2-hccs": "a2-roce",
    "a2-hccs-hixl_cs": "a2-roce-hixl_cs",
    "a3-hccs": "a3-hccs-two-hosts",
    "a3-hccs-hixl_cs": "a3-hccs-two-hosts",
}


@dataclass(frozen=True)
class Profile:
    name: str
    times: tuple[float, ...]  # seconds for one read of each of _SIZES

    def seconds(self, nbytes: int) -> float:
        """The time of one read, on a straight line between the published sizes around it."""
        if nbytes <= _SIZES[0]:
            return self.times[0]
        if nbytes >= _SIZES[-1]:
            return self.times[-1] * nbytes / _SIZES[-1]
        above = bisect_left(_SIZES, nbytes)
        share = nbytes / _SIZES[above - 1] - 1  # from 0 to 1, since the sizes double
        return self.times[above - 1] * (1 - share) + self.times[above] * share


def find_profile(name: str, source: str) -> Profile:
    """The named profile. `source` is where the name came from, for the error if it is unknown."""
    if name not in _RATES:
        raise InvalidArgumentError(f"{source} is {name!r}: use one of {', '.join(PROFILES)}")
    rates = zip(_SIZES, _RATES[name], strict=True)
    return Profile(name, tuple(size / (rate * 1e9) for size, rate in rates))


def between_hosts(profile: Profile) -> Profile:
    """The profile of a link whose ends are on different hosts."""
    return find_profile(_BETWEEN_HOSTS.get(profile.name, profile.name), "profile")


def modelled_seconds(profile: str, nbytes: int) -> float:
    """The time that the named profile charges for one read of `nbytes`."""
    return find_profile(profile, "profile").seconds(nbytes)
