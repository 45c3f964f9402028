/* SPDX-License-Identifier: Apache-2.0 */
#ifndef GUESTD_SWAPS_H
#define GUESTD_SWAPS_H

#include <stdbool.h>
#include <sys/types.h>
#include <memlego/ioctl.h>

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

/* Returns false, with errno set, if the kernel's list cannot be read. */
bool swaps_read(struct swaps *swaps);

#endif
