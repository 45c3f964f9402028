// SPDX-License-Identifier: Apache-2.0
/*
 * Which pages are in use, by the multi-generational LRU.
 *
 * Aging puts each mapped page that was touched into the youngest generation.
 * It does not do so for a page that was only read(), which just gets its
 * referenced flag set. But aging clears that flag throughout the oldest
 * generation, where such pages sink to, so a sample of the flags taken just
 * before counts those that were read since the last time.
 */

#include <err.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/kernel-page-flags.h>
#include <linux/mount.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "demand.h"

#define SAMPLES		4096
#define MAX_ORDER	9
/* Scans take no more than one part in this of a CPU. */
#define DUTY		50
#define PATIENCE_MS	20000
/* Behind the programs, but not so far that a busy guest takes seconds over one scan. */
#define NICENESS	10
#define LEAST_TRIM	(4 * PAGES_PER_MB)
/* Eviction cannot spare what is only read(), so at most one old page in this may be such. */
#define READ_ONE_IN	8
/* The kernel keeps this many generations from eviction. */
#define YOUNG_GENS	2
#define FLAG(name)	(1ULL << KPF_##name)

struct pages {
	int64_t anon, file;
};

struct scanner {
	int debugfs, commands, flags;
	struct memstat memstat;
	struct pages read_before;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t terms_changed = PTHREAD_COND_INITIALIZER;
/* Under the lock: */
static unsigned int period;
static int64_t trim_floor = -1;
static bool trim_is_due;
static struct coldness cold;
static struct pages total;
static int64_t stale_at_ms;

/* A mount that is attached nowhere, so that none appears in the guest. */
static int mount_debugfs(void)
{
	int context = syscall(SYS_fsopen, "debugfs", FSOPEN_CLOEXEC), root = -1;

	if (context < 0)
		return -1;
	if (!syscall(SYS_fsconfig, context, FSCONFIG_CMD_CREATE, NULL, NULL, 0))
		root = syscall(SYS_fsmount, context, FSMOUNT_CLOEXEC, 0);
	close(context);
	return root;
}

static bool open_scanner(struct scanner *scanner)
{
	memstat_open(&scanner->memstat);
	scanner->flags = open("/proc/kpageflags", O_RDONLY | O_CLOEXEC);
	scanner->debugfs = mount_debugfs();
	if (scanner->flags < 0 || scanner->debugfs < 0)
		return false;
	scanner->commands = openat(scanner->debugfs, "lru_gen", O_WRONLY | O_CLOEXEC);
	return scanner->commands >= 0 && write_setting("/sys/kernel/mm/lru_gen/enabled", "y");
}

/* Older kernels show a large folio's flags only on its first page. */
static uint64_t folio_flags(const struct scanner *scanner, uint64_t frame)
{
	uint64_t flags = 0;

	for (int order = 0; order <= MAX_ORDER; order++) {
		off_t offset = (frame >> order << order) * sizeof(flags);

		if (pread(scanner->flags, &flags, sizeof(flags), offset) != sizeof(flags))
			return 0;
		if (!(flags & FLAG(COMPOUND_TAIL)) || (flags & FLAG(ANON)))
			break;
	}
	return flags;
}

/* One page at random out of each stretch of memory stands for it. */
static struct pages sample_read_pages(const struct scanner *scanner)
{
	const uint64_t telling = FLAG(LRU) | FLAG(REFERENCED) | FLAG(MMAP) | FLAG(ANON);
	struct zones zones = { 0 };
	struct pages found = { 0 };
	uint64_t stretch = 0;

	zones_read(&zones);
	for (int i = 0; i < zones.count; i++)
		stretch += zones.spans[i].pages;
	stretch = stretch / SAMPLES + 1;
	for (int i = 0; i < zones.count; i++) {
		for (uint64_t at = 0; at + stretch <= zones.spans[i].pages; at += stretch) {
			uint64_t frame = zones.spans[i].first + at + random() % stretch;
			uint64_t flags = folio_flags(scanner, frame);

			if ((flags & telling) == (FLAG(LRU) | FLAG(REFERENCED)))
				*(flags & FLAG(SWAPBACKED) ? &found.anon : &found.file) += stretch;
		}
	}
	return found;
}

/* A cgroup may be gone. If a command fails, its pages merely stay as they are. */
__attribute__((format(printf, 2, 3)))
static void command(const struct scanner *scanner, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	vdprintf(scanner->commands, format, arguments);
	va_end(arguments);
}

/*
 * Go through each cgroup's generations on each node, oldest first. Returns the
 * pages of those whose successors are older than @window_ms, and evicts up to
 * @trim pages of the page cache among them.
 */
static struct pages walk(const struct scanner *scanner, bool aging, int64_t window_ms, int64_t trim)
{
	int fd = openat(scanner->debugfs, "lru_gen", O_RDONLY | O_CLOEXEC), cgroup = 0, node = 0;
	FILE *list = fd < 0 ? NULL : fdopen(fd, "r");
	struct pages old = { 0 }, older = { 0 }, next;
	int64_t youngest = -1, counted = 0, number, age_ms;
	size_t room = 0;
	char *line = NULL;

	if (!list)
		return old;
	for (bool more = true; more;) {
		more = getline(&line, &room, list) > 0;
		if (more && sscanf(line, "%" SCNd64 "%" SCNd64 "%" SCNd64 "%" SCNd64,
				   &number, &age_ms, &next.anon, &next.file) == 4) {
			if (age_ms > window_ms) {
				old.anon += older.anon;
				old.file += older.file;
			}
			older = next;
			youngest = number;
			continue;
		}
		if (aging && youngest >= 0)
			command(scanner, "+ %d %d %" PRId64 " 1 1\n", cgroup, node, youngest);
		/* With a swappiness of 0, only page cache goes. */
		if (MIN(old.file, trim) > counted)
			command(scanner, "- %d %d %" PRId64 " 0 %" PRId64 "\n", cgroup, node,
				youngest - YOUNG_GENS, MIN(old.file, trim) - counted);
		counted = old.file;
		older = (struct pages){ 0 };
		youngest = -1;
		if (more && sscanf(line, "memcg %d", &cgroup) != 1)
			sscanf(line, " node %d", &node);
	}
	free(line);
	fclose(list);
	return old;
}

/* What was touched before the last scan but one is cold. */
static int64_t cold_after_ms(int64_t period_ms)
{
	return period_ms * 3 / 2;
}

/* Drop cold page cache, so that free page reporting hands it to the host. */
static void trim(const struct scanner *scanner, int64_t period_ms, int64_t floor)
{
	struct memory now = memstat_read(&scanner->memstat);
	int64_t old = walk(scanner, false, cold_after_ms(period_ms), 0).file;
	int64_t pages = MIN(old, now.anon + now.file - floor);

	if (pages < LEAST_TRIM ||
	    MAX(sample_read_pages(scanner).file, scanner->read_before.file) > old / READ_ONE_IN)
		return;
	walk(scanner, false, cold_after_ms(period_ms), pages);
	/* Only whole free huge pages are reported. */
	write_setting("/proc/sys/vm/compact_memory", "1");
}

static void scan(struct scanner *scanner, int64_t period_ms)
{
	int64_t began_ms = now_ms();
	struct pages read = sample_read_pages(scanner), old;
	struct memory now;

	walk(scanner, true, 0, 0);
	old = walk(scanner, false, cold_after_ms(period_ms) + now_ms() - began_ms, 0);
	now = memstat_read(&scanner->memstat);

	pthread_mutex_lock(&lock);
	cold.known = true;
	cold.anon = old.anon - MAX(read.anon, scanner->read_before.anon);
	cold.file = old.file - MAX(read.file, scanner->read_before.file);
	total = (struct pages){ now.anon, now.file };
	stale_at_ms = now_ms() + period_ms + PATIENCE_MS;
	trim_is_due = trim_floor >= 0;
	pthread_mutex_unlock(&lock);
	scanner->read_before = read;
}

struct turn {
	int64_t period_ms;	/* that is in force */
	int64_t trim_floor;	/* negative if it is time to scan instead */
};

static struct turn wait_for_turn(int64_t since_ms, int64_t least_ms)
{
	struct turn turn = { .trim_floor = -1 };

	pthread_mutex_lock(&lock);
	for (;;) {
		struct timespec due;

		turn.period_ms = MAX(period, least_ms);
		due.tv_sec = (since_ms + turn.period_ms) / 1000;
		due.tv_nsec = (since_ms + turn.period_ms) % 1000 * 1000000;
		if (!period) {
			pthread_cond_wait(&terms_changed, &lock);
		} else if (trim_is_due && cold.known) {
			trim_is_due = false;
			turn.trim_floor = trim_floor;
			break;
		} else if (pthread_cond_clockwait(&terms_changed, &lock, CLOCK_MONOTONIC, &due)) {
			break;
		}
	}
	pthread_mutex_unlock(&lock);
	return turn;
}

static void *keep_scanning(void *unused)
{
	static struct scanner scanner;
	int64_t cost_ms = 0;

	set_thread_niceness(NICENESS);
	if (!open_scanner(&scanner)) {
		warn("no multi-generational LRU, so the host goes by refaults");
		return unused;
	}
	/* This clears what was touched at any time before. */
	walk(&scanner, true, 0, 0);
	for (int64_t scanned_at_ms = now_ms();;) {
		struct turn turn = wait_for_turn(scanned_at_ms, cost_ms * DUTY);
		int64_t spent_ms = clock_ms(CLOCK_THREAD_CPUTIME_ID);

		if (turn.trim_floor >= 0) {
			trim(&scanner, turn.period_ms, turn.trim_floor);
			continue;
		}
		scan(&scanner, turn.period_ms);
		cost_ms = clock_ms(CLOCK_THREAD_CPUTIME_ID) - spent_ms;
		scanned_at_ms = now_ms();
	}
}

void workingset_set_period(unsigned int period_ms)
{
	static bool started;

	pthread_mutex_lock(&lock);
	period = period_ms;
	cold.known &= period_ms != 0;
	pthread_cond_signal(&terms_changed);
	pthread_mutex_unlock(&lock);
	if (period_ms && !started)
		started = start_thread(keep_scanning, NULL);
}

void workingset_set_trim(bool on, int64_t floor)
{
	pthread_mutex_lock(&lock);
	trim_is_due = on && (trim_is_due || trim_floor < 0);
	trim_floor = on ? floor : -1;
	pthread_cond_signal(&terms_changed);
	pthread_mutex_unlock(&lock);
}

/* Since the scan, whatever has gone is taken for cold, and whatever has come for hot. */
static int64_t still_cold(int64_t cold_then, int64_t then, int64_t now)
{
	return MIN(MAX(cold_then - MAX(then - now, 0), 0), now);
}

struct coldness workingset_coldness(const struct memory *now)
{
	struct coldness result = { 0 };

	pthread_mutex_lock(&lock);
	/* A guest too busy for its next scan may be using anything. */
	if (cold.known && now_ms() >= stale_at_ms)
		result.known = true;
	else if (cold.known)
		result = (struct coldness){ true, still_cold(cold.anon, total.anon, now->anon),
					    still_cold(cold.file, total.file, now->file) };
	pthread_mutex_unlock(&lock);
	return result;
}
