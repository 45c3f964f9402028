// SPDX-License-Identifier: Apache-2.0
/*
 * Replays a trace of working-set sizes over data that the guest keeps for good.
 *
 * The data is a ring of pages. Its MiBs alternate between anonymous memory and
 * a file that is read through the page cache. The working set is a stretch of
 * the ring: it grows at its head, into the coldest data, and shrinks at its
 * tail. Each row of the trace touches its whole working set once, at an even
 * pace, whether or not the guest keeps up.
 */

#include <err.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#include "load.h"

#define PATH		"/root/replay.data"
#define PAGE_WORDS	512
/* The other words repeat, so that LZ4 packs a page about 2.5 to one. */
#define NOISE_WORDS	190
#define PAGES_PER_MB	256
#define MOST_MB		(64 << 10)
#define MOST_ROWS	4096
/* Neighbouring pages are touched together, and such runs in a scattered order. */
#define RUN_PAGES	16
#define STRIDE		1000003
#define TICK_S		0.1
/* Work that is this late is dropped, as by a client that gives up. */
#define DEADLINE_S	1.0
/* No touch of a page in RAM takes this long, even under emulation. */
#define WAIT_S		50e-6

typedef uint64_t page_t[PAGE_WORDS];

static page_t *anonymous;
static int file;
static uint64_t seed, ring_runs, tail, last_runs, earlier_tail, earlier_runs;
static uint32_t rows[MOST_ROWS], row_count;

static bool is_in_file(uint64_t page)
{
	return page / PAGES_PER_MB % 2;
}

/* Where it is in its half of the data. */
static uint64_t place(uint64_t page)
{
	return page / PAGES_PER_MB / 2 * PAGES_PER_MB + page % PAGES_PER_MB;
}

static uint64_t noise_of(uint64_t page)
{
	return seed + page * PAGE_WORDS * 0x9E3779B97F4A7C15;
}

static void fill(page_t words, uint64_t page)
{
	uint64_t noise = noise_of(page);

	for (int word = 0; word < PAGE_WORDS; word++)
		words[word] = word < NOISE_WORDS ? next_random(&noise) : noise;
}

static void touch(uint64_t page)
{
	uint64_t noise = noise_of(page), expected = next_random(&noise), found;

	if (!is_in_file(page)) {
		volatile uint64_t *words = anonymous[place(page)];

		words[1] = expected;
		found = words[0];
	} else if (pread(file, &found, sizeof(found), place(page) * sizeof(page_t)) != sizeof(found)) {
		err(EXIT_FAILURE, PATH);
	}
	if (found != expected)
		errx(EXIT_FAILURE, "page %" PRIu64 " has %#" PRIx64 ", not %#" PRIx64,
		     page, found, expected);
}

uint64_t replay_fill(uint64_t mb)
{
	static page_t block[PAGES_PER_MB];

	if (anonymous || mb < 2 || mb > MOST_MB)
		errx(2, "cannot fill %" PRIu64 " MiB: fill once, with 2 to %d", mb, MOST_MB);
	anonymous = mmap(NULL, (mb + 1) / 2 << 20, PROT_READ | PROT_WRITE,
			 MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	file = open(PATH, O_RDWR | O_CREAT | O_TRUNC, 0600);
	if (anonymous == MAP_FAILED || file < 0 || getrandom(&seed, sizeof(seed), GRND_INSECURE) < 0)
		err(EXIT_FAILURE, "replay-fill");
	for (uint64_t first = 0; first < mb * PAGES_PER_MB; first += PAGES_PER_MB) {
		page_t *pages = is_in_file(first) ? block : anonymous + place(first);

		for (int i = 0; i < PAGES_PER_MB; i++)
			fill(pages[i], first + i);
		if (is_in_file(first) && write(file, block, sizeof(block)) != sizeof(block))
			err(EXIT_FAILURE, PATH);
	}
	if (fsync(file))
		err(EXIT_FAILURE, PATH);
	ring_runs = mb * PAGES_PER_MB / RUN_PAGES;
	return mb * PAGES_PER_MB;
}

uint64_t replay_sweep(uint64_t unused)
{
	(void)unused;
	for (uint64_t page = 0; page < ring_runs * RUN_PAGES; page++)
		touch(page);
	return ring_runs * RUN_PAGES;
}

uint64_t replay_row(uint64_t pages)
{
	if (row_count == MOST_ROWS || pages > ring_runs * RUN_PAGES)
		errx(2, "cannot add a row of %" PRIu64 " pages: fill more, and add at most %d",
		     pages, MOST_ROWS);
	rows[row_count++] = (pages + RUN_PAGES - 1) / RUN_PAGES;
	return row_count;
}

/* Returns how long it has waited for memory. */
static double touch_run(uint64_t run)
{
	double waited = 0, before = now();

	for (int i = 0; i < RUN_PAGES; i++) {
		double after;

		touch(run * RUN_PAGES + i);
		after = now();
		if (after - before > WAIT_S)
			waited += after - before;
		before = after;
	}
	return waited;
}

uint64_t replay_run(uint64_t row_ms)
{
	double began = now(), row_s = row_ms / 1e3, waited = 0;
	uint64_t offered = 0, done = 0;

	earlier_tail = tail;
	earlier_runs = last_runs;
	for (uint32_t row = 0; row < row_count; row++) {
		uint64_t runs = rows[row];

		if (runs < last_runs)
			tail += last_runs - runs;
		last_runs = runs;
		for (uint64_t i = 0; i < runs; i++) {
			double late = now() - began - (row + (double)i / runs) * row_s;

			if (late < -TICK_S)
				usleep(-late * 1e6);
			if (late > DEADLINE_S)
				continue;
			waited += touch_run((tail + i * STRIDE % runs) % ring_runs);
			done += RUN_PAGES;
		}
		offered += runs * RUN_PAGES;
	}
	while (now() < began + row_count * row_s)
		usleep(TICK_S * 1e6);
	row_count = 0;
	note("offered", offered);
	note("waited_us", waited * 1e6);
	return done;
}

uint64_t replay_rewind(uint64_t unused)
{
	(void)unused;
	tail = earlier_tail;
	last_runs = earlier_runs;
	return last_runs * RUN_PAGES;
}
