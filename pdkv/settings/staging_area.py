"""How a staging area is cut into pages."""

from typing import NamedTuple

_PAGES = 512  # at least; each page that is read costs the library a little time
_LEAST_PAGE = 64
# As in csrc/pump/area.h. A range is at most one part. So a link can have one range being read, one
# waiting to be read, and two on their way back to be gathered into again.
_PARTS = 4


def _power_of_two_within(limit: int) -> int:
    return 1 << limit.bit_length() - 1


class AreaSize(NamedTuple):
    """Both are 0 with no staging."""

    nbytes: int = 0
    page_bytes: int = 0

    @classmethod
    def of(cls, staging_bytes: int) -> "AreaSize":
        """Pages are powers of two, so the smaller page of any two areas divides both."""
        page = _power_of_two_within(max(_LEAST_PAGE, staging_bytes // _PAGES))
        size = cls(staging_bytes // page * page, page)
        return size if size.block_limit else cls()

    @property
    def block_limit(self) -> int:
        """The most bytes in one block of one tensor that can be staged: an eighth of the area."""
        return self.nbytes // 8 // _LEAST_PAGE * _LEAST_PAGE

    @property
    def part_bytes(self) -> int:
        return self.nbytes // _PARTS // (self.page_bytes or 1) * self.page_bytes
