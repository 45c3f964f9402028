// SPDX-License-Identifier: GPL-2.0-only
/* A mount's memory, taken from the kernel ahead of any grant. */

#include <linux/highmem.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>
#include <linux/topology.h>

#include "reserve.h"

#define GFP_PAGES	(GFP_HIGHUSER | __GFP_ZERO)
/* A reserve that does not fit is refused, and nobody is killed for it. */
#define GFP_RESERVE	(GFP_PAGES | __GFP_THISNODE | __GFP_RETRY_MAYFAIL | __GFP_NOWARN)
/* The writer's cgroup pays, so that its soft limit covers these too. */
#define GFP_UNRESERVED	(GFP_PAGES | __GFP_ACCOUNT)

void memlegofs_chunk_free(struct memlegofs_chunk *chunk)
{
	unsigned int i;

	for (i = 0; chunk->pages && i < CHUNK_PAGES && chunk->pages[i]; i++)
		put_page(chunk->pages[i]);
	kfree(chunk->pages);
	kfree(chunk);
}

static struct memlegofs_chunk *chunk_alloc(int node, gfp_t gfp)
{
	struct memlegofs_chunk *chunk = kzalloc(sizeof(*chunk), GFP_KERNEL);
	struct page *block;
	unsigned int i;

	if (!chunk)
		return NULL;
	chunk->node = node;
	chunk->pages = kcalloc(CHUNK_PAGES, sizeof(*chunk->pages), GFP_KERNEL);
	if (!chunk->pages)
		goto free;
	/* Scattered pages that cannot be moved would cost the host its huge pages. */
	block = alloc_pages_node(node, (gfp & ~__GFP_RETRY_MAYFAIL) | __GFP_NORETRY | __GFP_NOWARN,
				 CHUNK_ORDER);
	if (block)
		split_page(block, CHUNK_ORDER);
	for (i = 0; i < CHUNK_PAGES; i++) {
		chunk->pages[i] = block ? block + i : alloc_pages_node(node, gfp, 0);
		if (!chunk->pages[i])
			goto free;
	}
	return chunk;

free:
	memlegofs_chunk_free(chunk);
	return NULL;
}

struct memlegofs_chunk *memlegofs_chunk_alloc_unreserved(void)
{
	struct memlegofs_chunk *chunk = chunk_alloc(numa_mem_id(), GFP_UNRESERVED);

	if (chunk)
		chunk->is_unreserved = true;
	return chunk;
}

/*
 * A page that is pinned, as by a read in flight, may yet be written. It is left
 * to its last holder, and a new one takes its place so that the reserve is whole.
 */
static unsigned long chunk_scrub(struct memlegofs_chunk *chunk)
{
	unsigned long pinned = 0;
	unsigned int i;

	for (i = 0; i < CHUNK_PAGES; i++) {
		struct page *page = chunk->pages[i];

		/* Unlike a plain look at the count, this is ordered after its holders' writes. */
		if (page_ref_freeze(page, 1)) {
			page_ref_unfreeze(page, 1);
			clear_highpage(page);
		} else {
			chunk->pages[i] = alloc_pages_node(chunk->node, GFP_PAGES | __GFP_NOFAIL, 0);
			put_page(page);
			pinned++;
		}
	}
	return pinned;
}

static void put_free(struct memlegofs_reserve *reserve, struct memlegofs_chunk *chunk)
{
	list_add(&chunk->link, &reserve->nodes[chunk->node].free);
	reserve->free++;
}

static struct memlegofs_chunk *get_free(struct memlegofs_reserve *reserve, int node)
{
	struct memlegofs_chunk *chunk;

	chunk = list_first_entry(&reserve->nodes[node].free, struct memlegofs_chunk, link);
	list_del(&chunk->link);
	reserve->free--;
	return chunk;
}

/* Of the nodes with a free chunk, the nearest to @near, or with NUMA_NO_NODE the largest. */
static int choose_node(const struct memlegofs_reserve *reserve, int near)
{
	long cost, least = LONG_MAX;
	int node, best = 0;

	for (node = 0; node < nr_node_ids; node++) {
		if (list_empty(&reserve->nodes[node].free))
			continue;
		cost = near == NUMA_NO_NODE ? -reserve->nodes[node].total : node_distance(near, node);
		if (cost < least) {
			least = cost;
			best = node;
		}
	}
	return best;
}

static int shrink(struct memlegofs_reserve *reserve, unsigned long count)
{
	struct memlegofs_chunk *chunk, *next;
	LIST_HEAD(spare);

	mutex_lock(&reserve->lock);
	if (count > reserve->free) {
		mutex_unlock(&reserve->lock);
		return -EBUSY;
	}
	for (reserve->total -= count; count; count--) {
		chunk = get_free(reserve, choose_node(reserve, NUMA_NO_NODE));
		reserve->nodes[chunk->node].total--;
		list_add(&chunk->link, &spare);
	}
	mutex_unlock(&reserve->lock);
	list_for_each_entry_safe(chunk, next, &spare, link) {
		memlegofs_chunk_free(chunk);
		cond_resched();
	}
	return 0;
}

/* From the node that has given the least, and can give more. */
static struct memlegofs_chunk *alloc_evenly(struct memlegofs_reserve *reserve, nodemask_t *able)
{
	struct memlegofs_chunk *chunk = NULL;

	while (!chunk && !nodes_empty(*able) && !fatal_signal_pending(current)) {
		int node, best = first_node(*able);

		for_each_node_mask(node, *able)
			if (reserve->nodes[node].total < reserve->nodes[best].total)
				best = node;
		chunk = chunk_alloc(best, GFP_RESERVE);
		if (!chunk)
			node_clear(best, *able);
		cond_resched();
	}
	return chunk;
}

static int grow(struct memlegofs_reserve *reserve, unsigned long count)
{
	nodemask_t able = node_states[N_MEMORY];
	struct memlegofs_chunk *chunk, *next;
	unsigned long got = 0;
	LIST_HEAD(fresh);

	if (count > totalram_pages() >> CHUNK_ORDER)
		return -ENOMEM;
	/* Only a resize looks at a node's total. */
	for (; got < count && (chunk = alloc_evenly(reserve, &able)); got++) {
		reserve->nodes[chunk->node].total++;
		list_add(&chunk->link, &fresh);
	}
	if (got < count) {
		list_for_each_entry_safe(chunk, next, &fresh, link) {
			reserve->nodes[chunk->node].total--;
			memlegofs_chunk_free(chunk);
			cond_resched();
		}
		return -ENOMEM;
	}
	mutex_lock(&reserve->lock);
	list_for_each_entry_safe(chunk, next, &fresh, link)
		put_free(reserve, chunk);
	reserve->total += count;
	mutex_unlock(&reserve->lock);
	return 0;
}

int memlegofs_reserve_resize(struct memlegofs_reserve *reserve, unsigned long total)
{
	if (total < reserve->total)
		return shrink(reserve, reserve->total - total);
	return grow(reserve, total - reserve->total);
}

int memlegofs_reserve_take(struct memlegofs_reserve *reserve, unsigned long count, int node,
			   struct list_head *chunks)
{
	int err = 0;

	mutex_lock(&reserve->lock);
	if (count > reserve->free)
		err = -ENOSPC;
	for (; !err && count; count--)
		list_add_tail(&get_free(reserve, choose_node(reserve, node))->link, chunks);
	mutex_unlock(&reserve->lock);
	return err;
}

unsigned long memlegofs_reserve_return(struct memlegofs_reserve *reserve, struct list_head *chunks)
{
	struct memlegofs_chunk *chunk, *next;
	unsigned long pinned = 0;

	list_for_each_entry_safe(chunk, next, chunks, link) {
		list_del(&chunk->link);
		if (chunk->is_unreserved) {
			memlegofs_chunk_free(chunk);
		} else {
			pinned += chunk_scrub(chunk);
			mutex_lock(&reserve->lock);
			put_free(reserve, chunk);
			mutex_unlock(&reserve->lock);
		}
		cond_resched();
	}
	return pinned;
}

struct memlegofs_reserve *memlegofs_reserve_create(void)
{
	struct memlegofs_reserve *reserve;
	int node;

	reserve = kzalloc(struct_size(reserve, nodes, nr_node_ids), GFP_KERNEL);
	if (!reserve)
		return NULL;
	mutex_init(&reserve->lock);
	for (node = 0; node < nr_node_ids; node++)
		INIT_LIST_HEAD(&reserve->nodes[node].free);
	return reserve;
}

void memlegofs_reserve_destroy(struct memlegofs_reserve *reserve)
{
	WARN_ON(shrink(reserve, reserve->total));
	kfree(reserve);
}
