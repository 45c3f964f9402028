/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef MEMLEGO_REGION_H
#define MEMLEGO_REGION_H

#include <linux/spinlock.h>
#include <linux/workqueue.h>
#include <memlego/layout.h>

#define MEMLEGO_HEADER_CHUNKS \
	((MEMLEGO_SLOTS * sizeof(struct memlego_member_header)) >> MEMLEGO_REGION_SHIFT)

/* Other members can write anything to all of @headers, our own included, at any time. */
struct memlego_region {
	struct memlego_member_header *headers;	/* which is where the region begins */
	struct memlego_member_header *own;
	phys_addr_t start;
	unsigned int chunks;
	unsigned int slot;
	void __iomem *registers;
	struct memlego_pipes *pipes;
	struct delayed_work maintain;
	/* Under the device's lock. */
	bool is_paused;			/* it has no routes and no maintenance */
	bool is_lost;			/* in a hibernation, so it is never touched again */
	u32 sleep_mark;			/* what our header had at the last suspend or freeze */

	/* The truth behind our header's last page. */
	spinlock_t alloc_lock;
	u32 joins;
	u64 allocated[MEMLEGO_REGION_CHUNKS / 64];
};

static inline void *memlego_region_chunk(const struct memlego_region *region, unsigned int chunk)
{
	return (void *)region->headers + ((size_t)chunk << MEMLEGO_REGION_SHIFT);
}

static inline bool memlego_member_is_present(const struct memlego_member_header *header)
{
	return READ_ONCE(header->magic) == MEMLEGO_HEADER_MAGIC;
}

/* Whether more than its claims can be understood. */
static inline bool memlego_member_is_compatible(const struct memlego_member_header *header)
{
	return memlego_member_is_present(header) && READ_ONCE(header->version) == MEMLEGO_LAYOUT_VERSION;
}

void memlego_region_ring(const struct memlego_region *region, unsigned int slot,
			 enum memlego_vector vector);

int memlego_region_register(void);
void memlego_region_unregister(void);

#endif
