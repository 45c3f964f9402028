// SPDX-License-Identifier: Apache-2.0
/*
 * Swapping pages in ahead of their faults. That is due after the guest has regained RAM,
 * and not when it has merely freed some, as it may have paged out on purpose.
 *
 * MADV_WILLNEED reads from a disk in large batches, but only into the swap
 * cache, which keeps the slots. Reading a byte of each page maps it, and on a
 * synchronous device such as ours frees its slot too, unless it was cached. So
 * pages are advised first only if many of them are on a disk.
 */

#include <ctype.h>
#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "swap.h"

#define PAGE_BYTES	4096
#define BATCH		1024	/* IOV_MAX */
#define PRESENT		(1ULL << 63)
#define SWAPPED		(1ULL << 62)
#define NICENESS	10
#define WORTHWHILE_PAGES (8 * PAGES_PER_MB)
#define RETRY_MS	100
#define MAX_TRIES	6

enum prefetch_state {
	PREFETCH_IDLE,
	PREFETCH_RUNNING,
	PREFETCH_FULL,		/* it ended for want of free memory */
	PREFETCH_PARTLY,	/* it left a process whose pages pushed others out */
	PREFETCH_DONE,
};

struct process {
	pid_t pid;
	int pidfd, pagemap;
};

struct area {
	uint64_t start, end;
	int64_t resident, swapped;	/* pages */
	bool shared;
};

static _Atomic enum prefetch_state state;
/* The running pass's own: */
static struct memstat memstat = { -1, -1 };
static struct memory last;
static int64_t spare_pages, pooled_pages;
static bool is_urgent, from_disk, full, pushed;

/* False if the last batch is to be this process's last. */
static bool may_go_on(void)
{
	struct memory before = last;

	last = memstat_read(&memstat);
	full = last.free < spare_pages + BATCH || last.ballooned > before.ballooned;
	/* With memory free, pages go out only for a limit such as its cgroup's. */
	pushed |= last.swap_outs != before.swap_outs;
	return !full && last.swap_outs == before.swap_outs;
}

/* Here and below, a failure means that the process has changed, and leaves a fault to it. */
static void advise(const struct process *process, uint64_t start, uint64_t pages)
{
	struct iovec range = { (void *)start, pages * PAGE_BYTES };

	syscall(SYS_process_madvise, process->pidfd, &range, 1, MADV_WILLNEED, 0);
}

/* Returns how many of the pages exist, or -1 to stop. */
static int fetch_batch(const struct process *process, uint64_t start, int pages)
{
	static struct iovec firsts[BATCH];
	static uint64_t entries[BATCH];
	static char bytes[BATCH];
	struct iovec sink = { bytes, sizeof(bytes) };
	ssize_t length = pages * sizeof(*entries);
	int present = 0, swapped = 0;

	if (pread(process->pagemap, entries, length, start / PAGE_BYTES * sizeof(*entries)) != length)
		return -1;
	for (int i = 0; i < pages; i++) {
		if (entries[i] & PRESENT)
			present++;
		else if (entries[i] & SWAPPED)
			firsts[swapped++] = (struct iovec){ (void *)(start + i * PAGE_BYTES), 1 };
	}
	if (!swapped)
		return present;
	guest.prefetched += swapped;
	if (from_disk)
		advise(process, start, pages);
	process_vm_readv(process->pid, &sink, 1, firsts, swapped, 0);
	explicit_bzero(bytes, sizeof(bytes));
	return may_go_on() ? present + swapped : -1;
}

static bool fetch_area(const struct process *process, const struct area *area)
{
	/* Counting spares the empty end of a huge reservation. */
	int64_t unseen = area->resident + area->swapped;

	for (uint64_t at = area->start; at < area->end && unseen > 0; at += BATCH * PAGE_BYTES) {
		int pages = MIN((area->end - at) / PAGE_BYTES, BATCH), seen;
		int64_t swap_ins = last.swap_ins;

		if (area->shared) {
			/* Its swapped pages look like holes, which a read would fill. */
			advise(process, at, pages);
			seen = may_go_on() ? last.swap_ins - swap_ins : -1;
			guest.prefetched += last.swap_ins - swap_ins;
		} else {
			seen = fetch_batch(process, at, pages);
		}
		if (seen < 0)
			return false;
		unseen -= seen;
	}
	return true;
}

static void fetch_areas(const struct process *process, FILE *smaps)
{
	struct area area = { 0 };
	char *line = NULL;
	size_t room = 0;

	while (getline(&line, &room, smaps) > 0) {
		char *rest;

		if (!isupper(*line)) {
			area.start = strtoull(line, &rest, 16);
			area.end = strtoull(rest + 1, &rest, 16);
			area.shared = rest[strlen(" rwx")] == 's';
		} else if (!strncmp(line, "Rss:", strlen("Rss:"))) {
			area.resident = atoll(line + strlen("Rss:")) / 4;
		} else if (!strncmp(line, "Swap:", strlen("Swap:"))) {
			area.swapped = atoll(line + strlen("Swap:")) / 4;
			if (area.swapped && !fetch_area(process, &area))
				break;
		}
	}
	free(line);
}

/* smaps would say so too, but holds up the process's mmap() while it counts. */
static bool has_swapped(pid_t pid)
{
	char line[128];
	long kb = 0;
	FILE *status;

	snprintf(line, sizeof(line), "/proc/%d/status", pid);
	status = fopen(line, "re");
	if (!status)
		return false;
	while (fgets(line, sizeof(line), status))
		if (sscanf(line, "VmSwap: %ld", &kb) == 1)
			break;
	fclose(status);
	return kb > 0;
}

static void fetch_process(pid_t pid)
{
	struct process process = { .pid = pid };
	char path[32];
	FILE *smaps;

	snprintf(path, sizeof(path), "/proc/%d/pagemap", pid);
	process.pagemap = open(path, O_RDONLY | O_CLOEXEC);
	if (process.pagemap < 0)
		return;
	process.pidfd = syscall(SYS_pidfd_open, pid, 0);
	snprintf(path, sizeof(path), "/proc/%d/smaps", pid);
	smaps = fopen(path, "re");
	if (smaps) {
		fetch_areas(&process, smaps);
		fclose(smaps);
	}
	if (process.pidfd >= 0)
		close(process.pidfd);
	close(process.pagemap);
}

static void *run_pass(void *unused)
{
	DIR *processes = opendir("/proc");
	struct dirent *entry;

	set_thread_niceness(is_urgent ? -NICENESS : NICENESS);
	last = memstat_read(&memstat);
	from_disk = last.swapped - pooled_pages > last.swapped / 8;
	full = pushed = false;
	while (processes && !full && (entry = readdir(processes)))
		if (isdigit(*entry->d_name) && has_swapped(atoi(entry->d_name)))
			fetch_process(atoi(entry->d_name));
	if (processes)
		closedir(processes);
	state = full ? PREFETCH_FULL : pushed ? PREFETCH_PARTLY : PREFETCH_DONE;
	return unused;
}

/*
 * Bring swapped pages back in the background, while more than @spare pages are
 * free. @pooled is how many of them are in the pool. If @urgent, it goes before
 * the programs, whose own faults would do the same work more slowly.
 */
static void start_pass(int64_t spare, int64_t pooled, bool urgent)
{
	if (memstat.meminfo < 0)
		memstat_open(&memstat);
	spare_pages = spare;
	pooled_pages = pooled;
	is_urgent = urgent;
	state = PREFETCH_RUNNING;
	if (!start_thread(run_pass, NULL))
		state = PREFETCH_FULL;
}

void prefetch_maintain(int64_t pooled, bool *draining)
{
	static int64_t least_size;	/* since pages were last found to be owed */
	static int64_t not_before_ms;
	static int tries;		/* that ended partly done */
	static bool owed;
	const struct reading *now = &guest.now;
	int64_t spare = now->size * guest.terms.spare_percent / 100;
	enum prefetch_state pass = state;

	/* How a pass has ended counts once. */
	if (pass != PREFETCH_RUNNING)
		state = PREFETCH_IDLE;
	if (!(guest.terms.flags & MEMLEGO_TERMS_PREFETCH)) {
		*draining = false;
		return;
	}
	if (!least_size || now->size < least_size)
		least_size = now->size;
	if (now->size - least_size >= WORTHWHILE_PAGES) {
		least_size = now->size;
		owed = true;
		tries = 0;
	}

	/* The pool still has copies of what was cached or shared. Demotion frees their chunks. */
	if (pass == PREFETCH_DONE)
		*draining = true;
	if (now->memory.free < spare || (guest.pressure.flags & MEMLEGO_PRESSURE_ASKS))
		*draining = false;

	/* Reclaim may merely not have ended yet. */
	if (pass == PREFETCH_FULL || (pass == PREFETCH_PARTLY && ++tries < MAX_TRIES)) {
		owed = true;
		not_before_ms = now->at_ms + (RETRY_MS << tries);
	} else if (pass != PREFETCH_RUNNING && now->memory.swapped < PAGES_PER_MB) {
		*draining |= owed || pass == PREFETCH_PARTLY;
		owed = false;
	} else if (pass != PREFETCH_RUNNING && owed && now->at_ms >= not_before_ms &&
		   now->memory.free >= spare + WORTHWHILE_PAGES) {
		owed = false;
		start_pass(spare, pooled, guest.is_faulting);
	}
}
