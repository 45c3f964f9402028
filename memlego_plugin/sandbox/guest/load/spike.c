// SPDX-License-Identifier: Apache-2.0
/* A sudden need for memory, and a stopwatch for the answer to it. */

#include <err.h>
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "load.h"

#define PAGES_PER_MB	256
#define TICK_US		5000
#define PATIENCE_S	20
#define MOST_PIPES	1000
#define BEGUN_KB	4096

uint64_t spike_available(uint64_t unused)
{
	int meminfo = open_counters("/proc/meminfo");
	int64_t kb = counter(meminfo, "MemAvailable:");

	(void)unused;
	close(meminfo);
	return kb >> 10;
}

uint64_t spike_grab(uint64_t mb)
{
	static size_t bytes;
	static void *memory;

	if (bytes)
		munmap(memory, bytes);
	bytes = mb << 20;
	if (!bytes)
		return 0;
	memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
		      MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
	if (memory == MAP_FAILED)
		err(EXIT_FAILURE, "mmap");
	return mb;
}

uint64_t spike_pipes(uint64_t mb)
{
	static char bytes[1 << 20];
	static int ends[MOST_PIPES][2];
	static uint64_t count;

	if (mb > MOST_PIPES)
		errx(2, "at most %d MiB fit in pipes", MOST_PIPES);
	for (; count > mb; count--)
		close(ends[count - 1][0]);
	for (; count < mb; count++)
		if (pipe(ends[count]) || fcntl(ends[count][1], F_SETPIPE_SZ, sizeof(bytes)) < 0 ||
		    write(ends[count][1], bytes, sizeof(bytes)) < 0 || close(ends[count][1]))
			err(EXIT_FAILURE, "filling a pipe");
	return count;
}

/*
 * Says "progress 0" when it is ready. Then it notes, in microseconds from then,
 * when memory began to be used, when anything first stalled for it, and when the
 * balloon let go of its first page and of @mb.
 */
uint64_t spike_watch(uint64_t mb)
{
	int vmstat = open_counters("/proc/vmstat"), meminfo = open_counters("/proc/meminfo");
	int stalls = open_counters("/proc/pressure/memory");
	int64_t deflated = counter(vmstat, "balloon_deflate"), stalled = counter(stalls, "total=");
	int64_t free_kb = counter(meminfo, "MemFree:"), gained = 0;
	int64_t begun_at = 0, stall_at = 0, first_at = 0, at = 0, before;
	double began = now();

	if (mlockall(MCL_CURRENT) || sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){ 1 }))
		err(EXIT_FAILURE, "making sure to run");
	printf("progress 0\n");
	while (gained < (int64_t)mb * PAGES_PER_MB && at < PATIENCE_S * 1e6) {
		/* A cause is dated by the look before, and an effect by the look that finds it. */
		before = at + 1;
		usleep(TICK_US);
		if (!begun_at && counter(meminfo, "MemFree:") < free_kb - BEGUN_KB)
			begun_at = before;
		if (begun_at && !stall_at && counter(stalls, "total=") > stalled)
			stall_at = before;
		gained = counter(vmstat, "balloon_deflate") - deflated;
		at = (now() - began) * 1e6;
		if (gained && !first_at)
			first_at = at;
	}
	sched_setscheduler(0, SCHED_OTHER, &(struct sched_param){ 0 });
	close(stalls);
	close(meminfo);
	close(vmstat);
	note("begun", begun_at);
	note("stall", stall_at);
	note("first", first_at);
	note("all", at);
	return gained / PAGES_PER_MB;
}

uint64_t spike_lock(uint64_t unused)
{
	if (mlockall(MCL_CURRENT | MCL_FUTURE))
		err(EXIT_FAILURE, "mlockall");
	return unused;
}
