/* SPDX-License-Identifier: Apache-2.0 */
#ifndef GUESTD_PREFETCH_H
#define GUESTD_PREFETCH_H

#include "gauge.h"

enum prefetch_state {
	PREFETCH_IDLE,
	PREFETCH_RUNNING,
	PREFETCH_FULL,		/* it ended for want of free memory */
	PREFETCH_PARTLY,	/* it left a process whose pages pushed others out */
	PREFETCH_DONE,
};

/*
 * Bring swapped pages back in the background, while more than @spare pages are
 * free. @pooled is how many of them are in the pool. If @urgent, it goes before
 * the programs, whose own faults would do the same work more slowly.
 */
void prefetch_start(int64_t spare, int64_t pooled, bool urgent);
/* Says once how a pass has ended, and then that there is none. */
enum prefetch_state prefetch_poll(void);
/* How many pages it has swapped in so far. */
int64_t prefetch_count(void);

#endif
