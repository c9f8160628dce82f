/*
 * excerpt.c
 *	  Keeps chosen parts of a long text. The functions are documented in excerpt.h.
 */
#include "postgres.h"

#include "statement/excerpt.h"
#include "statement/statement.h"

#define JOINT " " ELLIPSIS " "
#define JOINT_LENGTH (ELLIPSIS_LENGTH + 2)

/* Adds a part, and leaves room in the buffer for the JOINT before it. */
static void
AddPart(Excerpt *excerpt, int64 from, int length)
{
	const ExcerptPart *last = &excerpt->parts[excerpt->part_count - 1];

	Assert(excerpt->part_count < lengthof(excerpt->parts) && from >= last->from + last->length);
	excerpt->parts[excerpt->part_count++] = (ExcerptPart){from, length, last->copy + last->length + JOINT_LENGTH};
}

Excerpt
PlanExcerpt(char *buffer, int size, int64 length, int64 landmark)
{
	int room = size - 1 - JOINT_LENGTH;
	int head = room / 4;
	int tail = room - head;
	Excerpt excerpt = {0, 1, {{0, length < size ? size - 1 : Max(head, 0), buffer}}};

	Assert(size > 0);
	if (length < size || room < 0)
		return excerpt;
	if (landmark > head && landmark < length - tail && tail > 2 * JOINT_LENGTH)
	{
		AddPart(&excerpt, landmark, tail / 2 - JOINT_LENGTH);
		tail -= tail / 2;
	}
	else if (landmark > 0 && landmark <= head)
	{
		/* What follows the landmark is then at the end of the first part, so that gets more room. */
		excerpt.parts[0].length = room / 2;
		tail = room - room / 2;
	}
	AddPart(&excerpt, length - tail, tail);
	return excerpt;
}

void
AppendToExcerpt(Excerpt *excerpt, const char *bytes, int64 length)
{
	for (const ExcerptPart *part = excerpt->parts; part < excerpt->parts + excerpt->part_count; part++)
	{
		int64 from = Max(excerpt->length, part->from);
		int64 to = Min(excerpt->length + length, part->from + part->length);

		if (from < to)
			memcpy(part->copy + (from - part->from), bytes + (from - excerpt->length), to - from);
	}
	excerpt->length += length;
}

/*
 * We do not know the encoding, but in any server encoding an ASCII byte is a whole character. So wherever a part was
 * cut, it is trimmed to the nearest ASCII byte that is not a space.
 */
void
FinishExcerpt(const Excerpt *excerpt)
{
	char *out = excerpt->parts[0].copy;

	for (int i = 0; i < excerpt->part_count; i++)
	{
		const ExcerptPart *part = &excerpt->parts[i];
		const char *start = part->copy;
		const char *end = start + Min(part->length, excerpt->length - part->from);

		while (i > 0 && start < end && (IS_HIGHBIT_SET(*start) || *start == ' '))
			start++;
		while (
			part->from + part->length < excerpt->length && start < end && (IS_HIGHBIT_SET(end[-1]) || end[-1] == ' '))
			end--;
		if (i > 0)
			out = (char *) memcpy(out, JOINT, JOINT_LENGTH) + JOINT_LENGTH;
		out = (char *) memmove(out, start, end - start) + (end - start);
	}
	*out = '\0';
}
