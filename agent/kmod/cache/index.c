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
 *
 * A block's hash picks one of the shards, each of which has its own lock and an equal
 * run of the slots in every chunk. Blocks are copied under RCU alone: a slot that is
 * reused under a reader fails the checksum, and a chunk goes after a grace period.
 */

#include <linux/bitmap.h>
#include <linux/mm.h>
#include <linux/rcupdate.h>
#include <linux/slab.h>
#include <linux/xxhash.h>

#include "index.h"

#define CHUNK_SLOTS	(1U << (MEMLEGO_CHUNK_SHIFT - PAGE_SHIFT))
#define SHARD_BITS	4
#define NR_SHARDS	(1U << SHARD_BITS)
#define SHARD_SLOTS	(CHUNK_SLOTS / NR_SHARDS)
#define NO_SLOT		U32_MAX
#define MAX_USES	3
#define MAX_TICKS	64

struct slot {
	struct memlego_block block;	/* owner is zero if it is free, or being filled */
	u64 checksum;
	u32 next;			/* in its bucket, or among its chunk's free slots */
	u32 uses;
};

struct chunk {
	struct slot *slots;
	u32 first_free[NR_SHARDS];
};

/* A shard looks at these only while it has chunks, and only at its own part. */
static struct tables {
	struct chunk *chunks;
	unsigned long *has_free;	/* a bitmap of chunks for each shard */
	u32 *buckets;
	u16 *ghosts;			/* two for each bucket */
	u32 most_chunks, bits;
} tables;

static struct shard {
	spinlock_t lock;
	u32 nr_chunks, nr_taken, hand;
	u64 nr_lost;
} ____cacheline_aligned_in_smp shards[NR_SHARDS] = {
	[0 ... NR_SHARDS - 1].lock = __SPIN_LOCK_UNLOCKED(shards.lock),
};

#define for_each_shard(shard) for (shard = shards; shard < shards + NR_SHARDS; shard++)

static void *window_end;
static u32 nr_chunks;

static struct shard *shard_of(struct memlego_block block)
{
	return &shards[memlego_block_hash(block) >> (64 - SHARD_BITS)];
}

/* The index of a shard's slot number @nth. */
static u32 index_in(const struct shard *shard, u32 nth)
{
	return nth / SHARD_SLOTS * CHUNK_SLOTS + (shard - shards) * SHARD_SLOTS + nth % SHARD_SLOTS;
}

static bool is_full(const struct shard *shard)
{
	return shard->nr_taken == shard->nr_chunks * SHARD_SLOTS;
}

static unsigned long *has_free(const struct shard *shard)
{
	return tables.has_free + (shard - shards) * BITS_TO_LONGS(tables.most_chunks);
}

static u32 *first_free(const struct shard *shard, u32 chunk)
{
	return &tables.chunks[chunk].first_free[shard - shards];
}

static struct slot *slot_at(u32 index)
{
	return &tables.chunks[index / CHUNK_SLOTS].slots[index % CHUNK_SLOTS];
}

static void *data_at(u32 index)
{
	return window_end - ((size_t)index + 1) * PAGE_SIZE;
}

static u16 *ghost_of(struct memlego_block block)
{
	return &tables.ghosts[memlego_block_hash(block) >> (63 - tables.bits)];
}

static u16 fingerprint(struct memlego_block block)
{
	return (u16)(memlego_block_hash(block) >> 16) ?: 1;
}

/* What points to the block's slot, or else to NO_SLOT. */
static u32 *link_to(struct memlego_block block)
{
	u32 *link = &tables.buckets[memlego_block_hash(block) >> (64 - tables.bits)];

	while (*link != NO_SLOT && !memlego_is_same_block(slot_at(*link)->block, block))
		link = &slot_at(*link)->next;
	return link;
}

static u32 find(const struct shard *shard, struct memlego_block block)
{
	return shard->nr_chunks ? *link_to(block) : NO_SLOT;
}

static void put_free(struct shard *shard, u32 index)
{
	u32 *first = first_free(shard, index / CHUNK_SLOTS);

	*slot_at(index) = (struct slot){ .next = *first };
	*first = index;
	__set_bit(index / CHUNK_SLOTS, has_free(shard));
	shard->nr_taken--;
}

static u32 take_free(struct shard *shard, u32 chunk)
{
	u32 *first = first_free(shard, chunk), index = *first;

	*first = slot_at(index)->next;
	if (*first == NO_SLOT)
		__clear_bit(chunk, has_free(shard));
	shard->nr_taken++;
	return index;
}

static void drop(struct shard *shard, u32 index)
{
	struct slot *slot = slot_at(index);

	if (slot->uses)
		*ghost_of(slot->block) = fingerprint(slot->block);
	*link_to(slot->block) = slot->next;
	put_free(shard, index);
}

/* Gives up if all that it meets is in use. */
static void evict(struct shard *shard)
{
	int ticks;

	for (ticks = 0; ticks < MAX_TICKS; ticks++) {
		struct slot *slot;

		shard->hand = (shard->hand + 1) % (shard->nr_chunks * SHARD_SLOTS);
		slot = slot_at(index_in(shard, shard->hand));
		if (slot->uses) {
			slot->uses--;
		} else if (slot->block.owner) {
			drop(shard, index_in(shard, shard->hand));
			return;
		}
	}
}

bool memlego_index_read(struct memlego_block block, void *page)
{
	struct shard *shard = shard_of(block);
	unsigned long flags;
	u64 checksum = 0;
	u32 index;

	rcu_read_lock();
	spin_lock_irqsave(&shard->lock, flags);
	index = find(shard, block);
	if (index != NO_SLOT) {
		checksum = slot_at(index)->checksum;
		slot_at(index)->uses = min(slot_at(index)->uses + 1, (u32)MAX_USES);
	}
	spin_unlock_irqrestore(&shard->lock, flags);
	if (index != NO_SLOT)
		memcpy(page, data_at(index), PAGE_SIZE);
	rcu_read_unlock();
	if (index == NO_SLOT)
		return false;
	if (xxh64(page, PAGE_SIZE, 0) == checksum)
		return true;

	spin_lock_irqsave(&shard->lock, flags);
	if (find(shard, block) == index && slot_at(index)->checksum == checksum) {
		shard->nr_lost++;
		drop(shard, index);
	}
	spin_unlock_irqrestore(&shard->lock, flags);
	return false;
}

enum memlego_admission memlego_index_admit(struct memlego_block block)
{
	enum memlego_admission admission = MEMLEGO_REJECT;
	struct shard *shard = shard_of(block);
	unsigned long flags;

	spin_lock_irqsave(&shard->lock, flags);
	if (shard->nr_chunks) {
		if (*ghost_of(block) == fingerprint(block))
			admission = MEMLEGO_ADMIT_REUSED;
		else if (!is_full(shard))
			admission = MEMLEGO_ADMIT_IF_ROOM;
		*ghost_of(block) = fingerprint(block);
	}
	spin_unlock_irqrestore(&shard->lock, flags);
	return admission;
}

/* A slot that is the caller's alone, or NO_SLOT. */
static u32 reserve(struct shard *shard, struct memlego_block block, bool may_evict)
{
	if (!shard->nr_chunks || *link_to(block) != NO_SLOT)
		return NO_SLOT;
	if (may_evict && is_full(shard))
		evict(shard);
	if (is_full(shard))
		return NO_SLOT;
	return take_free(shard, find_first_bit(has_free(shard), shard->nr_chunks));
}

void memlego_index_store(struct memlego_block block, const void *page,
			 enum memlego_admission admission, const bool *is_stale)
{
	bool is_reused = admission == MEMLEGO_ADMIT_REUSED;
	struct shard *shard = shard_of(block);
	unsigned long flags;
	u64 checksum;
	u32 index;

	if (admission == MEMLEGO_REJECT)
		return;
	rcu_read_lock();
	spin_lock_irqsave(&shard->lock, flags);
	index = reserve(shard, block, is_reused);
	spin_unlock_irqrestore(&shard->lock, flags);
	if (index == NO_SLOT)
		goto out;
	checksum = xxh64(page, PAGE_SIZE, 0);
	memcpy(data_at(index), page, PAGE_SIZE);

	spin_lock_irqsave(&shard->lock, flags);
	/* Its chunk may have been removed meanwhile, with the slot counted out. */
	if (index / CHUNK_SLOTS < shard->nr_chunks) {
		if (READ_ONCE(*is_stale) || *link_to(block) != NO_SLOT) {
			put_free(shard, index);
		} else {
			*slot_at(index) = (struct slot){ block, checksum, NO_SLOT, is_reused };
			*link_to(block) = index;
		}
	}
	spin_unlock_irqrestore(&shard->lock, flags);
out:
	rcu_read_unlock();
}

void memlego_index_invalidate(struct memlego_block block, u64 count)
{
	for (; count; count--, block.number++) {
		struct shard *shard = shard_of(block);
		unsigned long flags;
		u32 index;

		spin_lock_irqsave(&shard->lock, flags);
		index = find(shard, block);
		if (index != NO_SLOT)
			drop(shard, index);
		spin_unlock_irqrestore(&shard->lock, flags);
	}
}

static bool add_chunk(void)
{
	struct slot *slots = kvmalloc_array(CHUNK_SLOTS, sizeof(*slots), GFP_INDEX);
	struct shard *shard;
	u32 i;

	if (!slots)
		return false;
	tables.chunks[nr_chunks].slots = slots;
	for_each_shard(shard) {
		spin_lock_irq(&shard->lock);
		*first_free(shard, nr_chunks) = NO_SLOT;
		shard->nr_chunks++;
		shard->nr_taken += SHARD_SLOTS;
		for (i = SHARD_SLOTS; i--;)
			put_free(shard, index_in(shard, nr_chunks * SHARD_SLOTS + i));
		spin_unlock_irq(&shard->lock);
	}
	nr_chunks++;
	return true;
}

/* Copies to it and from it may go on until the next grace period ends. */
static void remove_chunk(void)
{
	struct shard *shard;
	u32 i;

	nr_chunks--;
	for_each_shard(shard) {
		spin_lock_irq(&shard->lock);
		for (i = 0; i < SHARD_SLOTS; i++) {
			u32 index = index_in(shard, nr_chunks * SHARD_SLOTS + i);

			if (slot_at(index)->block.owner)
				drop(shard, index);
		}
		while (*first_free(shard, nr_chunks) != NO_SLOT)
			take_free(shard, nr_chunks);
		shard->nr_taken -= SHARD_SLOTS;
		shard->nr_chunks--;
		spin_unlock_irq(&shard->lock);
	}
	kvfree(tables.chunks[nr_chunks].slots);
}

static void shrink_to(u32 chunks)
{
	if (nr_chunks <= chunks)
		return;
	while (nr_chunks > chunks) {
		remove_chunk();
		cond_resched();
	}
	/* Expedited, as the host may be waiting for the memory. */
	synchronize_rcu_expedited();
}

static void free_tables(void)
{
	kvfree(tables.chunks);
	kvfree(tables.has_free);
	kvfree(tables.buckets);
	kvfree(tables.ghosts);
	tables = (struct tables){ };
}

static void renew_tables(u32 most_chunks)
{
	free_tables();
	if (!most_chunks)
		return;
	tables.most_chunks = most_chunks;
	tables.bits = order_base_2(most_chunks * CHUNK_SLOTS);
	tables.chunks = kvcalloc(most_chunks, sizeof(*tables.chunks), GFP_INDEX);
	tables.has_free = kvcalloc(NR_SHARDS * BITS_TO_LONGS(most_chunks), sizeof(long), GFP_INDEX);
	tables.buckets = kvmalloc(sizeof(u32) << tables.bits, GFP_INDEX);
	tables.ghosts = kvzalloc(2 * sizeof(u16) << tables.bits, GFP_INDEX);
	if (tables.chunks && tables.has_free && tables.buckets && tables.ghosts)
		memset32(tables.buckets, NO_SLOT, 1UL << tables.bits);
	else
		free_tables();
}

void memlego_index_resize(void *end, u32 chunks, u32 most)
{
	bool afresh = !chunks || most > tables.most_chunks || end != window_end;

	shrink_to(afresh ? 0 : chunks);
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
	struct shard *shard;

	state->chunks = nr_chunks;
	for_each_shard(shard) {
		spin_lock_irq(&shard->lock);
		state->stored_blocks += shard->nr_taken;
		state->lost_blocks += shard->nr_lost;
		spin_unlock_irq(&shard->lock);
	}
}
