/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef MEMLEGO_CACHED_DISK_H
#define MEMLEGO_CACHED_DISK_H

#include <memlego/ioctl.h>

#include "bypass.h"
#include "compat/claim.h"
#include "index.h"
#include "request.h"

struct memlego_write {
	struct memlego_range in_flight;
	struct request *request;
};

struct memlego_cached_disk {
	struct blk_mq_ops ops;			/* the driver's, but for two */
	const struct blk_mq_ops *driver;
	struct memlego_claim claim;
	struct list_head link;
	void __percpu *staging;			/* a page, in which a block is checked */
	unsigned int __percpu *turns;		/* counts reads */
	u64 owner;
	u64 read_at_ns;				/* when it was last timed against the remote cache */

	spinlock_t lock;			/* for the rest */
	bool has_lost_track;			/* of a write, so nothing is stored any more */
	struct list_head fills, writes;
	struct memlego_streams streams;
	struct memlego_latency latency;
	unsigned int nr_tags;
	struct memlego_write by_tag[];
};

/* fill.c. Without the memory for it, a request stays an ordinary one. */
void memlego_fill_from_disk(struct memlego_cached_disk *disk, struct request *request,
			    enum memlego_admission admission, bool is_for_remote);
bool memlego_is_disk_fill(struct request *request);
/* If so, the request is ended later, or handed back to its queue. */
bool memlego_fill_from_remote(struct memlego_cached_disk *disk, struct request *request,
			      enum memlego_admission admission);

/* io.c */
u64 memlego_cache_new_owner(void);
blk_status_t memlego_cache_queue_rq(struct blk_mq_hw_ctx *hctx,
				    const struct blk_mq_queue_data *data);
void memlego_cache_complete(struct request *request);
void memlego_cache_get_counts(struct memlego_cache_state *state);
u64 memlego_cache_count_remote_bypassed(void);

/* disk.c. Tries each that is listed, drops all others, and returns the first error. */
int memlego_cache_set_disks(const struct memlego_cache_disks *wanted);
void memlego_cache_get_disks(struct memlego_cache_state *state, struct memlego_cache_disks *list);

#endif
