/* SPDX-License-Identifier: Apache-2.0 */
#ifndef GUESTD_CACHE_H
#define GUESTD_CACHE_H

#include "errand.h"
#include "frame.h"

/* The tenant's own choices, which 'memlego-guest cache' keeps: lines of +SERIAL and -SERIAL. */
#define CHOICES_PATH "/etc/memlego-cache"

struct cache_brick {
	bool heard;			/* until then, the module keeps the disks that it has */
	bool is_in_step;		/* the module has the disks that it should */
	struct cache_offer offer;
	struct timespec choices_changed;
	struct errand syncing;
	struct cache_report report;
	struct memlego_cache_disks disks;
	int64_t look_at_ms;		/* when cache_maintain() is due */
};

void cache_apply(struct cache_brick *cache, const struct cache_offer *offer);
/* Call when the tenant may have changed its choices. */
void cache_refresh(struct cache_brick *cache);
/* Give the module its disks, loading it if need be, and bring cache->report up to date. */
void cache_maintain(struct cache_brick *cache);
/* Whether more than its counters has changed since the host was @told. */
bool cache_is_news(const struct cache_brick *cache, const struct cache_report *told);

/* disks.c, for an errand: @argument is a struct cache_offer. */
struct outcome disks_sync(const void *argument);

#endif
