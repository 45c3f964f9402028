/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef MEMLEGO_REGION_H
#define MEMLEGO_REGION_H

#include <linux/spinlock.h>
#include <linux/workqueue.h>
#include <memlego/layout.h>

#define MEMLEGO_DESK_CHUNKS \
	((MEMLEGO_SLOTS * sizeof(struct memlego_desk)) >> MEMLEGO_REGION_SHIFT)

/* Other members can write anything to all of @desks, our own included, at any time. */
struct memlego_region {
	struct memlego_desk *desks;	/* which is where the region begins */
	struct memlego_desk *own;
	phys_addr_t start;
	unsigned int chunks;
	unsigned int slot;
	void __iomem *registers;
	struct memlego_pipes *pipes;
	struct delayed_work upkeep;
	/* Under the device's lock. */
	bool is_paused;			/* it has no routes and no upkeep */
	bool is_lost;			/* in a hibernation, so it is never touched again */
	u32 sleep_mark;			/* what our desk had at the last suspend or freeze */

	/* The truth behind our desk's last page. */
	spinlock_t claims_lock;
	u32 joins;
	u64 claims[MEMLEGO_REGION_CHUNKS / 64];
};

static inline void *memlego_region_chunk(const struct memlego_region *region, unsigned int chunk)
{
	return (void *)region->desks + ((size_t)chunk << MEMLEGO_REGION_SHIFT);
}

static inline bool memlego_desk_is_taken(const struct memlego_desk *desk)
{
	return READ_ONCE(desk->magic) == MEMLEGO_DESK_MAGIC;
}

/* Whether more than its claims can be understood. */
static inline bool memlego_desk_is_legible(const struct memlego_desk *desk)
{
	return memlego_desk_is_taken(desk) && READ_ONCE(desk->version) == MEMLEGO_LAYOUT_VERSION;
}

void memlego_region_ring(const struct memlego_region *region, unsigned int slot,
			 enum memlego_vector vector);

int memlego_region_register(void);
void memlego_region_unregister(void);

#endif
