/*
 * compact.c
 *	  Merges old steps, and folds what took the least time into its parent.
 *
 * Every pass adds the cells again, over themselves, and so never needs a second copy.
 * Time is weighed by its step's length, so that the last hour counts for as much as
 * the last month, and a statement that is costly now pushes out one that was.
 */
#include "postgres.h"

#include <math.h>

#include "utils/memutils.h"

#include "history/compact.h"

/* A compaction leaves this much of the room in use at most, so that the next is far off. */
#define FILL 0.7

/* Names and cells are sorted by weight into classes. */
#define CLASSES_PER_DOUBLING 16
#define WEIGHT_CLASSES (44 * CLASSES_PER_DOUBLING)

/* A step's age is the length of those after it, so no change of the clock can make the history old. */
static const struct
{
	int32 until_age;
	uint16 beats;
} tiers[] = {
	{2 * BEATS_PER_HOUR, 1},
	{24 * BEATS_PER_HOUR, BEATS_PER_HOUR / 60},
	{7 * 24 * BEATS_PER_HOUR, BEATS_PER_HOUR / 6},
	{31 * 24 * BEATS_PER_HOUR, BEATS_PER_HOUR},
};

/* What a name and those below it took in one step. */
typedef struct Subtotal
{
	uint32 step;
	int64 us;
} Subtotal;

/* What a pass does besides merging steps: either, or neither. */
typedef struct Pass
{
	Sums *sums;
	int64 threshold_us;
	Subtotal *subtotals;
	const uint32 *new_names; /* for one that goes, that of the nearest above it that stays */
	const bool *stays;
} Pass;

static void *
AllocateForNames(const Sums *sums, Size size)
{
	return palloc_extended(sums->census->used.names * size, MCXT_ALLOC_HUGE | MCXT_ALLOC_ZERO);
}

static bool
HaveSameTimes(const Step *a, const Step *b)
{
	return a->start == b->start && a->beats == b->beats;
}

/* Returns the first step that is young enough to keep. */
static uint32
WidenSteps(Sums *sums)
{
	uint32 count = sums->census->used.steps;
	int32 age = 0;
	int tier = 0;

	for (uint32 i = count; i-- > 0;)
	{
		Step *step = &sums->steps[i];

		while (age >= tiers[tier].until_age)
			if (++tier == lengthof(tiers))
				return i + 1;
		step->beats = Max(step->beats, tiers[tier].beats);
		step->start = (int32) FloorToMultiple(step->start, step->beats);
		if (i + 1 == count || !HaveSameTimes(step, step + 1))
			age += tiers[tier].beats;
	}
	return 0;
}

static void
SumSubtrees(const Pass *pass, uint32 step, const Cell *cell, const Cell *end)
{
	for (; cell < end; cell++)
	{
		for (uint32 name = cell->name; name != NO_NAME; name = pass->sums->names[name].parent)
		{
			Subtotal *subtotal = &pass->subtotals[name];

			*subtotal = (Subtotal){
				step, (subtotal->step == step ? subtotal->us : 0) + (cell->wait == CALL_COUNT ? 0 : cell->value)};
		}
	}
}

static void
NoteUncounted(NameEntry *name, const Step *step)
{
	bool is_first = name->uncounted_from >= name->uncounted_until;

	name->uncounted_from = is_first ? step->start : Min(name->uncounted_from, step->start);
	name->uncounted_until = Max(is_first ? PG_INT32_MIN : name->uncounted_until, step->start + step->beats);
}

/* Returns false if the cell is a count that goes. */
static bool
FoldCell(const Pass *pass, const Step *step, Cell *cell)
{
	NameEntry *names = pass->sums->names;
	int64 least_us = pass->threshold_us * step->beats;
	uint32 name = cell->name;

	while (name != NO_NAME && pass->subtotals[name].us < least_us)
		name = names[name].parent;
	if (cell->wait == CALL_COUNT)
	{
		if (name != cell->name)
			NoteUncounted(&names[cell->name], step);
		return name == cell->name;
	}
	if (cell->name == OTHER_NAME && cell->wait != RUNNING && cell->value < least_us)
		cell->wait = OTHER_WAIT;
	if (name != cell->name && name != NO_NAME)
		names[name].has_folded = true;
	cell->name = name == NO_NAME ? OTHER_NAME : name;
	return true;
}

static bool
RenameCell(const Pass *pass, const Step *step, Cell *cell)
{
	Census *census = pass->sums->census;
	bool goes = cell->wait == CALL_COUNT && !pass->stays[cell->name];

	if (goes)
		census->forgotten_until = Max(census->forgotten_until, step->start + step->beats);
	cell->name = pass->new_names[cell->name];
	return !goes;
}

static void
MergeStep(Sums *sums, const Step *step)
{
	Step *last = sums->census->used.steps > 0 ? &sums->steps[sums->census->used.steps - 1] : NULL;

	if (last == NULL || !HaveSameTimes(last, step))
	{
		AppendStep(sums, *step);
		return;
	}
	last->lost_counts |= step->lost_counts;
	last->period_us = Max(last->period_us, step->period_us);
	last->watched_us += step->watched_us;
}

static void
RunPass(const Pass *pass, uint32 first_step)
{
	Sums *sums = pass->sums;
	Counts before = sums->census->used;

	sums->census->used.steps = sums->census->used.cells = 0;
	for (uint32 i = first_step; i < before.steps; i++)
	{
		Step step = sums->steps[i];
		const Cell *end = sums->cells + (i + 1 < before.steps ? sums->steps[i + 1].first_cell : before.cells);

		if (pass->subtotals)
			SumSubtrees(pass, i + 1, sums->cells + step.first_cell, end);
		MergeStep(sums, &step);
		for (const Cell *old = sums->cells + step.first_cell; old < end; old++)
		{
			Cell cell = *old;

			if (pass->subtotals ? FoldCell(pass, &step, &cell) : !pass->new_names || RenameCell(pass, &step, &cell))
				AddCell(sums, cell);
		}
	}
}

static int
ClassOfWeight(double weight)
{
	return (int) Min(CLASSES_PER_DOUBLING * log2(1 + weight), WEIGHT_CLASSES - 2);
}

/* Returns the least time per beat that at most so many cells' names have. */
static int64
FindThreshold(Sums *sums, uint32 most)
{
	Pass pass = {sums, 0, AllocateForNames(sums, sizeof(Subtotal))};
	uint32 counts[WEIGHT_CLASSES] = {0};
	int lowest = WEIGHT_CLASSES - 1;

	for (uint32 i = 0; i < sums->census->used.steps; i++)
	{
		const Cell *cell = sums->cells + sums->steps[i].first_cell;
		const Cell *end = sums->cells + EndOfStep(sums, i);

		for (SumSubtrees(&pass, i + 1, cell, end); cell < end; cell++)
			counts[ClassOfWeight((double) pass.subtotals[cell->name].us / sums->steps[i].beats)]++;
	}
	pfree(pass.subtotals);
	for (uint32 kept = 0; lowest > 0 && (kept += counts[lowest - 1]) <= most;)
		lowest--;
	return (int64) exp2((double) lowest / CLASSES_PER_DOUBLING);
}

/* Folding makes some cells too, so it may take another round. In the end a step has two cells, which always fit. */
static bool
FoldCells(Sums *sums, uint32 most)
{
	int64 threshold_us = 0;

	while (sums->census->used.cells > most && threshold_us < PG_INT64_MAX / 4 / PG_UINT16_MAX)
	{
		Pass pass = {sums, FindThreshold(sums, most - most / 8), AllocateForNames(sums, sizeof(Subtotal))};

		threshold_us = pass.threshold_us = Max(pass.threshold_us, 2 * threshold_us);
		RunPass(&pass, 0);
		pfree(pass.subtotals);
	}
	return threshold_us > 0;
}

static uint32
SizeOfText(const Sums *sums, uint32 name)
{
	return strlen(LabelOfName(sums, name)) + strlen(RemarkOfName(sums, name)) + 2;
}

/* Class 0 is for names without a cell below them, and 1 for those with only counts. A parent's is never lower. */
static uint16 *
ClassifyNames(const Sums *sums)
{
	double *weights = AllocateForNames(sums, sizeof(double));
	uint16 *classes = AllocateForNames(sums, sizeof(uint16));

	for (uint32 i = 0; i < sums->census->used.steps; i++)
	{
		for (const Cell *cell = sums->cells + sums->steps[i].first_cell; cell < sums->cells + EndOfStep(sums, i);
			 cell++)
		{
			weights[cell->name] += cell->wait == CALL_COUNT ? 0 : (double) cell->value / sums->steps[i].beats;
			classes[cell->name] = 1;
		}
	}
	for (uint32 name = sums->census->used.names; name-- > 0;)
	{
		uint32 parent = sums->names[name].parent;

		if (weights[name] > 0)
			classes[name] = Max(ClassOfWeight(weights[name]), 2);
		if (name < FIXED_NAMES)
			classes[name] = WEIGHT_CLASSES - 1;
		if (parent == NO_NAME)
			continue;
		weights[parent] += weights[name];
		classes[parent] = Max(classes[parent], Min(classes[name], 1));
	}
	pfree(weights);
	return classes;
}

/* Returns the lowest class that fits, with all above it. */
static int
FindLowestClass(const Sums *sums, const uint16 *classes, Counts room)
{
	Counts sizes[WEIGHT_CLASSES] = {0};
	Counts kept = {0};

	for (uint32 name = 0; name < sums->census->used.names; name++)
	{
		sizes[classes[name]].names++;
		sizes[classes[name]].text += SizeOfText(sums, name);
	}
	for (int class = WEIGHT_CLASSES - 1; class > 0; class --)
	{
		kept.names += sizes[class].names;
		kept.text += sizes[class].text;
		if (kept.names > FILL * room.names || kept.text > FILL * room.text)
			return Min(class + 1, WEIGHT_CLASSES - 1);
	}
	return 1;
}

/* Returns whether a name went that was in use. */
static bool
FoldNames(Sums *sums, Counts room)
{
	const uint16 *classes = ClassifyNames(sums);
	int lowest = FindLowestClass(sums, classes, room);
	uint32 *new_names = AllocateForNames(sums, sizeof(uint32));
	bool *stays = AllocateForNames(sums, sizeof(bool));
	Census *census = sums->census;
	Counts kept = {0};

	for (uint32 old = 0; old < census->used.names; old++)
	{
		NameEntry name = sums->names[old];
		uint32 size = SizeOfText(sums, old);

		name.parent = name.parent == NO_NAME ? NO_NAME : new_names[name.parent];
		stays[old] = classes[old] >= lowest;
		new_names[old] = stays[old] ? kept.names++ : name.parent == NO_NAME ? OTHER_NAME : name.parent;
		if (!stays[old])
		{
			sums->names[new_names[old]].has_folded |= classes[old] > 1;
			if (name.uncounted_from < name.uncounted_until)
				census->forgotten_until = Max(census->forgotten_until, name.uncounted_until);
			continue;
		}
		memmove(sums->text + kept.text, sums->text + name.label, size);
		name.label = kept.text;
		kept.text += size;
		sums->names[new_names[old]] = name;
	}
	census->used.names = kept.names;
	census->used.text = kept.text;
	RunPass(&(Pass){.sums = sums, .new_names = new_names, .stays = stays}, 0);
	IndexNames(sums);
	return lowest > 1;
}

void
CompactSums(Sums *sums, Counts room)
{
	bool has_folded;

	RunPass(&(Pass){sums}, WidenSteps(sums));
	has_folded = FoldNames(sums, room);
	has_folded |= FoldCells(sums, (uint32) (FILL * room.cells));
	sums->census->folds += has_folded;
}
