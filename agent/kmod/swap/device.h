/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef MEMLEGO_SWAP_DEVICE_H
#define MEMLEGO_SWAP_DEVICE_H

#include "compat/claim.h"
#include "evict.h"
#include "readahead.h"

struct memlego_swap {
	struct memlego_store store;
	struct memlego_evictor evictor;
	struct memlego_readahead readahead;
	struct memlego_claim lower;
	struct gendisk *disk;
	struct bio_set splits;
	atomic_t openers;	/* negative once it is being destroyed */
};

struct memlego_swap *memlego_swap_create(dev_t disk, void *window, unsigned int chunks);
/* Fails with -EBUSY while the device is open. */
int memlego_swap_destroy(struct memlego_swap *swap);

#endif
