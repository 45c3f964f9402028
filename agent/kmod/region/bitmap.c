// SPDX-License-Identifier: GPL-2.0-only
/*
 * Who uses which chunk of the region, by the allocation bitmap in each member's header.
 * There is no lock for a dead member to hold, and no free list for it to leak: a chunk
 * is free while no bitmap has it.
 *
 * A member sets its bits first and looks afterwards, so of two that want one chunk at
 * least one sees the other, and withdraws. A search could still miss a segment
 * that passes from a header it has yet to read to one that it has read. So whoever
 * joins a segment counts that, and a search during which a count rose is void.
 */

#include <linux/bitops.h>

#include "region.h"

#define TRIES 4

static bool is_set(const u64 *map, unsigned int chunk)
{
	return READ_ONCE(map[chunk / 64]) & BIT_ULL(chunk % 64);
}

static void mark_allocated(struct memlego_region *region, unsigned int first, unsigned int count,
			   bool allocated)
{
	unsigned int chunk;

	for (chunk = first; chunk < first + count; chunk++) {
		u64 *word = &region->allocated[chunk / 64];

		*word = allocated ? *word | BIT_ULL(chunk % 64) : *word & ~BIT_ULL(chunk % 64);
		WRITE_ONCE(region->own->allocated[chunk / 64], *word);
	}
}

static u64 allocated_by_others(const struct memlego_region *region, unsigned int word)
{
	unsigned int slot;
	u64 allocated = 0;

	for (slot = 0; slot < MEMLEGO_SLOTS; slot++)
		if (slot != region->slot && memlego_member_is_present(&region->headers[slot]))
			allocated |= READ_ONCE(region->headers[slot].allocated[word]);
	return allocated;
}

/* The first run in [@from, @to) that is free in others' bitmaps, and in @own if given. */
static int find_run(const struct memlego_region *region, const u64 *own, unsigned int count,
		    unsigned int from, unsigned int to)
{
	unsigned int chunk, run = 0;
	u64 allocated = 0;

	for (chunk = from; chunk < to; chunk++) {
		if (chunk == from || !(chunk % 64))
			allocated = allocated_by_others(region, chunk / 64) | (own ? own[chunk / 64] : 0);
		run = allocated & BIT_ULL(chunk % 64) ? 0 : run + 1;
		if (run == count)
			return chunk + 1 - count;
	}
	return -ENOSPC;
}

static int try_alloc(struct memlego_region *region, unsigned int count, unsigned int lowest)
{
	int first = find_run(region, region->allocated, count, lowest, region->chunks);
	u32 joins;

	if (first < 0)
		return first;
	mark_allocated(region, first, count, true);
	joins = memlego_chunks_joins(region);
	if (find_run(region, NULL, count, first, first + count) == first &&
	    memlego_chunks_joins(region) == joins)
		return first;
	mark_allocated(region, first, count, false);
	return -EAGAIN;
}

int memlego_chunks_alloc(struct memlego_region *region, unsigned int count, unsigned int lowest)
{
	int tries, first = -EAGAIN;

	lowest = max_t(unsigned int, lowest, MEMLEGO_HEADER_CHUNKS);
	spin_lock_bh(&region->alloc_lock);
	/* After a clash, go where the other is unlikely to. */
	for (tries = 0; tries < TRIES && first == -EAGAIN; tries++)
		first = try_alloc(region, count, lowest + (tries % 2) * region->slot);
	spin_unlock_bh(&region->alloc_lock);
	return first;
}

bool memlego_chunks_join(struct memlego_region *region, unsigned int first, unsigned int count)
{
	bool joined = first >= MEMLEGO_HEADER_CHUNKS && first < region->chunks &&
		      count <= region->chunks - first;
	unsigned int i;

	spin_lock_bh(&region->alloc_lock);
	for (i = 0; joined && i < count; i++)
		joined = !is_set(region->allocated, first + i);
	if (joined) {
		mark_allocated(region, first, count, true);
		virt_store_release(&region->own->joins, ++region->joins);
		virt_mb();
	}
	spin_unlock_bh(&region->alloc_lock);
	return joined;
}

void memlego_chunks_free(struct memlego_region *region, unsigned int first, unsigned int count)
{
	spin_lock_bh(&region->alloc_lock);
	/* Our last use of them comes first. */
	virt_mb();
	mark_allocated(region, first, count, false);
	spin_unlock_bh(&region->alloc_lock);
}

unsigned long memlego_chunks_holders(const struct memlego_region *region, unsigned int chunk)
{
	unsigned long holders = 0;
	unsigned int slot;

	for (slot = 0; slot < MEMLEGO_SLOTS; slot++)
		if (slot != region->slot && memlego_member_is_present(&region->headers[slot]) &&
		    is_set(region->headers[slot].allocated, chunk))
			holders |= BIT(slot);
	return holders;
}

u32 memlego_chunks_joins(const struct memlego_region *region)
{
	unsigned int slot;
	u32 joins = 0;

	/* These order the search, and the bits or entry before it, against the counts. */
	virt_mb();
	for (slot = 0; slot < MEMLEGO_SLOTS; slot++)
		joins += READ_ONCE(region->headers[slot].joins);
	virt_rmb();
	return joins;
}

void memlego_chunks_publish(struct memlego_region *region)
{
	struct memlego_member_header *header = region->own;

	spin_lock_bh(&region->alloc_lock);
	memcpy(header->allocated, region->allocated, sizeof(header->allocated));
	WRITE_ONCE(header->version, MEMLEGO_LAYOUT_VERSION);
	virt_store_release(&header->magic, MEMLEGO_HEADER_MAGIC);
	spin_unlock_bh(&region->alloc_lock);
}
