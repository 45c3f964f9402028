/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef MEMLEGO_SWAP_H
#define MEMLEGO_SWAP_H

#include <linux/types.h>
#include <memlego/ioctl.h>

struct memlego_swap;

struct memlego_drain {
	unsigned int pages;		/* that are still in the window */
	unsigned int failed_writes;	/* since the device was made */
};

struct memlego_swap *memlego_swap_create(dev_t disk, void *window,
					 unsigned int chunks);
/* Fails with -EBUSY while the device is open. */
int memlego_swap_destroy(struct memlego_swap *swap);

void memlego_swap_offer(struct memlego_swap *swap,
			const struct memlego_swap_offer *offer);
void memlego_swap_get_state(struct memlego_swap *swap, struct memlego_state *state);

/* Move every page to the disk and give up every chunk, in the background, until the next offer. */
void memlego_swap_begin_drain(struct memlego_swap *swap);
struct memlego_drain memlego_swap_get_drain(struct memlego_swap *swap);
/* The same, and wait for it however long it takes. */
void memlego_swap_drain(struct memlego_swap *swap);

#endif
