// SPDX-License-Identifier: Apache-2.0
/*
 * Preloaded before an allocator, it keeps a sample of the live allocations. At SIGUSR2 it
 * overflows each of those, and writes how that went to /run/trials. It jumps out of the
 * allocator's abort(), and puts the bytes back.
 */

#include <dlfcn.h>
#include <fcntl.h>
#include <malloc.h>
#include <setjmp.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define ONE_IN 16
#define PLACES (64 << 10)
#define REAL(name) ({ static __typeof__(name) *real; real = real ?: dlsym(RTLD_NEXT, #name); })

enum ending { AT_ONCE, LATER, NEVER };

static struct sample {
	char *start;
	size_t size;
} samples[PLACES];

static sigjmp_buf caught;
static volatile bool is_trying;
static volatile size_t overwritten;
static char saved[16];

static uint64_t hash(const void *start)
{
	uint64_t value = (uintptr_t)start * 0x9e3779b97f4a7c15;

	return (value ^ value >> 29) * 0xbf58476d1ce4e5b9 >> 32;
}

static struct sample *place_of(const void *start)
{
	return &samples[hash(start) / ONE_IN % PLACES];
}

static void *note(void *start, size_t size)
{
	if (start && hash(start) % ONE_IN == 0)
		*place_of(start) = (struct sample){ start, size };
	return start;
}

static void *forget(void *start)
{
	if (place_of(start)->start == start)
		place_of(start)->start = NULL;
	return start;
}

void *malloc(size_t size)
{
	return note(REAL(malloc)(size), size);
}

void *calloc(size_t count, size_t size)
{
	return note(REAL(calloc)(count, size), count * size);
}

void *realloc(void *start, size_t size)
{
	return note(REAL(realloc)(forget(start), size), size);
}

void free(void *start)
{
	REAL(free)(forget(start));
}

/* Nobody reads the reports, and looking up their names would take most of the time. */
int dladdr(const void *address, Dl_info *info)
{
	(void)address, (void)info;
	return 0;
}

void abort(void)
{
	if (is_trying)
		siglongjmp(caught, 1);
	_exit(1);
}

static enum ending overflow(const struct sample *sample, size_t bytes)
{
	volatile char *end = sample->start + sample->size;
	volatile enum ending ending = AT_ONCE;

	overwritten = 0;
	is_trying = true;
	if (!sigsetjmp(caught, true)) {
		for (; overwritten < bytes; overwritten++) {
			saved[overwritten] = end[overwritten];
			end[overwritten] = 'x';
		}
		ending = LATER;
		/* That checks a canary, as free() would. */
		if (malloc_usable_size(sample->start) >= sample->size)
			ending = NEVER;
	}
	is_trying = false;
	memcpy((char *)end, saved, overwritten);
	return ending;
}

static void try_all(int number)
{
	int fd = open("/run/trials.new", O_WRONLY | O_CREAT | O_TRUNC, 0600);

	for (size_t bytes = 1; number == SIGUSR2 && bytes <= sizeof(saved);
	     bytes *= sizeof(saved)) {
		int counts[3] = { 0 };

		for (const struct sample *sample = samples; sample < samples + PLACES; sample++)
			if (sample->start)
				counts[overflow(sample, bytes)]++;
		dprintf(fd, "%d %d %d\n", counts[AT_ONCE], counts[LATER], counts[NEVER]);
	}
	close(fd);
	rename("/run/trials.new", "/run/trials");
}

__attribute__((constructor)) static void start(void)
{
	signal(SIGUSR2, try_all);
}
