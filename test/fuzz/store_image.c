#include "store_image.h"

#include <isa-l/crc.h>

#define PAGES (STORE_DISK_SIZE / STORE_PAGE)
#define SECTOR 512
#define SUPERBLOCK_SPACING (64 * KIB)
#define DATA_OFFSET (192 * KIB)
#define AREA_SIZE (64 * KIB)
#define AREA_OFFSET (STORE_DISK_SIZE - 2 * AREA_SIZE)
#define LOG_ID 0x1d1d1d1d
#define COMMIT_HEADER_SIZE 32
#define RECORD_MAX 144

enum kind {
	COMMIT,
	STORE,
	LAYER,
	REMOVE,
	ASSIGN,
	PIECES,
	DROP,
	MOVE,
	EDIT_LOG,
	EDIT_SUPERBLOCK,
	DAMAGE,
	SHAPE,
	KINDS
};

uint8_t store_disk[STORE_DISK_SIZE];

static bool is_clean[PAGES];
static uint8_t *const log_start = store_disk + AREA_OFFSET;
static uint32_t commit_start, commit_end, last_record, sequence;

void store_image_touch(uint64_t offset, uint64_t len)
{
	for (uint64_t page = offset / STORE_PAGE; page * STORE_PAGE < offset + len; page++)
		is_clean[page] = false;
}

static void put(uint8_t *at, uint64_t value, size_t size)
{
	store_image_touch((uint64_t)(at - store_disk), size);
	memcpy(at, &value, size);
}

static void put_magic_and_crc(uint8_t *at, const char *magic, uint32_t len)
{
	uint64_t word;

	memcpy(&word, magic, sizeof(word));
	put(at, word, 8);
	put(at + 8, ~crc32_iscsi(at + 12, (int)len - 12, ~0U), 4);
}

/* A byte stands for itself, but the highest ones stand for the numbers at which limits lie. */
static uint32_t widen(uint8_t byte)
{
	static const uint32_t large[] = { 511,
					  512,
					  1023,
					  1024,
					  1030,
					  4096,
					  65535,
					  65536,
					  1 << 20,
					  (1 << 26) - 1,
					  1 << 26,
					  (1 << 26) + 1,
					  1 << 30,
					  UINT32_MAX / 2 + 1,
					  UINT32_MAX - 1,
					  UINT32_MAX };

	return byte < 256 - NVL_COUNT(large) ? byte : large[byte - (256 - NVL_COUNT(large))];
}

static void end_commit(void)
{
	uint8_t *commit = log_start + commit_start;

	put(commit + 12, commit_end - commit_start, 4);
	put(commit + 16, LOG_ID, 8);
	put(commit + 24, sequence++, 8);
	put_magic_and_crc(commit, "NVLVCOMT", commit_end - commit_start);
	commit_start = NVL_ROUND_UP(commit_end, STORE_PAGE);
	last_record = commit_end = commit_start + COMMIT_HEADER_SIZE;
}

static void add_record(const struct store_cell *cell, enum kind kind)
{
	static const uint16_t lengths[] = { [STORE] = 80,  [LAYER] = 144, [REMOVE] = 8, [ASSIGN] = 24,
					    [PIECES] = 24, [DROP] = 16,	  [MOVE] = 16 };
	uint8_t *record = log_start + commit_end;
	unsigned words = kind == PIECES ? cell->field[4] % 3 : 0, length = lengths[kind] + 8 * words;
	unsigned numbers = kind == STORE ? 1 : kind == LAYER ? 5 : (lengths[kind] - 8U) / 4;

	put(record, kind, 2);
	put(record + 2, length, 2);
	put(record + 4, widen(cell->layer), 4);
	for (size_t i = 0; i < numbers; i++)
		put(record + 8 + 4 * i, widen(cell->field[i]), 4);
	for (size_t i = 0; i < words; i++)
		put(record + 24 + 8 * i, cell->field[5 + i] == 0xff ? UINT64_MAX : cell->field[5 + i], 8);
	if (kind == STORE)
		put(record + 16, cell->field[1], 1);
	if (kind == LAYER) {
		put(record + 32, cell->field[5], 8);
		put(record + 48, cell->field[6], 1);
		put(record + 64, cell->field[7], 1);
		put(record + 80, cell->field[8], 1);
	}
	store_image_touch(AREA_OFFSET + commit_end, length);
	last_record = commit_end;
	commit_end += length;
}

static void build_log(const struct store_cell *cells, size_t count)
{
	commit_start = sequence = 0;
	last_record = commit_end = COMMIT_HEADER_SIZE;
	for (const struct store_cell *cell = cells; cell < cells + count; cell++) {
		enum kind kind = cell->kind % KINDS;

		if (kind == COMMIT && commit_end <= AREA_SIZE - STORE_PAGE)
			end_commit();
		else if (kind != COMMIT && kind <= MOVE && commit_end + RECORD_MAX <= AREA_SIZE)
			add_record(cell, kind);
		else if (kind == EDIT_LOG && last_record + cell->layer < commit_end)
			log_start[last_record + cell->layer] ^= cell->field[0];
	}
	end_commit();
}

static void build_superblock(uint8_t *at, const struct store_cell *shape)
{
	static const uint32_t pieces[] = { 1, 2, 3, 8, 64, 66 };
	uint32_t cluster_size = pieces[shape->field[0] % NVL_COUNT(pieces)] * STORE_PAGE;

	put(at + 12, 1, 4);
	put(at + 16, 1, 8);
	put(at + 32, 7, 8);
	put(at + 56, STORE_DISK_SIZE, 8);
	put(at + 64, shape->field[1] % 2 ? STORE_PAGE : SECTOR, 4);
	put(at + 68, STORE_PAGE, 4);
	put(at + 72, cluster_size, 4);
	put(at + 76, NVL_MIN(shape->field[2], (AREA_OFFSET - DATA_OFFSET) / cluster_size), 4);
	put(at + 80, DATA_OFFSET, 8);
	put(at + 88, AREA_OFFSET, 8);
	put(at + 96, AREA_SIZE, 8);
	put(at + 104, LOG_ID, 8);
	put(at + 112, (uint64_t)STORE_PAGE * (1 + shape->field[3] % 3), 8);
	put(at + 120, AREA_SIZE, 8);
	put(at + 132, widen(shape->field[4]), 4);
}

static void build_head(const struct store_cell *cells, size_t count)
{
	struct store_cell shape = { .field = { 1, 0, 12, 0, 8 } };

	for (const struct store_cell *cell = cells; cell < cells + count; cell++)
		if (cell->kind % KINDS == SHAPE)
			shape = *cell;
	put(store_disk + 16, 1, 8);
	put_magic_and_crc(store_disk, "NVLVSTOR", SECTOR);
	for (size_t copy = 0; copy < 2; copy++) {
		uint8_t *at = store_disk + (copy + 1) * SUPERBLOCK_SPACING;

		build_superblock(at, &shape);
		for (const struct store_cell *cell = cells; cell < cells + count; cell++)
			if (cell->kind % KINDS == EDIT_SUPERBLOCK && cell->layer >> copy & 1)
				put(at + 4 * (size_t)(cell->field[0] % 35),
				    (uint64_t)widen(cell->field[1]) << cell->field[2] % 32, 4);
		put_magic_and_crc(at, "NVLVSUPR", SECTOR);
	}
}

static void do_damage(const struct store_cell *cell)
{
	size_t page = cell->layer % (3 + AREA_SIZE / STORE_PAGE);
	uint8_t *at = page < 3 ? store_disk + page * SUPERBLOCK_SPACING : log_start + (page - 3) * STORE_PAGE;

	put(at + cell->field[0], at[cell->field[0]] ^ cell->field[1], 1);
}

void store_image_build(const struct store_cell *cells, size_t count)
{
	for (uint64_t page = 0; page < PAGES; page++) {
		if (is_clean[page])
			continue;
		memset(store_disk + page * STORE_PAGE, 0, STORE_PAGE);
		if (page >= DATA_OFFSET / STORE_PAGE && page < AREA_OFFSET / STORE_PAGE)
			memcpy(store_disk + page * STORE_PAGE, &page, sizeof(page));
		is_clean[page] = true;
	}
	build_log(cells, count);
	build_head(cells, count);
	for (const struct store_cell *cell = cells; cell < cells + count; cell++)
		if (cell->kind % KINDS == DAMAGE)
			do_damage(cell);
}
