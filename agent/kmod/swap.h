/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef MEMLEGO_SWAP_H
#define MEMLEGO_SWAP_H

#include <linux/types.h>
#include <memlego/ioctl.h>

struct memlego_swap;

struct memlego_swap *memlego_swap_create(dev_t disk, void *window,
					 unsigned int chunks);
/* Fails with -EBUSY while the device is open. */
int memlego_swap_destroy(struct memlego_swap *swap);

void memlego_swap_offer(struct memlego_swap *swap,
			const struct memlego_swap_offer *offer);
void memlego_swap_get_state(struct memlego_swap *swap, struct memlego_state *state);
void memlego_swap_drain(struct memlego_swap *swap);

#endif
