"""Arrays for fuzz_array.c, in the cells of array_image.c."""

from collections.abc import Iterator

EDIT_FIELD, EDIT_TABLE, RESTAMP, SET_STATE, DAMAGE_HEADER, EDIT_BITMAP, DAMAGE_BITMAP, SHRINK = range(8)
RAID0, RAID1, CONCAT, NO_SUPERBLOCK, THREE_MEMBERS, LARGE_BLOCKS, ODD_BLOCKS = 0, 1, 2, 4, 8, 16, 32
MAY_DEGRADE, FORCE, HAS_WINNER = 1, 2, 4
FIRST, SECOND, SIDE, ALL = 0x11, 0x22, 0x88, 0xFF
STALE, REBUILDING, SESSION = 2, 3, 7


def array_seeds() -> Iterator[bytes]:
    stale = (RESTAMP, FIRST | SIDE, SESSION, 6, SET_STATE, FIRST | SIDE, 1, STALE, EDIT_BITMAP, ALL, 0, 5)
    split = (RESTAMP, FIRST, 8, 9, RESTAMP, SECOND, 9, 9)
    for shape in (RAID0, CONCAT | THREE_MEMBERS, CONCAT | NO_SUPERBLOCK, RAID1 | ODD_BLOCKS):
        yield bytes((shape, 0, 0, 0))
    for shape in (RAID1, RAID1 | NO_SUPERBLOCK, RAID1 | THREE_MEMBERS | LARGE_BLOCKS):
        yield bytes((shape, 0, 0, 0, *stale))
        yield bytes((shape, FIRST, FORCE, 0, *stale))
        yield bytes((shape, SECOND, MAY_DEGRADE, 0, DAMAGE_BITMAP, ALL, 9, 1))
        yield bytes((shape, SIDE, FORCE | HAS_WINNER, 1, *split))
        yield bytes((shape, 0, 0, 0, SET_STATE, ALL, 1, REBUILDING, DAMAGE_HEADER, 1, 40, 1, SHRINK, 2, 0, 1))
