// SPDX-License-Identifier: Apache-2.0
/*
 * Anonymous pages of noise. Each starts with how often it has been written, so
 * a stale copy is caught as surely as a wrong one.
 */

#include <err.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/random.h>

#include "load.h"

#define PAGE_WORDS	512
#define STAMP_WORDS	2
#define PAGES_PER_MB	256
#define MOST_PAGES	(64 << 18)
#define FREED		0
/* How many touches between two looks at the clock. */
#define BATCH		64

static uint64_t (*pages)[PAGE_WORDS];
static uint32_t *versions;
static uint64_t count, focus, seed, dice;

static void *reserve(size_t bytes)
{
	void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
			    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	if (memory == MAP_FAILED)
		err(EXIT_FAILURE, "mmap");
	return memory;
}

static void free_pages(uint64_t first, uint64_t end)
{
	if (madvise(pages[first], (end - first) * sizeof(*pages), MADV_DONTNEED))
		err(EXIT_FAILURE, "madvise");
	while (first < end)
		versions[first++] = FREED;
}

static uint64_t stamp(uint64_t page)
{
	return (page << 32 | versions[page]) ^ seed;
}

static void expect(uint64_t page, int word, uint64_t found, uint64_t expected)
{
	if (found != expected)
		errx(EXIT_FAILURE, "page %" PRIu64 " word %d is %#" PRIx64 ", not %#" PRIx64,
		     page, word, found, expected);
}

static void walk(uint64_t page, bool fill)
{
	uint64_t noise = seed + page * PAGE_WORDS * 0x9E3779B97F4A7C15;

	for (int word = 0; word < PAGE_WORDS; word++) {
		uint64_t value = word < STAMP_WORDS ? stamp(page) : next_random(&noise);

		if (fill)
			pages[page][word] = value;
		else
			expect(page, word, pages[page][word], value);
	}
}

uint64_t pages_resize(uint64_t mb)
{
	if (mb > MOST_PAGES / PAGES_PER_MB)
		errx(2, "%" PRIu64 " MiB is too many: at most %d", mb, MOST_PAGES / PAGES_PER_MB);
	if (!pages) {
		pages = reserve(MOST_PAGES * sizeof(*pages));
		versions = reserve(MOST_PAGES * sizeof(*versions));
		if (getrandom(&seed, sizeof(seed), GRND_INSECURE) < 0)
			err(EXIT_FAILURE, "getrandom");
	}
	if (mb * PAGES_PER_MB < count)
		free_pages(mb * PAGES_PER_MB, count);
	for (; count < mb * PAGES_PER_MB; count++) {
		versions[count] = 1;
		walk(count, true);
	}
	return count = mb * PAGES_PER_MB;
}

uint64_t pages_focus(uint64_t mb)
{
	return focus = mb * PAGES_PER_MB;
}

uint64_t pages_thin(uint64_t percent)
{
	uint64_t freed = 0;

	for (uint64_t page = 0; page < count; page++) {
		if (next_random(&dice) % 100 < percent) {
			free_pages(page, page + 1);
			freed++;
		}
	}
	return freed;
}

static uint64_t update(uint64_t seconds, bool in_order)
{
	static uint64_t next;
	double end = now() + seconds;
	uint64_t touches = 0, among = focus && focus < count ? focus : count;

	while (count && now() < end) {
		for (int i = 0; i < BATCH; i++) {
			uint64_t page = (in_order ? next++ : next_random(&dice)) % among, expected;
			volatile uint64_t *words;

			if (versions[page] == FREED)
				continue;
			words = pages[page];
			expected = stamp(page);
			versions[page]++;
			/* The store comes first, so that a touch is one write fault. */
			words[1] = stamp(page);
			expect(page, 0, words[0], expected);
			words[0] = stamp(page);
			touches++;
		}
	}
	return touches;
}

uint64_t pages_touch(uint64_t seconds)
{
	return update(seconds, false);
}

uint64_t pages_sweep(uint64_t seconds)
{
	return update(seconds, true);
}

uint64_t pages_verify(uint64_t unused)
{
	uint64_t verified = 0;

	(void)unused;
	for (uint64_t page = 0; page < count; page++) {
		if (versions[page] != FREED) {
			walk(page, false);
			verified++;
		}
	}
	return verified;
}
