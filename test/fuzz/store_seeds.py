"""Stores for fuzz_store.c, in the cells of store_image.c."""

COMMIT, STORE, LAYER, REMOVE, ASSIGN, PIECES, DROP, MOVE, EDIT_LOG, EDIT_SUPERBLOCK, DAMAGE, SHAPE = range(12)
READ_ONLY, THICK, SNAPSHOT, HIDDEN, INFLATING = 1, 2, 4, 8, 16
OPAQUE, ALL_PIECES, NONE = 1, 2, 255


def cell(*fields):
    return bytes(fields).ljust(12, b"\0")


def layer(number, flags, size=4, backing=0, external=0):
    backed = size if backing or external else 0
    return cell(LAYER, number, flags, 1, size, backing, backed, number, number, external, ord("a") + number)


def pieces(number, index, cluster, word):
    return cell(PIECES, number, index, cluster, 0, 0, 1, word)


def store_seeds():
    commit = cell(COMMIT)
    start = cell(STORE, 0, 1, ord("s")) + layer(1, 0) + cell(ASSIGN, 1, 0, 0, 2, ALL_PIECES) + commit
    fork = layer(1, READ_ONLY | SNAPSHOT) + layer(2, 0, backing=1) + layer(3, 0, backing=1) + commit
    fork += pieces(2, 0, 2, 1) + cell(ASSIGN, 3, 1, NONE, 1, OPAQUE) + commit
    hidden = fork + layer(1, READ_ONLY | HIDDEN)
    for ending in (
        layer(2, THICK, size=2) + cell(ASSIGN, 2, 0, 2, 2, OPAQUE) + cell(DROP, 1, 0, 1) + cell(REMOVE, 1),
        layer(2, 0, external=9) + pieces(2, 1, 3, 1),
        fork + pieces(3, 1, 3, 1),
        hidden,
        hidden + cell(MOVE, 1, 0, 3) + cell(DROP, 1, 1, 1) + commit + cell(REMOVE, 1),
        fork + cell(ASSIGN, 2, 1, 3, 3, 0) + layer(2, THICK | INFLATING, backing=1),
        fork + cell(EDIT_LOG, 4, 1) + cell(DAMAGE, 4, 40, 1),
        fork + cell(EDIT_SUPERBLOCK, 1, 8, 9) + cell(DAMAGE, 2, 40, 1),
    ):
        for pieces_per_cluster in (1, 5):
            yield cell(SHAPE, 0, pieces_per_cluster, 0, 12, 0, 8) + start + ending
