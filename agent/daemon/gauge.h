/* SPDX-License-Identifier: Apache-2.0 */
#ifndef GUESTD_GAUGE_H
#define GUESTD_GAUGE_H

#include <stdbool.h>
#include <stdint.h>

#define PAGES_PER_MB	256
#define MAX_ZONES	64

/* All in pages. The last three only ever rise. */
struct memory {
	int64_t free, available, anon, file;
	int64_t swap_free;
	int64_t swapped;	/* in swap, and not in RAM as well */
	int64_t ballooned;
	int64_t swap_ins, swap_outs, file_refaults;
};

/* Open for good, so that a reading needs no memory. One for each thread. */
struct memstat {
	int meminfo, vmstat;
};

struct zones {
	int count;
	struct {
		uint64_t first, pages;
	} spans[MAX_ZONES];
	int64_t movable;	/* usable pages in the movable zones */
};

void memstat_open(struct memstat *memstat);
struct memory memstat_read(const struct memstat *memstat);
/* How long some task has waited for memory since boot, by @fd of /proc/pressure/memory. */
int64_t stalls_read_us(int fd);
/* How long a CPU has been idle since boot, on average, by @fd of /proc/uptime. */
int64_t idle_read_ms(int fd);
void zones_read(struct zones *zones);

#endif
