/*
 * hpet.c
 *	  Maps the HPET's register block, read-only.
 */
#include "diagnose/hpet.h"

#include <errno.h>
#include <fcntl.h>
#include <stddef.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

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
