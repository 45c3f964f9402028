/* SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0 */
/* What memlego-guestd asks of memlego.ko, through /dev/memlego. */
#ifndef MEMLEGO_IOCTL_H
#define MEMLEGO_IOCTL_H

#include <linux/ioctl.h>
#include <linux/types.h>

#define MEMLEGO_CONTROL_NAME	"memlego"
#define MEMLEGO_SWAP_NAME	"memlego-swap"

#define MEMLEGO_CHUNK_SHIFT	21
#define MEMLEGO_MAX_CHUNKS	32768
/* In a chunk map, chunk n is bit n % 8 of byte n / 8. */
#define MEMLEGO_MAP_BYTES	(MEMLEGO_MAX_CHUNKS / 8)

struct memlego_swap_attach {
	__u32 disk_major;
	__u32 disk_minor;
	__u32 chunks;		/* swap may be granted chunks 0 to chunks - 1 */
	__u32 reserved;		/* zero */
};

struct memlego_swap_offer {
	__u32 limit;		/* most chunks to hold from now on */
	__u32 reserved;		/* zero */
	__u8 grant[MEMLEGO_MAP_BYTES];
};

struct memlego_state {
	__u32 window_mb;	/* zero if no window is mapped */
	__u32 swap_chunks;	/* zero if swap is not attached */
	__u32 want;		/* chunks in use, and the credit wished for */
	__u32 stored_pages;
	__u64 written_through_pages;
	__u64 demoted_pages;
	/* A chunk that has left this map is not touched until granted again. */
	__u8 held[MEMLEGO_MAP_BYTES];
};

#define MEMLEGO_IOC_MAGIC	0xD7
/* /dev/memlego polls readable when want or held changed since the last call. */
#define MEMLEGO_GET_STATE	_IOR(MEMLEGO_IOC_MAGIC, 0, struct memlego_state)
/* Claim the disk and create /dev/memlego-swap in front of it. */
#define MEMLEGO_SWAP_ATTACH	_IOW(MEMLEGO_IOC_MAGIC, 1, struct memlego_swap_attach)
/* Undo that. Fails with EBUSY while the swap device is open. */
#define MEMLEGO_SWAP_DETACH	_IO(MEMLEGO_IOC_MAGIC, 2)
#define MEMLEGO_SWAP_OFFER	_IOW(MEMLEGO_IOC_MAGIC, 3, struct memlego_swap_offer)

#endif
