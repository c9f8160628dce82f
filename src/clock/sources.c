/*
 * sources.c
 *	  Maps the HPET's register block, read-only.
 */
#include <errno.h>
#include <fcntl.h>
#include <stddef.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <unistd.h>

#include "clock/clock.h"
#include "clock/counter.h"
#include "clock/diagnose.h"

#define BLOCK_SIZE_BYTES 1024
#define MAIN_COUNTER_OFFSET 0xF0

/* The first register holds flags in its low half, and the period in its high one. */
#define FLAG_64_BIT (1 << 13)
#define FEMTOSECONDS_PER_NS 1e6
#define LONGEST_PERIOD_FS 100000000

static HpetResult
MapRegisters(Hpet *hpet, const char *path)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC);
	struct stat file;
	void *registers = MAP_FAILED;

	if (fd < 0)
	{
		if (errno == EACCES || errno == EPERM)
			return HPET_DENIED;
		if (errno == EBUSY)
			return HPET_BUSY;
		return errno == ENOENT || errno == ENODEV || errno == ENXIO ? HPET_ABSENT : HPET_UNOPENABLE;
	}

	/* Reading past the end of a mapped file would raise SIGBUS. */
	if (fstat(fd, &file) == 0 && (S_ISCHR(file.st_mode) || file.st_size >= BLOCK_SIZE_BYTES))
		registers = mmap(NULL, BLOCK_SIZE_BYTES, PROT_READ, MAP_SHARED, fd, 0);
	close(fd);
	if (registers == MAP_FAILED)
		return HPET_UNMAPPABLE;
	hpet->registers = registers;
	return HPET_OK;
}

HpetResult
OpenHpet(Hpet *hpet, const char *path)
{
	HpetResult result;
	const volatile uint32_t *capabilities;
	uint32_t period_fs;

	*hpet = (Hpet){0};
	result = MapRegisters(hpet, path);
	if (result != HPET_OK)
		return result;

	capabilities = hpet->registers;
	period_fs = capabilities[1];
	if (period_fs == 0 || period_fs > LONGEST_PERIOD_FS)
	{
		CloseHpet(hpet);
		return HPET_INVALID;
	}

	/* A 32-bit CPU would read the two halves at different times. */
	hpet->is_64_bit = (capabilities[0] & FLAG_64_BIT) && sizeof(void *) >= sizeof(int64_t);
	hpet->counter = (const char *) hpet->registers + MAIN_COUNTER_OFFSET;
	hpet->scale = MakeScale(period_fs, FEMTOSECONDS_PER_NS);
	return HPET_OK;
}

void
CloseHpet(Hpet *hpet)
{
	if (hpet->registers)
		munmap(hpet->registers, BLOCK_SIZE_BYTES);
	hpet->registers = NULL;
}

/*
 * The named clocks. Each has its own loops, so that a loop holds nothing but
 * the read and one store.
 */

#ifdef __linux__
#include <sys/syscall.h>
#endif

/* On 32-bit Linux the system call's timespec need not be the C library's. */
#if defined(SYS_clock_gettime) && defined(__LP64__)
#define HAVE_CLOCK_SYSCALL true
#define CallKernelForTime(time) syscall(SYS_clock_gettime, SYSTEM_CLOCK, time)
#else
#define HAVE_CLOCK_SYSCALL false
#define CallKernelForTime(time) (void) (time)
#endif

static inline int64_t
ReadTimeOfDay(void)
{
	struct timeval now;

	gettimeofday(&now, NULL);
	return (int64_t) now.tv_sec * ONE_SECOND + now.tv_usec * ONE_MICROSECOND;
}

/* Reads the system clock as the C library does when the clock source has no vDSO support. */
static inline int64_t
ReadBySystemCall(void)
{
	struct timespec now = {0};

	CallKernelForTime(&now);
	return TimespecToNs(&now);
}

#define NAME_ENTRY(name, read) #name,

const char *
ClockName(ClockKind kind)
{
	static const char *const names[] = { FOR_EACH_CLOCK(NAME_ENTRY) };

	return names[kind];
}

static ClockProblem
OpenCounter(Clock *clock)
{
	const char *obstacle;

	GetCounterTrust();
	obstacle = PrepareCounter(COUNTER_DOUBTED, false);
	if (obstacle)
		return (ClockProblem){GetCpuFacts()->has_counter ? "unsteady" : "no counter", obstacle};
	obstacle = PrepareCounter(COUNTER_DOUBTED, clock->kind == KIND_tsc_ordered);
	if (obstacle)
		return (ClockProblem){"no rdtscp", obstacle};
	clock->scale = MakeScale(ONE_SECOND, GetCounterFrequency().hz);
	return (ClockProblem){0};
}

static bool
TrySystemCall(void)
{
	return ReadBySystemCall() != 0;
}

/* A server that has a vDSO may never make this call, so a filter made by watching one need not allow it. */
static ClockProblem
OpenSystemCallClock(void)
{
	const char *obstacle = WhyCallIsUnsafe(TrySystemCall);

	return (ClockProblem){obstacle ? "filtered" : NULL, obstacle};
}

static ClockProblem
OpenHpetClock(Clock *clock)
{
	static const ClockProblem problems[] = {
		[HPET_OK] = {0},
		[HPET_ABSENT] = {"no device", HPET_DEVICE " does not exist"},
		[HPET_DENIED] = {"no access", "the server's operating-system user may not read " HPET_DEVICE},
		[HPET_BUSY] = {"busy", "all the timers of " HPET_DEVICE " are in use"},
		[HPET_UNOPENABLE] = {"no open", HPET_DEVICE " could not be opened"},
		[HPET_UNMAPPABLE] = {"no mmap", "the kernel does not let " HPET_DEVICE " be mapped"},
		[HPET_INVALID] = {"bad device", HPET_DEVICE " reports an impossible period"},
	};
	HpetResult result = OpenHpet(&clock->hpet, HPET_DEVICE);

	clock->scale = clock->hpet.scale;
	return problems[result];
}

/* Makes a clock ready to read, unless there is a problem. */
ClockProblem
OpenClock(Clock *clock, ClockKind kind)
{
	*clock = (Clock){.kind = kind, .scale = SCALE_NS};
	if (kind == KIND_tsc || kind == KIND_tsc_ordered)
		return OpenCounter(clock);
	if (kind == KIND_hpet)
		return OpenHpetClock(clock);
	if ((kind == KIND_syscall && !HAVE_CLOCK_SYSCALL) || (kind == KIND_monotonic_raw && !HAVE_RAW_CLOCK))
		return (ClockProblem){"no support", "this platform does not have it"};
	if (kind == KIND_syscall)
		return OpenSystemCallClock();
	return (ClockProblem){0};
}

void
CloseClock(Clock *clock)
{
	CloseHpet(&clock->hpet);
}

/* Takes "reads" readings after "previous", and runs USE_STEP with the i-th difference. */
#define LOOP_CASE(name, read) \
	case KIND_##name: \
		for (int i = 0; i < reads; i++) \
		{ \
			int64_t now = (read); \
\
			USE_STEP(TicksBetween(previous, now)); \
			previous = now; \
		} \
		break;

#define READ_LOOP() \
	switch (clock->kind) \
	{ \
		FOR_EACH_CLOCK(LOOP_CASE) \
		default: \
			break; \
	}

/*
 * Counts the differences that follow the reading "previous", and returns the
 * last reading. Each is counted one read late: an increment that has to wait
 * for the counter would hold up the next read, and add half to its cost.
 */
int64_t
CountReads(Clock *clock, int64_t previous, int reads, Histogram *histogram)
{
	int64_t pending = 0;

#define USE_STEP(ticks) (i > 0 ? AddStep(histogram, pending) : (void) 0, pending = (ticks))
	READ_LOOP();
#undef USE_STEP
	AddStep(histogram, pending);
	return previous;
}

/* Like CountReads, but stores each difference, in ticks. */
int64_t
RecordReads(Clock *clock, int64_t previous, int reads, int64_t *steps)
{
#define USE_STEP(ticks) (steps[i] = (ticks))
	READ_LOOP();
#undef USE_STEP
	return previous;
}

/* Returns a reading to start a loop from, after one that warms the caches. */
int64_t
ReadClock(Clock *clock)
{
	int64_t steps[2];

	return RecordReads(clock, 0, 2, steps);
}

/* Returns how long the least disturbed of a few bursts took. A preempted process gets a fresh time slice. */
static int64_t
TimeBestBurst(Clock *clock, int reads)
{
	int64_t steps[MAX_BURST];
	int64_t best = INT64_MAX;

	for (int burst = 0; burst < 5; burst++)
	{
		int64_t start = ReadSystemClock();
		int64_t elapsed;

		RecordReads(clock, 0, reads, steps);
		elapsed = ReadSystemClock() - start;
		best = elapsed < best ? elapsed : best;
	}
	return best;
}

/* Returns the cost of a read, without that of timing it by a system clock that may be far slower. */
double
QuickReadCost(Clock *clock, int reads)
{
	int64_t elapsed = TimeBestBurst(clock, reads) - TimeBestBurst(clock, 0);

	return elapsed > 0 ? (double) elapsed / reads : 0;
}
