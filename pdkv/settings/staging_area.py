"""How a staging area is cut into cells.

The transfer library reads registered memory by the ids of equal units, so a staging area is
registered as a row of cells, and every range that the pump lends is a whole number of them. Small
cells waste less room, but each cell in a read costs the library a little time.
"""

from typing import NamedTuple

_LEAST_CELLS = 512  # an area has from this many cells to twice as many, unless it is tiny
_LEAST_CELL_BYTES = 64
# An area has this many equal parts, and one range fills at most one; csrc/pump/area.h must agree.
# So a link can have one range being read, one waiting to be read, and two being gathered again.
_PARTS = 4


def _power_of_two_within(limit: int) -> int:
    return 1 << (limit.bit_length() - 1)


class AreaSize(NamedTuple):
    """The bytes in a staging area, and in each of its cells. Both are 0 with no staging."""

    nbytes: int = 0
    cell_bytes: int = 0

    @classmethod
    def of(cls, staging_bytes: int) -> "AreaSize":
        """The area that the setting `staging_bytes` gives.

        Cells are powers of two, so of any two areas the smaller cell divides the larger. Two sides
        with different settings can therefore read in units of the smaller cell.
        """
        cell_bytes = _power_of_two_within(max(_LEAST_CELL_BYTES, staging_bytes // _LEAST_CELLS))
        size = cls(staging_bytes // cell_bytes * cell_bytes, cell_bytes)
        return size if size.block_limit else cls()

    @property
    def block_limit(self) -> int:
        """The most bytes of one tensor's block that are staged as one: an eighth of the area."""
        return self.nbytes // 8 // _LEAST_CELL_BYTES * _LEAST_CELL_BYTES

    @property
    def part_bytes(self) -> int:
        """The most bytes in one range."""
        if not self.cell_bytes:
            return 0
        return self.nbytes // _PARTS // self.cell_bytes * self.cell_bytes
