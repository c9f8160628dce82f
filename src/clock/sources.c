/*
 * sources.c
 *	  Opens each clock that can be tested by name (see FOR_EACH_CLOCK), and reads it back to back.
 */
#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <unistd.h>

#include "clock/counter.h"
#include "clock/diagnose.h"

/*
 * The High Precision Event Timer (HPET), which is read through a read-only mapping of its block of registers.
 */

#define BLOCK_SIZE_BYTES 1024
#define MAIN_COUNTER_OFFSET 0xF0

/* The capabilities register, at offset 0, has flags in its low half and the period in femtoseconds in its high half. */
#define FLAG_64_BIT (1 << 13)
#define FEMTOSECONDS_PER_NS 1e6
#define LONGEST_PERIOD_FS 100000000

/* Sets hpet->registers, or returns why the device cannot be mapped. */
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

	/* A 32-bit CPU would read the halves of a 64-bit counter at different times, so it uses only the low half. */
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
 * The named clocks. The macros below generate separate loops for each clock, so that a loop holds nothing but the read
 * and one store.
 */

#ifdef __linux__
#include <sys/syscall.h>
#endif

/* The "syscall" clock needs a 64-bit build: on 32-bit Linux, the kernel's timespec may differ from the C library's. */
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

/* Opens the cycle counter. A counter that trust.c judges COUNTER_DOUBTED can still be tested. */
static ClockProblem
OpenCounter(Clock *clock)
{
	const char *obstacle;

	/* Called for its side effect: if a check of the counter is due, it makes one, which may rule the counter out. */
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

/*
 * A server that reads the clock through the vDSO may never make the clock_gettime system call. A seccomp filter that
 * was built from a trace of such a server may therefore forbid the call.
 */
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

/*
 * One clock's loop. It takes "reads" readings, and passes each one's difference from the reading before to USE_STEP,
 * which the function that expands READ_LOOP defines.
 */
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
 * Each step is added to the histogram one read late. The address to increment depends on the reading, so an immediate
 * increment would have to wait for the counter. That would hold up the next read, and add half to its cost.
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

int64_t
RecordReads(Clock *clock, int64_t previous, int reads, int64_t *steps)
{
#define USE_STEP(ticks) (steps[i] = (ticks))
	READ_LOOP();
#undef USE_STEP
	return previous;
}

int64_t
ReadClock(Clock *clock)
{
	int64_t steps[2];

	return RecordReads(clock, 0, 2, steps);
}

/*
 * Returns the time of the fastest of five bursts of reads. A process that is preempted in one burst comes back with a
 * fresh time slice, so the next burst is likely to be undisturbed.
 */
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

/* The bursts are timed by the system clock, which may be far slower, so the time of an empty burst is subtracted. */
double
QuickReadCost(Clock *clock, int reads)
{
	int64_t elapsed = TimeBestBurst(clock, reads) - TimeBestBurst(clock, 0);

	return elapsed > 0 ? (double) elapsed / reads : 0;
}
