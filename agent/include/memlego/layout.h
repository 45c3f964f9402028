/* SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0 */
/*
 * A trust group's region: see docs/contributor/formats.md. It begins with one header for
 * each member slot, which only that member writes, and which the host wipes when the
 * member has gone. The host's twin is in memlego_plugin/bricks/pipe/.
 */
#ifndef MEMLEGO_LAYOUT_H
#define MEMLEGO_LAYOUT_H

#include <memlego/ioctl.h>
#include <memlego/ring.h>

#define MEMLEGO_HEADER_MAGIC	0x4b534544
#define MEMLEGO_LAYOUT_VERSION	1

/* A slot's ivshmem peer ID is this plus the slot, which tells ours from other devices. */
#define MEMLEGO_FIRST_PEER	0x4d00
#define MEMLEGO_REGION_SHIFT	17		/* of a region's chunks */
#define MEMLEGO_REGION_CHUNKS	8192		/* at most */
#define MEMLEGO_SEGMENTS	128		/* that one member may hold */

enum memlego_vector {
	MEMLEGO_VECTOR_PIPES,
	MEMLEGO_VECTOR_SEGMENTS,
	MEMLEGO_VECTORS,
};

/* A directory entry. Each member that holds a segment has one for it. */
struct memlego_dirent {
	__u32 id;		/* random; zero in an unused entry */
	__u32 ready;		/* zero while its creator may still withdraw it */
	__u32 first;		/* chunk */
	__u32 size;
	__u32 owners;		/* in this member */
	char name[MEMLEGO_NAME_BYTES];
};

struct memlego_member_header {
	struct memlego_ring_out out[MEMLEGO_SLOTS];	/* to each slot */
	struct memlego_ring_in in[MEMLEGO_SLOTS];	/* from each slot */
	struct memlego_dirent directory[MEMLEGO_SEGMENTS];

	/* The last page, which is wiped last. Every later version keeps it as it is. */
	__u32 magic;		/* without it, the header is empty whatever it holds */
	__u32 version;
	__u32 membership;	/* the host's ID for this member; zero if it takes no frames */
	__u32 joins;		/* rises when it has joined another member's segment */
	__u32 sleep_mark;	/* not zero while its kernel has suspended the device; peers ignore it */
	__u32 reserved[11];
	__u64 allocated[MEMLEGO_REGION_CHUNKS / 64];	/* a bitmap of the chunks that it uses */
	__u8 unused[3008];
};

#endif
