// SPDX-License-Identifier: Apache-2.0
/*
 * Writes known patterns of pages. "writer METHOD" checks libmemlego's lists against them, and
 * prints the method that it got. "writer" writes every Nth page for each line N that it reads.
 */

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <memlego.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define PAGE 4096
#define PAGES 2048
#define HUGE (2 << 20)

static struct memlego_dirty *tracker;
static struct memlego_dirty_pages found;
static volatile bool enough;

/* With holes round it, so that it never merges with a neighbour. */
static char *map(size_t pages, int flags, int fd)
{
	char *room = mmap(NULL, (pages + 2) * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	assert(mmap(room + PAGE, pages * PAGE, PROT_READ | PROT_WRITE, flags | MAP_FIXED, fd, 0) ==
	       room + PAGE);
	madvise(room + PAGE, pages * PAGE, MADV_NOHUGEPAGE);
	return room + PAGE;
}

static char *map_own(size_t pages)
{
	return map(pages, MAP_PRIVATE | MAP_ANONYMOUS, -1);
}

static void write_every(volatile char *area, int step)
{
	for (int page = 0; step && page < PAGES; page += step)
		area[page * PAGE + page % PAGE]++;
}

static const struct memlego_dirty_range *range_of(const char *page)
{
	for (size_t i = 0; i < found.count; i++)
		if ((uintptr_t)page >= found.ranges[i].start &&
		    (uintptr_t)page < found.ranges[i].end)
			return &found.ranges[i];
	return NULL;
}

static void collect(void)
{
	assert(!memlego_dirty_collect(tracker, &found));
}

static void expect_every(const char *area, int step)
{
	collect();
	for (int page = 0; page < PAGES; page++)
		assert(!!range_of(area + page * PAGE) == (step && page % step == 0));
}

static void exactly_the_written_pages_are_listed(void)
{
	char *area = map_own(PAGES);

	for (int step = 7; step >= 0; step--) {
		write_every(area, step);
		expect_every(area, step);
		assert(!step || (found.written >= (size_t)PAGES / step && found.per_second > 0));
	}
	assert(!memchr(area, 'x', PAGES * PAGE));
	expect_every(area, 0);
}

static void however_they_were_written_or_have_fared_since(void)
{
	char *area = map_own(PAGES), *elsewhere = map_own(PAGES);
	int random = open("/dev/urandom", O_RDONLY);

	write_every(area, 1);
	collect();
	assert(read(random, area, 1) == 1);
	expect_every(area, PAGES);

	write_every(area, 3);
	assert(!madvise(area, PAGES * PAGE, MADV_PAGEOUT));
	expect_every(area, 3);
	write_every(area, 5);
	assert(!mprotect(area, PAGES * PAGE, PROT_NONE));
	expect_every(area, 5);
	assert(!mprotect(area, PAGES * PAGE, PROT_READ | PROT_WRITE));

	assert(!madvise(area, PAGES * PAGE, MADV_DONTNEED));
	write_every(area, 2);
	expect_every(area, 2);
	assert(mremap(area, PAGES * PAGE, PAGES * PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, elsewhere) ==
	       elsewhere);
	write_every(elsewhere, 2);
	expect_every(elsewhere, 2);
}

static void in_huge_pages_files_and_shared_memory_too(void)
{
	char *room = map_own(2 * HUGE / PAGE), *huge = room + -(uintptr_t)room % HUGE;
	char *file = map(2, MAP_PRIVATE, open("/proc/self/exe", O_RDONLY));
	char *shared = map(2, MAP_SHARED | MAP_ANONYMOUS, -1);

	madvise(huge, HUGE, MADV_HUGEPAGE);
	memset(huge, 1, HUGE);
	collect();
	huge[5 * PAGE] = file[PAGE] = *shared = *file;
	collect();
	assert(range_of(huge + 5 * PAGE) && range_of(file + PAGE) && !range_of(file));
	assert(range_of(shared)->is_assumed && found.assumed >= 2);
}

struct race {
	volatile long *area;
	volatile long done;
};

/* Write N goes to page N % PAGES, and each is the only one there for a long while. */
static void *keep_writing(void *argument)
{
	struct race *race = argument;

	while (!enough) {
		long n = race->done + 1;

		race->area[n % PAGES * (PAGE / sizeof(long))] = n;
		race->done = n;
		for (volatile int spin = 0; spin < 20000; spin++)
			;
	}
	return NULL;
}

static void *come_and_go(void *unused)
{
	pthread_t thread;

	while (!enough && !pthread_create(&thread, NULL, (void *(*)(void *))strdup, ""))
		pthread_join(thread, NULL);
	return unused;
}

/* A copy that takes only the listed pages ends up whole, though a thread writes all the while. */
static void none_is_missed_in_a_race(void)
{
	static long copy[PAGES];
	struct race race = { .area = (long *)map_own(PAGES) };
	pthread_t threads[2];

	assert(!pthread_create(&threads[0], NULL, keep_writing, &race));
	assert(!pthread_create(&threads[1], NULL, come_and_go, NULL));
	for (int round = 0; round < 60 || race.done < PAGES / 2; round++) {
		long done = race.done;

		collect();
		for (int page = 0; page < PAGES; page++)
			if (range_of((char *)race.area + page * PAGE))
				copy[page] = race.area[page * (PAGE / sizeof(long))];
		for (long n = done; n > 0 && n > done - PAGES; n--)
			assert(copy[n % PAGES] >= n);
	}
	enough = true;
	pthread_join(threads[0], NULL);
	pthread_join(threads[1], NULL);
}

static int obey(void)
{
	char *area = map_own(PAGES);
	int step = 1;

	do {
		write_every(area, step);
		printf("%d %lu\n", getpid(), (unsigned long)area);
	} while (!fflush(stdout) && scanf("%d", &step) == 1);
	return 0;
}

int main(int argc, char **argv)
{
	if (argc < 2)
		return obey();
	tracker = memlego_dirty_open(0, atoi(argv[1]));
	if (!tracker)
		return puts(strerrorname_np(errno)) < 0;
	assert(!memlego_dirty_open(0, 0) && errno == EBUSY);
	exactly_the_written_pages_are_listed();
	however_they_were_written_or_have_fared_since();
	in_huge_pages_files_and_shared_memory_too();
	none_is_missed_in_a_race();
	puts(found.method == MEMLEGO_DIRTY_SCAN ? "scan" : "soft");
	memlego_dirty_close(tracker);
	return !memlego_dirty_open(0, 0);
}
