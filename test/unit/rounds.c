/*
 * rounds.c
 *	  What pg_tsc_compare makes of its runs, on a table of them.
 */
#include "clock/diagnose.h"
#include "tap.h"

#define ROUNDS 5

typedef struct Case
{
	const char *name;
	RunTime baseline[ROUNDS];
	RunTime runs[ROUNDS];
	double added_ns;
	bool starved;
	bool contradictory;
} Case;

static const Case cases[] = {
	{"quiet", {{100}, {101}, {99}, {100}, {100}}, {{150}, {152}, {149}, {150}, {150}}, 50},
	{"two rounds wait", {{100}, {300, 200}, {100}, {100}, {100}}, {{150}, {150}, {450, 300}, {150}, {150}}, 50},
	{"three rounds wait", {{100}, {300, 200}, {100}, {300, 200}, {100}}, {{150}, {450}, {450, 300}, {450}, {150}}, 50,
		true, true},
	{"every run waits alike", {{500, 400}, {500, 400}, {500, 400}, {500, 400}, {500, 400}},
		{{550, 400}, {550, 400}, {550, 400}, {550, 400}, {550, 400}}, 50, true},
	{"faster by chance", {{100}, {100}, {100}, {100}, {100}}, {{98}, {99}, {97}, {101}, {98}}, 0},
	{"far faster", {{100}, {100}, {100}, {100}, {100}}, {{60}, {60}, {60}, {60}, {60}}, 0, false, true},
	{"medians say twice, ratios say once", {{100}, {100}, {100}, {200}, {200}}, {{100}, {100}, {200}, {200}, {200}}, 0,
		false, true},
};

int
main(void)
{
	for (size_t i = 0; i < sizeof(cases) / sizeof(cases[0]); i++)
	{
		const Case *c = &cases[i];
		Slowdown slowdown = JudgeRounds(c->runs, c->baseline, ROUNDS);

		CHECK_FOR(c->name, Near(slowdown.added_ns, c->added_ns, 1));
		CHECK_FOR(c->name, slowdown.starved == c->starved);
		CHECK_FOR(c->name, slowdown.contradictory == c->contradictory);
	}
	return DoneTesting();
}
