/* SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0 */
/* The ioctls of memlego.ko: the daemon's on /dev/memlego, and libmemlego's on /dev/memlego-shm. */
#ifndef MEMLEGO_IOCTL_H
#define MEMLEGO_IOCTL_H

#include <linux/ioctl.h>
#include <linux/types.h>

#define MEMLEGO_CONTROL_NAME	"memlego"
#define MEMLEGO_SWAP_NAME	"memlego-swap"
#define MEMLEGO_SHM_NAME	"memlego-shm"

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
	/* With the cache's. A chunk that has left this map is not touched until granted again. */
	__u8 held[MEMLEGO_MAP_BYTES];
};

#define MEMLEGO_MAX_DISKS	32

struct memlego_cache_size {
	__u32 chunks;		/* how many to use, at the end of the window */
	__u32 most_chunks;
};

struct memlego_device {
	__u32 major, minor;
};

struct memlego_cache_disks {
	__u32 count;
	__u32 reserved;		/* zero */
	struct memlego_device devices[MEMLEGO_MAX_DISKS];
};

struct memlego_cache_state {
	__u32 chunks;
	__u32 room_chunks;	/* of the window, beyond swap's range */
	__u32 stored_blocks;
	__u16 disks;
	__u16 disks_aside;	/* bypassed, as they are faster than the cache just now */
	__u64 hits, misses, bypassed;	/* reads */
	__u64 lost_blocks;	/* whose checksum showed that the host had taken them */
};

struct memlego_cache_answer {
	struct memlego_cache_state state;
	struct memlego_cache_disks disks;
};

enum memlego_remote_operation {
	MEMLEGO_REMOTE_PUT = 1,	/* a page follows, and nothing is answered */
	MEMLEGO_REMOTE_GET = 2,	/* the answer is a page, of zeros for a miss */
};

struct memlego_remote_command {
	__u32 operation;
	__u32 slot;
};

struct memlego_remote_state {
	__u32 stored_blocks;
	__u32 latency_us;
	__u64 hits;		/* reads, as are the next two */
	__u64 lost;		/* whose blocks had gone, or were wrong */
	__u64 bypassed;		/* as the disk was quicker */
	__u64 timeouts;
};

#define MEMLEGO_SLOTS		32	/* members of a trust group on one host */
#define MEMLEGO_MAX_LINKS	256
#define MEMLEGO_NAME_BYTES	44	/* of a segment, with its NUL */

/* A NIC of a co-resident member, and one of this guest's on the same network. */
struct memlego_link {
	__u8 theirs[6];
	__u8 ours[6];
	__u32 slot;
	__u32 membership;
};

struct memlego_peer_table {
	__u32 token;
	__u32 membership;	/* this guest's; zero if it has none */
	__u32 count;
	__u32 reserved;		/* zero */
	struct memlego_link links[MEMLEGO_MAX_LINKS];
};

struct memlego_traffic {
	__u32 token;		/* of the peer table in force */
	__u32 region_mb;	/* zero if no region is mapped */
	__u32 peers;		/* a bit for each slot that takes our frames */
	__u32 ring_kb;
	__u32 segment_kb;
	__u32 stalls;		/* how often a peer was given up for hung */
	__u64 tx_packets, tx_bytes;
	__u64 rx_packets, rx_bytes;
};

struct memlego_shm_open {
	__u64 size;		/* zero to take one that exists; its size comes back */
	char name[MEMLEGO_NAME_BYTES];
	__u32 reserved;		/* zero */
};

struct memlego_shm_wait {
	__u32 offset;
	__u32 value;
	__u32 timeout_ms;
	__u32 reserved;		/* zero */
};

#define MEMLEGO_IOC_MAGIC	0xD7
/* /dev/memlego polls readable when want or held changed since the last call. */
#define MEMLEGO_GET_STATE	_IOR(MEMLEGO_IOC_MAGIC, 0, struct memlego_state)
/* Claim the disk and create /dev/memlego-swap in front of it. */
#define MEMLEGO_SWAP_ATTACH	_IOW(MEMLEGO_IOC_MAGIC, 1, struct memlego_swap_attach)
/* Undo that. Fails with EBUSY while the swap device is open. */
#define MEMLEGO_SWAP_DETACH	_IO(MEMLEGO_IOC_MAGIC, 2)
#define MEMLEGO_SWAP_OFFER	_IOW(MEMLEGO_IOC_MAGIC, 3, struct memlego_swap_offer)
#define MEMLEGO_SET_PEER_TABLE	_IOW(MEMLEGO_IOC_MAGIC, 4, struct memlego_peer_table)
#define MEMLEGO_GET_TRAFFIC	_IOR(MEMLEGO_IOC_MAGIC, 5, struct memlego_traffic)
/* It takes no more than its room, or than it has the RAM to keep track of. */
#define MEMLEGO_CACHE_RESIZE	_IOW(MEMLEGO_IOC_MAGIC, 6, struct memlego_cache_size)
/* Cache these whole disks and no others. It waits for their I/O. */
#define MEMLEGO_CACHE_SET_DISKS	_IOW(MEMLEGO_IOC_MAGIC, 7, struct memlego_cache_disks)
#define MEMLEGO_GET_CACHE	_IOR(MEMLEGO_IOC_MAGIC, 8, struct memlego_cache_answer)
/*
 * A hibernation, even one that fails, gives up every chunk. A grant from before it may be
 * that of a QEMU which has gone, so none is taken until this has returned 1. The caller must
 * then discard all that it has read from the host. At other times it returns 0.
 */
#define MEMLEGO_RESUME		_IO(MEMLEGO_IOC_MAGIC, 9)
/*
 * Use a remote cache of up to this many slots, until the descriptor that is returned is closed.
 * Reading that gives whole commands, and the answers are written to it in their order.
 */
#define MEMLEGO_REMOTE_OPEN	_IOW(MEMLEGO_IOC_MAGIC, 10, __u32)
#define MEMLEGO_GET_REMOTE	_IOR(MEMLEGO_IOC_MAGIC, 11, struct memlego_remote_state)

/*
 * On /dev/memlego-shm. An open file owns one segment, to be mapped MAP_SHARED.
 * Once the guest has lost the region, the segment is a private copy, and these
 * fail with ENOTCONN.
 */
#define MEMLEGO_SHM_OPEN	_IOWR(MEMLEGO_IOC_MAGIC, 16, struct memlego_shm_open)
/* Returns how many own it, in the whole group. */
#define MEMLEGO_SHM_OWNERS	_IO(MEMLEGO_IOC_MAGIC, 17)
/* If the __u32 at the offset has the value, sleep until a wake: perhaps that of another segment. */
#define MEMLEGO_SHM_WAIT	_IOW(MEMLEGO_IOC_MAGIC, 18, struct memlego_shm_wait)
#define MEMLEGO_SHM_WAKE	_IO(MEMLEGO_IOC_MAGIC, 19)
/*
 * Returns the number of a page of the file, to be mapped alone and read-only. It begins with
 * a __u32 that is zero until the segment is a private copy. This call works even then.
 */
#define MEMLEGO_SHM_STATUS_PAGE	_IO(MEMLEGO_IOC_MAGIC, 20)

#endif
