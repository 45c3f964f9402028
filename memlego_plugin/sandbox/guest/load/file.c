// SPDX-License-Identifier: Apache-2.0
/* A file on the root disk, for the page cache. Each page starts with its number and its file's. */

#include <err.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "load.h"

#define PAGE_WORDS	512
#define PAGE_BYTES	4096
#define PAGES_PER_MB	256
#define BATCH		64

static uint64_t count, focus, dice, edition;
static int file = -1;

uint64_t file_rewrite(uint64_t unused)
{
	static uint64_t pages[PAGES_PER_MB][PAGE_WORDS];

	(void)unused;
	edition = (uint64_t)(now() * 1000) << 32;
	for (uint64_t first = 0; first < count; first += PAGES_PER_MB) {
		for (int i = 0; i < PAGES_PER_MB; i++)
			pages[i][0] = edition | (first + i);
		if (pwrite(file, pages, sizeof(pages), first * PAGE_BYTES) != sizeof(pages))
			err(EXIT_FAILURE, "writing the file");
	}
	if (fdatasync(file))
		err(EXIT_FAILURE, "syncing the file");
	return count;
}

uint64_t file_resize(uint64_t mb)
{
	if (file < 0)
		file = open("/var/tmp", O_RDWR | O_TMPFILE, 0600);
	if (file < 0 || ftruncate(file, 0))
		err(EXIT_FAILURE, "a file in /var/tmp");
	focus = count = mb * PAGES_PER_MB;
	return file_rewrite(0);
}

uint64_t file_focus(uint64_t mb)
{
	return focus = mb * PAGES_PER_MB < count ? mb * PAGES_PER_MB : count;
}

static void *map_focus(void)
{
	void *pages = mmap(NULL, focus * PAGE_BYTES, PROT_READ, MAP_SHARED, file, 0);

	if (pages == MAP_FAILED)
		err(EXIT_FAILURE, "mapping the file");
	return pages;
}

static void check(uint64_t page, uint64_t found)
{
	if (found != (edition | page))
		errx(EXIT_FAILURE, "page %" PRIu64 " of the file is wrong", page);
}

uint64_t file_direct(uint64_t reads)
{
	static _Alignas(PAGE_BYTES) uint64_t words[PAGE_WORDS];

	if (!focus || fcntl(file, F_SETFL, O_DIRECT))
		err(EXIT_FAILURE, "reading past the page cache");
	for (uint64_t i = 0; i < reads; i++) {
		uint64_t page = next_random(&dice) % focus;

		if (pread(file, words, PAGE_BYTES, page * PAGE_BYTES) != PAGE_BYTES)
			err(EXIT_FAILURE, "reading the file");
		check(page, words[0]);
	}
	fcntl(file, F_SETFL, 0);
	return reads;
}

/* @pages is its mapping, or NULL to use read(). */
static uint64_t use(volatile uint64_t (*pages)[PAGE_WORDS], uint64_t seconds)
{
	double end = now() + seconds;
	uint64_t reads = 0;

	for (; focus && now() < end; reads += BATCH) {
		for (int i = 0; i < BATCH; i++) {
			uint64_t page = next_random(&dice) % focus, found = ~page;

			if (pages)
				found = pages[page][0];
			else if (pread(file, &found, sizeof(found), page * PAGE_BYTES) < 0)
				err(EXIT_FAILURE, "reading the file");
			check(page, found);
		}
	}
	return reads;
}

uint64_t file_read(uint64_t seconds)
{
	return use(NULL, seconds);
}

uint64_t file_map(uint64_t seconds)
{
	void *pages = map_focus();
	uint64_t reads = use(pages, seconds);

	munmap(pages, focus * PAGE_BYTES);
	return reads;
}

uint64_t file_cached(uint64_t unused)
{
	unsigned char *resident = malloc(focus);
	void *pages = map_focus();
	uint64_t cached = 0;

	(void)unused;
	if (!resident || mincore(pages, focus * PAGE_BYTES, resident))
		err(EXIT_FAILURE, "mincore");
	for (uint64_t page = 0; page < focus; page++)
		cached += resident[page] & 1;
	munmap(pages, focus * PAGE_BYTES);
	free(resident);
	return cached;
}
