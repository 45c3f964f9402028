// SPDX-License-Identifier: Apache-2.0
/*
 * "dirty_rounds METHOD STEP" writes every STEPth page of 128 MiB and collects, again and again.
 * It prints the mean microseconds of a write, and milliseconds of a collection. Method 0 is none.
 */

#include <assert.h>
#include <memlego.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

#define PAGE 4096
#define PAGES (32 << 10)
#define ROUNDS 8

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int argc, char **argv)
{
	char *area = mmap(NULL, PAGES * PAGE, PROT_WRITE | PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS,
			  -1, 0);
	int method = argc == 3 ? atoi(argv[1]) : 0, step = argc == 3 ? atoi(argv[2]) : 1;
	double writing = 0, collecting = 0;
	struct memlego_dirty_pages pages;
	struct memlego_dirty *tracker;

	/* With huge pages, soft-dirty bits would list 512 pages for each that is written. */
	madvise(area, PAGES * PAGE, MADV_NOHUGEPAGE);
	assert(!madvise(area, PAGES * PAGE, MADV_POPULATE_WRITE));
	tracker = method ? memlego_dirty_open(0, method) : NULL;
	for (int round = 0; round < ROUNDS; round++) {
		double began = now(), written;

		for (int page = 0; page < PAGES; page += step)
			((volatile char *)area)[page * PAGE] = round;
		written = now();
		assert(!method || !memlego_dirty_collect(tracker, &pages));
		collecting += now() - written;
		writing += written - began;
		assert(!method || pages.written >= (size_t)PAGES / step);
	}
	return printf("%.3f %.3f\n", writing / ROUNDS / (PAGES / step) * 1e6,
		      collecting / ROUNDS * 1e3) < 0;
}
