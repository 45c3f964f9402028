// SPDX-License-Identifier: GPL-2.0-only
/*
 * Who uses which chunk of the region. There is no lock for a dead member to
 * hold, and no free list for it to leak: a chunk is free while no desk claims it.
 *
 * A member claims first and looks afterwards, so of two that want one chunk at
 * least one sees the other, and withdraws. A search could still miss a segment
 * that passes from a desk it has yet to read to one that it has read. So whoever
 * joins a segment counts that, and a search during which a count rose is void.
 */

#include <linux/bitops.h>

#include "claims.h"

#define TRIES 4

static bool is_set(const u64 *map, unsigned int chunk)
{
	return READ_ONCE(map[chunk / 64]) & BIT_ULL(chunk % 64);
}

static void claims_mark(struct memlego_region *region, unsigned int first, unsigned int count,
			bool claimed)
{
	unsigned int chunk;

	for (chunk = first; chunk < first + count; chunk++) {
		u64 *word = &region->claims[chunk / 64];

		*word = claimed ? *word | BIT_ULL(chunk % 64) : *word & ~BIT_ULL(chunk % 64);
		WRITE_ONCE(region->own->claims[chunk / 64], *word);
	}
}

static u64 claimed_by_others(const struct memlego_region *region, unsigned int word)
{
	unsigned int slot;
	u64 claimed = 0;

	for (slot = 0; slot < MEMLEGO_SLOTS; slot++)
		if (slot != region->slot && memlego_desk_is_taken(&region->desks[slot]))
			claimed |= READ_ONCE(region->desks[slot].claims[word]);
	return claimed;
}

/* The first run in [@from, @to) that is free of others' claims, and of @own if given. */
static int find_run(const struct memlego_region *region, const u64 *own, unsigned int count,
		    unsigned int from, unsigned int to)
{
	unsigned int chunk, run = 0;
	u64 claimed = 0;

	for (chunk = from; chunk < to; chunk++) {
		if (chunk == from || !(chunk % 64))
			claimed = claimed_by_others(region, chunk / 64) | (own ? own[chunk / 64] : 0);
		run = claimed & BIT_ULL(chunk % 64) ? 0 : run + 1;
		if (run == count)
			return chunk + 1 - count;
	}
	return -ENOSPC;
}

static int claims_try(struct memlego_region *region, unsigned int count, unsigned int lowest)
{
	int first = find_run(region, region->claims, count, lowest, region->chunks);
	u32 joins;

	if (first < 0)
		return first;
	claims_mark(region, first, count, true);
	joins = memlego_claims_joins(region);
	if (find_run(region, NULL, count, first, first + count) == first &&
	    memlego_claims_joins(region) == joins)
		return first;
	claims_mark(region, first, count, false);
	return -EAGAIN;
}

int memlego_claims_take(struct memlego_region *region, unsigned int count, unsigned int lowest)
{
	int tries, first = -EAGAIN;

	lowest = max_t(unsigned int, lowest, MEMLEGO_DESK_CHUNKS);
	spin_lock_bh(&region->claims_lock);
	/* After a clash, go where the other is unlikely to. */
	for (tries = 0; tries < TRIES && first == -EAGAIN; tries++)
		first = claims_try(region, count, lowest + (tries % 2) * region->slot);
	spin_unlock_bh(&region->claims_lock);
	return first;
}

bool memlego_claims_join(struct memlego_region *region, unsigned int first, unsigned int count)
{
	bool joined = first >= MEMLEGO_DESK_CHUNKS && first < region->chunks &&
		      count <= region->chunks - first;
	unsigned int i;

	spin_lock_bh(&region->claims_lock);
	for (i = 0; joined && i < count; i++)
		joined = !is_set(region->claims, first + i);
	if (joined) {
		claims_mark(region, first, count, true);
		virt_store_release(&region->own->joins, ++region->joins);
		virt_mb();
	}
	spin_unlock_bh(&region->claims_lock);
	return joined;
}

void memlego_claims_drop(struct memlego_region *region, unsigned int first, unsigned int count)
{
	spin_lock_bh(&region->claims_lock);
	/* Our last use of them comes first. */
	virt_mb();
	claims_mark(region, first, count, false);
	spin_unlock_bh(&region->claims_lock);
}

unsigned long memlego_claims_holders(const struct memlego_region *region, unsigned int chunk)
{
	unsigned long holders = 0;
	unsigned int slot;

	for (slot = 0; slot < MEMLEGO_SLOTS; slot++)
		if (slot != region->slot && memlego_desk_is_taken(&region->desks[slot]) &&
		    is_set(region->desks[slot].claims, chunk))
			holders |= BIT(slot);
	return holders;
}

u32 memlego_claims_joins(const struct memlego_region *region)
{
	unsigned int slot;
	u32 joins = 0;

	/* These order the search, and the claim or listing before it, against the counts. */
	virt_mb();
	for (slot = 0; slot < MEMLEGO_SLOTS; slot++)
		joins += READ_ONCE(region->desks[slot].joins);
	virt_rmb();
	return joins;
}

void memlego_claims_publish(struct memlego_region *region)
{
	struct memlego_desk *desk = region->own;

	spin_lock_bh(&region->claims_lock);
	memcpy(desk->claims, region->claims, sizeof(desk->claims));
	WRITE_ONCE(desk->version, MEMLEGO_LAYOUT_VERSION);
	virt_store_release(&desk->magic, MEMLEGO_DESK_MAGIC);
	spin_unlock_bh(&region->claims_lock);
}

void memlego_claims_init(struct memlego_region *region)
{
	spin_lock_init(&region->claims_lock);
	memlego_claims_publish(region);
}
