/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef MEMLEGO_EVICT_H
#define MEMLEGO_EVICT_H

#include <linux/completion.h>
#include <linux/workqueue.h>

#include "compat/block.h"
#include "store.h"

struct memlego_evictor {
	struct memlego_store *store;
	struct block_device *disk;
	/* Ordered, so the two works never overlap. */
	struct workqueue_struct *queue;
	struct work_struct demote;
	struct delayed_work maintain;
	unsigned int failed_writes;	/* batches */

	struct bio *bios[MEMLEGO_BATCH_MOST];
	struct bio_vec vecs[MEMLEGO_BATCH_MOST];
	atomic_t in_flight;
	struct completion done;
};

int memlego_evictor_start(struct memlego_evictor *evictor,
			  struct memlego_store *store, struct block_device *disk);
void memlego_evictor_stop(struct memlego_evictor *evictor);
void memlego_evictor_wake(struct memlego_evictor *evictor);

#endif
