/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef MEMLEGO_SWAP_DEVICE_H
#define MEMLEGO_SWAP_DEVICE_H

#include "compat.h"
#include "evict.h"

struct memlego_swap {
	struct memlego_store store;
	struct memlego_evictor evictor;
	struct memlego_claim lower;
	struct gendisk *disk;
	struct bio_set splits;
	bool dying;		/* under disk->open_mutex */
};

struct memlego_swap *memlego_swap_create(dev_t disk, void *window, unsigned int chunks);
/* Fails with -EBUSY while the device is open. */
int memlego_swap_destroy(struct memlego_swap *swap);

#endif
