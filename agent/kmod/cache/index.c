// SPDX-License-Identifier: GPL-2.0-only
/*
 * Which disk blocks are in the cache's part of the window: its last chunks.
 *
 * The host may take those away at any moment, so a block counts as read only if the
 * copy has its checksum. All that is needed to tell is in the guest's own RAM.
 *
 * A block that has just been read is in the page cache too, so it displaces another
 * only when it is read again. Until then it is a ghost: a fingerprint with no data.
 * Victims are chosen by a clock, which spares a slot once for each use.
 */

#include <linux/bitmap.h>
#include <linux/hash.h>
#include <linux/mm.h>
#include <linux/slab.h>
#include <linux/xxhash.h>

#include "index.h"

#define CHUNK_SLOTS	(1U << (MEMLEGO_CHUNK_SHIFT - PAGE_SHIFT))
#define NO_SLOT		U32_MAX
#define MAX_USES	3
#define MAX_TICKS	64
/* A cache is not worth pushing anything out of the guest's RAM for. */
#define GFP_INDEX	(GFP_KERNEL | __GFP_NORETRY | __GFP_NOWARN)

struct slot {
	struct memlego_block block;	/* owner is zero if it is free */
	u64 checksum;
	u32 next;			/* in its bucket, or among its chunk's free slots */
	u32 uses;
};

struct chunk {
	struct slot *slots;
	u32 first_free;
};

struct tables {
	struct chunk *chunks;
	u32 *buckets;
	u16 *ghosts;			/* two for each bucket */
	u32 most_chunks, bits;
};

/* Covers all below, and each copy, so that no chunk is given back under one. */
static DEFINE_SPINLOCK(lock);
static struct tables tables;
static DECLARE_BITMAP(has_free, MEMLEGO_MAX_CHUNKS);
static void *window_end;
static u32 nr_chunks, nr_stored, hand;
static u64 nr_lost;

static struct slot *slot_at(u32 index)
{
	return &tables.chunks[index / CHUNK_SLOTS].slots[index % CHUNK_SLOTS];
}

static void *data_at(u32 index)
{
	return window_end - ((size_t)index + 1) * PAGE_SIZE;
}

static u64 hash_of(struct memlego_block block)
{
	return (block.number + (block.owner << 40)) * GOLDEN_RATIO_64;
}

static u16 *ghost_of(struct memlego_block block)
{
	return &tables.ghosts[hash_of(block) >> (63 - tables.bits)];
}

static u16 fingerprint(struct memlego_block block)
{
	return (u16)(hash_of(block) >> 16) ?: 1;
}

/* What points to the block's slot, or else to NO_SLOT. */
static u32 *link_to(struct memlego_block block)
{
	u32 *link = &tables.buckets[hash_of(block) >> (64 - tables.bits)];

	while (*link != NO_SLOT && memcmp(&slot_at(*link)->block, &block, sizeof(block)))
		link = &slot_at(*link)->next;
	return link;
}

static void put_free(u32 index)
{
	struct chunk *chunk = &tables.chunks[index / CHUNK_SLOTS];

	*slot_at(index) = (struct slot){ .next = chunk->first_free };
	chunk->first_free = index;
	__set_bit(index / CHUNK_SLOTS, has_free);
}

static u32 take_free(void)
{
	u32 number = find_first_bit(has_free, nr_chunks), index;

	if (number >= nr_chunks)
		return NO_SLOT;
	index = tables.chunks[number].first_free;
	tables.chunks[number].first_free = slot_at(index)->next;
	if (slot_at(index)->next == NO_SLOT)
		__clear_bit(number, has_free);
	return index;
}

static void drop(u32 *link)
{
	u32 index = *link;
	struct slot *slot = slot_at(index);

	if (slot->uses)
		*ghost_of(slot->block) = fingerprint(slot->block);
	*link = slot->next;
	put_free(index);
	nr_stored--;
}

/* Gives up if all that it meets is in use. No slot is free. */
static void evict(void)
{
	int ticks;

	for (ticks = 0; ticks < MAX_TICKS; ticks++) {
		struct slot *slot;

		hand = (hand + 1) % (nr_chunks * CHUNK_SLOTS);
		slot = slot_at(hand);
		if (!slot->uses) {
			drop(link_to(slot->block));
			return;
		}
		slot->uses--;
	}
}

bool memlego_index_read(struct memlego_block block, void *page)
{
	unsigned long flags;
	u32 index, *link;
	u64 checksum;

	spin_lock_irqsave(&lock, flags);
	index = nr_chunks ? *link_to(block) : NO_SLOT;
	if (index == NO_SLOT) {
		spin_unlock_irqrestore(&lock, flags);
		return false;
	}
	memcpy(page, data_at(index), PAGE_SIZE);
	checksum = slot_at(index)->checksum;
	slot_at(index)->uses = min(slot_at(index)->uses + 1, (u32)MAX_USES);
	spin_unlock_irqrestore(&lock, flags);
	if (xxh64(page, PAGE_SIZE, 0) == checksum)
		return true;

	spin_lock_irqsave(&lock, flags);
	nr_lost++;
	link = nr_chunks ? link_to(block) : NULL;
	if (link && *link != NO_SLOT)
		drop(link);
	spin_unlock_irqrestore(&lock, flags);
	return false;
}

enum memlego_admission memlego_index_admit(struct memlego_block block)
{
	enum memlego_admission admission = MEMLEGO_REJECT;
	unsigned long flags;

	spin_lock_irqsave(&lock, flags);
	if (nr_chunks) {
		if (*ghost_of(block) == fingerprint(block))
			admission = MEMLEGO_ADMIT_REUSED;
		else if (nr_stored < nr_chunks * CHUNK_SLOTS)
			admission = MEMLEGO_ADMIT_IF_ROOM;
		*ghost_of(block) = fingerprint(block);
	}
	spin_unlock_irqrestore(&lock, flags);
	return admission;
}

void memlego_index_store(struct memlego_block block, const void *page,
			 enum memlego_admission admission)
{
	u64 checksum = xxh64(page, PAGE_SIZE, 0);
	bool is_reused = admission == MEMLEGO_ADMIT_REUSED;
	unsigned long flags;
	u32 index;

	spin_lock_irqsave(&lock, flags);
	if (!nr_chunks || *link_to(block) != NO_SLOT)
		goto unlock;
	if (is_reused && nr_stored == nr_chunks * CHUNK_SLOTS)
		evict();
	index = take_free();
	if (index == NO_SLOT)
		goto unlock;
	memcpy(data_at(index), page, PAGE_SIZE);
	*slot_at(index) = (struct slot){ block, checksum, NO_SLOT, is_reused };
	*link_to(block) = index;
	nr_stored++;
unlock:
	spin_unlock_irqrestore(&lock, flags);
}

void memlego_index_invalidate(struct memlego_block block, u64 count)
{
	unsigned long flags;
	u32 *link;

	spin_lock_irqsave(&lock, flags);
	for (; count && nr_stored; count--, block.number++) {
		link = link_to(block);
		if (*link != NO_SLOT)
			drop(link);
	}
	spin_unlock_irqrestore(&lock, flags);
}

u64 memlego_index_new_owner(void)
{
	static atomic64_t last;

	return atomic64_inc_return(&last);
}

static bool add_chunk(void)
{
	struct slot *slots = kvmalloc_array(CHUNK_SLOTS, sizeof(*slots), GFP_INDEX);
	u32 i;

	if (!slots)
		return false;
	spin_lock_irq(&lock);
	tables.chunks[nr_chunks] = (struct chunk){ slots, NO_SLOT };
	for (i = CHUNK_SLOTS; i--;)
		put_free(nr_chunks * CHUNK_SLOTS + i);
	nr_chunks++;
	spin_unlock_irq(&lock);
	return true;
}

static void remove_chunk(void)
{
	struct slot *slots = tables.chunks[nr_chunks - 1].slots;
	u32 i;

	spin_lock_irq(&lock);
	for (i = 0; i < CHUNK_SLOTS; i++)
		if (slots[i].block.owner)
			drop(link_to(slots[i].block));
	nr_chunks--;
	spin_unlock_irq(&lock);
	kvfree(slots);
}

static void free_tables(struct tables *old)
{
	kvfree(old->chunks);
	kvfree(old->buckets);
	kvfree(old->ghosts);
	*old = (struct tables){ };
}

/* With no chunks, nobody else looks at the tables. */
static void renew_tables(u32 most_chunks)
{
	free_tables(&tables);
	if (!most_chunks)
		return;
	tables.most_chunks = most_chunks;
	tables.bits = order_base_2(most_chunks * CHUNK_SLOTS);
	tables.chunks = kvcalloc(most_chunks, sizeof(*tables.chunks), GFP_INDEX);
	tables.buckets = kvmalloc(sizeof(u32) << tables.bits, GFP_INDEX);
	tables.ghosts = kvzalloc(2 * sizeof(u16) << tables.bits, GFP_INDEX);
	if (tables.chunks && tables.buckets && tables.ghosts)
		memset32(tables.buckets, NO_SLOT, 1UL << tables.bits);
	else
		free_tables(&tables);
}

void memlego_index_resize(void *end, u32 chunks, u32 most)
{
	bool afresh = !chunks || most > tables.most_chunks || end != window_end;

	while (nr_chunks > (afresh ? 0 : chunks)) {
		remove_chunk();
		cond_resched();
	}
	if (afresh) {
		renew_tables(chunks ? most : 0);
		window_end = end;
	}
	while (nr_chunks < min(chunks, tables.most_chunks) && add_chunk())
		cond_resched();
}

u32 memlego_index_chunks(void)
{
	return nr_chunks;
}

void memlego_index_get_state(struct memlego_cache_state *state)
{
	spin_lock_irq(&lock);
	state->chunks = nr_chunks;
	state->stored_blocks = nr_stored;
	state->lost_blocks = nr_lost;
	spin_unlock_irq(&lock);
}
