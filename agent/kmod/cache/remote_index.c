// SPDX-License-Identifier: GPL-2.0-only
/* A set-associative table. A block that finds its set in use wears the others down. */

#include <linux/mm.h>
#include <linux/slab.h>

#include "remote_index.h"

#define WAYS		8
#define MAX_USES	3U
/* The index takes at most this part of the guest's RAM. */
#define RAM_PART	16

#define for_each_way(slot, set) for (slot = (set); slot < (set) + WAYS; slot++)

int memlego_remote_index_init(struct memlego_remote_index *index, u32 blocks)
{
	size_t bytes = min_t(size_t, totalram_pages() / RAM_PART * PAGE_SIZE, INT_MAX);

	index->nr_sets = min_t(size_t, blocks, bytes / sizeof(*index->slots)) / WAYS;
	if (!index->nr_sets)
		return -EINVAL;
	index->slots = kvcalloc(index->nr_sets * WAYS, sizeof(*index->slots), GFP_INDEX);
	return index->slots ? 0 : -ENOMEM;
}

void memlego_remote_index_exit(struct memlego_remote_index *index)
{
	kvfree(index->slots);
}

static struct memlego_remote_slot *set_of(struct memlego_remote_index *index,
					  struct memlego_block block)
{
	return &index->slots[reciprocal_scale(memlego_block_hash(block) >> 32, index->nr_sets) * WAYS];
}

struct memlego_remote_slot *memlego_remote_index_find(struct memlego_remote_index *index,
						      struct memlego_block block)
{
	struct memlego_remote_slot *slot, *set = set_of(index, block);

	for_each_way(slot, set)
		if (memlego_is_same_block(slot->block, block))
			return slot;
	return NULL;
}

void memlego_remote_index_use(struct memlego_remote_slot *slot)
{
	slot->uses = min(slot->uses + 1, MAX_USES);
}

struct memlego_remote_slot *memlego_remote_index_add(struct memlego_remote_index *index,
						     struct memlego_block block)
{
	struct memlego_remote_slot *slot, *set = set_of(index, block), *victim = NULL;

	for_each_way(slot, set) {
		if (memlego_is_same_block(slot->block, block))
			return NULL;
		if (!slot->block.owner || (!slot->uses && !victim))
			victim = slot;
	}
	if (!victim) {
		for_each_way(slot, set)
			slot->uses--;
		return NULL;
	}
	index->nr_stored += !victim->block.owner;
	*victim = (struct memlego_remote_slot){ .block = block, .uses = 1 };
	return victim;
}

void memlego_remote_index_drop(struct memlego_remote_index *index, struct memlego_block block)
{
	struct memlego_remote_slot *slot = memlego_remote_index_find(index, block);

	if (slot) {
		*slot = (struct memlego_remote_slot){ };
		index->nr_stored--;
	}
}
