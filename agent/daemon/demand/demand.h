/* SPDX-License-Identifier: Apache-2.0 */
#ifndef GUESTD_DEMAND_H
#define GUESTD_DEMAND_H

#include "core/core.h"

/* workingset.c */
struct coldness {
	bool known;
	int64_t anon, file;	/* pages */
};

/*
 * Scan about this often from now on; zero stops it. The first scan turns the
 * kernel's multi-generational LRU on. A kernel without it is never scanned.
 */
void workingset_set_period(unsigned int period_ms);
/*
 * While @on, cold page cache is dropped: at once if there has been a scan, and
 * after each further one. Programs and cache keep @floor pages between them.
 */
void workingset_set_trim(bool on, int64_t floor);
/* What has gone unused for two scans, and is still there @now. */
struct coldness workingset_coldness(const struct memory *now);

/*
 * boost.c. Raise the priority of the kernel's threads that move the balloon, or put
 * it back. That needs no record, so it also undoes what a killed daemon left.
 */
void boost_workers(bool on);

#endif
