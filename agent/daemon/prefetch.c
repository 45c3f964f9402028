// SPDX-License-Identifier: Apache-2.0
/*
 * Swapping pages in ahead of their faults.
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
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "prefetch.h"
#include "system.h"

#define PAGE_BYTES	4096
#define BATCH		1024	/* IOV_MAX */
#define PRESENT		(1ULL << 63)
#define SWAPPED		(1ULL << 62)
#define NICENESS	10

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
static _Atomic int64_t fetched;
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
	fetched += swapped;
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
			fetched += last.swap_ins - swap_ins;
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

void prefetch_start(int64_t spare, int64_t pooled, bool urgent)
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

enum prefetch_state prefetch_poll(void)
{
	enum prefetch_state now = state;

	if (now != PREFETCH_RUNNING)
		state = PREFETCH_IDLE;
	return now;
}

int64_t prefetch_count(void)
{
	return fetched;
}
