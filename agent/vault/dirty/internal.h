/* SPDX-License-Identifier: Apache-2.0 */
/* None of this uses the heap, as it may run while a frozen thread holds the heap's lock. */
#ifndef LIBMEMLEGO_DIRTY_INTERNAL_H
#define LIBMEMLEGO_DIRTY_INTERNAL_H

#include <stdbool.h>
#include <sys/types.h>

#include "memlego.h"

struct ranges {
	struct memlego_dirty_range *items;
	size_t count, room;
};

struct mapping {
	uintptr_t start, end;
	bool is_writable, is_shared;
	/* These two come only from smaps. */
	bool has_own_pages;
	bool hides_writes;		/* the kernel may lose or never set a page's bit */
};

/* In a mapping of its own. */
struct memlego_dirty {
	pid_t pid;
	pid_t opener;
	int directory;			/* /proc/PID, which no later process can take over */
	int clear_refs;			/* locked, as two trackers would take each other's pages */
	int userfaultfd;		/* -1 for soft-dirty bits */
	pid_t caller;			/* waits for the helper, and so is stopped already */
	double since;
	struct ranges ranges;
	char text[16 << 10];
	uint64_t entries[8 << 10];
	char helper_stack[32 << 10] __attribute__((aligned(16)));
};

/* tracker.c: seconds since the boot. */
double dirty_now(void);

/* Each that returns an int returns zero or an errno. */

/* mappings.c. Ranges are added in the order of their addresses. */
int dirty_add(struct ranges *ranges, uintptr_t start, uintptr_t end, bool is_assumed);
typedef int dirty_visitor(struct memlego_dirty *dirty, const struct mapping *mapping, int pagemap);
int dirty_visit(struct memlego_dirty *dirty, const char *file, dirty_visitor *visit);

/* scan.c */
int dirty_scan_start(struct memlego_dirty *dirty);
int dirty_scan(struct memlego_dirty *dirty);

/* soft.c */
int dirty_soft_start(void);
int dirty_soft(struct memlego_dirty *dirty);

/* freeze.c: dirty_soft(), while no thread of the process runs. */
int dirty_soft_frozen(struct memlego_dirty *dirty);

#endif
