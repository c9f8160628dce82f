/*
 * sums.c
 *	  Lays out the sums, and adds to them. An entry is complete before it is counted, so readers need no lock.
 */
#include "postgres.h"

#include "history/sums.h"
#include "report/view.h"

/* What a name takes of the text, on average. Most are short labels, and some are statements. */
#define TEXT_PER_NAME 80

#define CELLS_PER_INDEX_ENTRY 4

/* Past this, a cell is added a second time, which only takes room. */
#define MAX_PROBES 16

Size
SizeOfBlock(Counts counts)
{
	return sizeof(Census) + (Size) counts.cells * sizeof(Cell) + (Size) counts.steps * sizeof(Step) +
		(Size) counts.names * sizeof(NameEntry) + (Size) counts.waits * sizeof(WaitLabel) + counts.text;
}

Sums
LayOutBlock(char *block, Counts counts)
{
	Sums sums = {.census = (Census *) block};

	sums.cells = (Cell *) (sums.census + 1);
	sums.steps = (Step *) (sums.cells + counts.cells);
	sums.names = (NameEntry *) (sums.steps + counts.steps);
	sums.waits = (WaitLabel *) (sums.names + counts.names);
	sums.text = (char *) (sums.waits + counts.waits);
	return sums;
}

static uint32
SizeOfCellIndex(Counts room)
{
	return room.cells / CELLS_PER_INDEX_ENTRY + 1;
}

Size
SizeWithIndexes(Counts room)
{
	return MAXALIGN(SizeOfBlock(room)) + ((Size) 2 * room.names + SizeOfCellIndex(room)) * sizeof(uint32);
}

/* Cells get two thirds, and names the rest. */
Counts
FindRoom(Size bytes)
{
	Counts room = {.steps = MAX_STEPS, .waits = MAX_WAITS};
	Size third = (bytes - SizeWithIndexes(room) - MAXIMUM_ALIGNOF) / 3;

	room.cells = 2 * third / (sizeof(Cell) + sizeof(uint32) / CELLS_PER_INDEX_ENTRY);
	room.names = third / (sizeof(NameEntry) + 2 * sizeof(uint32) + TEXT_PER_NAME);
	room.text = room.names * TEXT_PER_NAME;
	return room;
}

Sums
LayOutWithIndexes(char *block, Counts room)
{
	Sums sums = LayOutBlock(block, room);

	sums.room = room;
	sums.name_index = (uint32 *) (block + MAXALIGN(SizeOfBlock(room)));
	sums.cell_index = sums.name_index + (Size) 2 * room.names;
	sums.cell_index_size = SizeOfCellIndex(room);
	return sums;
}

static inline uint32
Reduce(uint64 hash, uint32 size)
{
	return (uint32) (((hash >> 32) * size) >> 32);
}

/* Returns the entry that has the key, or the free one where it belongs. OTHER_NAME has none, and marks those. */
static uint32 *
ProbeNames(const Sums *sums, uint64 key)
{
	uint32 size = 2 * sums->room.names;
	uint32 at = Reduce(MixKey(key, 0), size);

	for (uint32 tries = 0; tries < size; tries++, at = at + 1 < size ? at + 1 : 0)
	{
		uint32 name = __atomic_load_n(&sums->name_index[at], __ATOMIC_ACQUIRE);

		if (name == OTHER_NAME || sums->names[name].key == key)
			break;
	}
	return &sums->name_index[at];
}

uint32
FindName(const Sums *sums, uint64 key)
{
	uint32 name = __atomic_load_n(ProbeNames(sums, key), __ATOMIC_ACQUIRE);

	return name != OTHER_NAME && sums->names[name].key == key ? name : NO_NAME;
}

void
IndexNames(Sums *sums)
{
	memset(sums->name_index, 0, (Size) 2 * sums->room.names * sizeof(uint32));
	for (uint32 name = FIXED_NAMES; name < sums->census->used.names; name++)
		*ProbeNames(sums, sums->names[name].key) = name;
}

uint32
AddName(Sums *sums, NameEntry name, const char *label, const char *remark)
{
	Counts *used = &sums->census->used;
	uint32 label_size = strlen(label) + 1;
	uint32 remark_size = strlen(remark) + 1;
	uint32 number = used->names;

	if (number == sums->room.names || used->text + label_size + remark_size > sums->room.text)
		return name.parent == NO_NAME ? OTHER_NAME : name.parent;
	name.label = used->text;
	name.uncounted_from = PG_INT32_MIN;
	name.uncounted_until = sums->census->forgotten_until;
	memcpy(sums->text + name.label, label, label_size);
	memcpy(sums->text + name.label + label_size, remark, remark_size);
	sums->names[number] = name;
	RELEASE(used->text, used->text + label_size + remark_size);
	RELEASE(used->names, number + 1);
	if (number >= FIXED_NAMES)
		RELEASE(*ProbeNames(sums, name.key), number);
	return number;
}

/* The numbers of wait events can change with a restart, so the history has their names. */
uint32
EnsureWait(Sums *sums, const char *label)
{
	uint32 count = sums->census->used.waits;
	WaitLabel wanted = {0};

	strlcpy(wanted.text, label, sizeof(wanted.text));
	for (uint32 wait = 0; wait < count; wait++)
		if (strcmp(sums->waits[wait].text, wanted.text) == 0)
			return wait;
	if (count == sums->room.waits)
		return OTHER_WAIT;
	sums->waits[count] = wanted;
	RELEASE(sums->census->used.waits, count + 1);
	return count;
}

void
ClearSums(Sums *sums, TimestampTz now)
{
	*sums->census = (Census){.reset_at = now, .forgotten_until = PG_INT32_MIN};
	IndexNames(sums);
	AddName(sums, (NameEntry){.parent = NO_NAME, .kind = ROW_OTHER}, "other", "");
	AddName(sums, (NameEntry){.parent = NO_NAME, .kind = ROW_OTHER}, HIDDEN_LABEL, "");
	EnsureWait(sums, "running");
	EnsureWait(sums, "Other");
}

void
AppendStep(Sums *sums, Step step)
{
	Counts *used = &sums->census->used;

	Assert(used->steps < sums->room.steps);
	step.first_cell = used->cells;
	sums->steps[used->steps] = step;
	RELEASE(used->steps, used->steps + 1);
}

void
AddCell(Sums *sums, Cell cell)
{
	Counts *used = &sums->census->used;
	uint32 first = sums->steps[used->steps - 1].first_cell;
	uint32 at = Reduce(MixKey(cell.name, (uint64) cell.wait << 32), sums->cell_index_size);

	for (int tries = 0; tries < MAX_PROBES; tries++, at = at + 1 < sums->cell_index_size ? at + 1 : 0)
	{
		uint32 known = sums->cell_index[at];

		if (known < first || known >= used->cells)
			break;
		if (sums->cells[known].name == cell.name && sums->cells[known].wait == cell.wait)
		{
			STORE(sums->cells[known].value, sums->cells[known].value + cell.value);
			return;
		}
	}
	Assert(used->cells < sums->room.cells);
	sums->cell_index[at] = used->cells;
	sums->cells[used->cells] = cell;
	RELEASE(used->cells, used->cells + 1);
}
