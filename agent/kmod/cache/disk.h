/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef MEMLEGO_CACHED_DISK_H
#define MEMLEGO_CACHED_DISK_H

#include <linux/blk-mq.h>
#include <memlego/ioctl.h>

#include "bypass.h"
#include "compat.h"

/* Blocks @first to @end - 1, while a request for them is with the driver. */
struct memlego_range {
	struct list_head link;
	u64 first, end;
};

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
	unsigned int turn;			/* counts reads, roughly */

	spinlock_t lock;			/* for the rest; nests outside the index's */
	u64 owner;
	bool has_lost_track;			/* of a write, so nothing is stored any more */
	struct list_head fills, writes;
	struct memlego_streams streams;
	struct memlego_latency latency;
	unsigned int nr_tags;
	struct memlego_write by_tag[];
};

/* io.c */
blk_status_t memlego_cache_queue_rq(struct blk_mq_hw_ctx *hctx,
				    const struct blk_mq_queue_data *data);
void memlego_cache_complete(struct request *request);
void memlego_cache_get_counts(struct memlego_cache_state *state);

/* disk.c. Tries each that is listed, drops all others, and returns the first error. */
int memlego_cache_set_disks(const struct memlego_cache_disks *wanted);
void memlego_cache_get_disks(struct memlego_cache_state *state, struct memlego_cache_disks *list);

#endif
