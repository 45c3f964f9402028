/* SPDX-License-Identifier: Apache-2.0 */
#ifndef GUESTD_WORKINGSET_H
#define GUESTD_WORKINGSET_H

#include "gauge.h"

struct coldness {
	bool known;
	int64_t anon, file;	/* pages */
};

/*
 * Scan about this often from now on; zero stops it. The first scan turns the
 * kernel's multi-generational LRU on. A kernel without it is never scanned.
 */
void workingset_set_period(unsigned int period_ms);
/* What has gone unused for two scans, and is still there @now. */
struct coldness workingset_coldness(const struct memory *now);

#endif
