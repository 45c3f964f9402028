/* SPDX-License-Identifier: Apache-2.0 */
#ifndef GUESTD_SWAP_H
#define GUESTD_SWAP_H

#include "core/core.h"

#define SWAPS_PATH	"/proc/swaps"
#define OUR_SWAP_PATH	"/dev/" MEMLEGO_SWAP_NAME

struct swaps {
	bool ours_on;
	bool has_disk;
	/* The largest block device that is on, other than ours and zram. */
	char path[256];
	dev_t device;
	unsigned long size_kb, used_kb;
	int priority;
};

/* swaps.c. Returns false, with errno set, if the kernel's list cannot be read. */
bool swaps_read(struct swaps *swaps);

/*
 * takeover.c. Bring the guest's swap in line with a struct memlego_offer: let go of a disk
 * whose swap was turned off, and take over one whose swap is on. This can take minutes.
 */
struct outcome takeover_run(const void *offer);

/* resume_device.c */
/* If the guest hibernates to the swap disk, name our device in its place. Only while that is on. */
void resume_device_take(void);
/* The reverse. Only while the module still holds the disk. */
void resume_device_give_back(void);

/*
 * prefetch.c. Call after each new reading. @pooled is how many swapped pages are in the pool.
 * Sets *@draining once those are only copies, and clears it when the guest needs swap again.
 */
void prefetch_maintain(int64_t pooled, bool *draining);

#endif
