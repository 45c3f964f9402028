// SPDX-License-Identifier: GPL-2.0-only
/* The catalogue of swapped pages in the window, and the chunks that hold them. */

#include <linux/highmem.h>
#include <linux/vmalloc.h>

#include "control.h"
#include "store.h"

/*
 * While a slot is on its way to the disk it keeps its cell, even if it is
 * freed. A new write to it then lands in that cell, and so can never race
 * with the older write to the same sector.
 */
#define SLOT_DEMOTING	BIT(31)
#define SLOT_REWRITTEN	BIT(30)	/* since the demotion began */
#define SLOT_FREED	BIT(29)	/* likewise */
#define SLOT_CELL_MASK	(SLOT_FREED - 1)

/* Refilling smaller holes would blur the chunks' ages for little gain. */
#define ROOMY_COUNT	(MEMLEGO_CHUNK_PAGES * 7 / 8)
#define SPARSE_COUNT	(MEMLEGO_CHUNK_PAGES * 3 / 4)

/* Credit covers the round trip to the host, so it follows the rate of use. */
#define CREDIT_LEAST	4U
#define CREDIT_MOST	32U

static u32 slot_cell(u32 entry)
{
	return (entry & SLOT_CELL_MASK) - 1;
}

static void *cell_address(const struct memlego_store *store, u32 cell)
{
	return store->base + ((size_t)cell << PAGE_SHIFT);
}

static u32 first_cell(const struct memlego_store *store,
		      const struct memlego_chunk *chunk)
{
	return (chunk - store->chunks) * MEMLEGO_CHUNK_PAGES;
}

/* Demotion starts a quarter below the limit, or one full credit if that is less. */
static bool is_crowded(const struct memlego_store *store)
{
	unsigned int headroom = min(DIV_ROUND_UP(store->limit, 4), CREDIT_MOST);

	return store->nr_in_use > store->limit - headroom;
}

/* Give up credit beyond @keep chunks, and beyond the limit. */
static void trim_credit(struct memlego_store *store, unsigned int keep)
{
	while (store->nr_credit > keep ||
	       (store->nr_credit &&
		store->nr_credit + store->nr_in_use > store->limit)) {
		struct memlego_chunk *chunk =
			list_last_entry(&store->credit, struct memlego_chunk, age);
		unsigned int index = chunk - store->chunks;

		list_del_init(&chunk->age);
		store->nr_credit--;
		store->held[index / 8] &= ~BIT(index % 8);
		memlego_control_notify();
	}
}

static void update_room(struct memlego_store *store, struct memlego_chunk *chunk)
{
	if (chunk->count && chunk->count <= ROOMY_COUNT &&
	    chunk != store->open && chunk != store->victim) {
		if (list_empty(&chunk->room))
			list_add_tail(&chunk->room, &store->roomy);
	} else {
		list_del_init(&chunk->room);
	}
}

static void set_victim(struct memlego_store *store, struct memlego_chunk *chunk)
{
	struct memlego_chunk *old = store->victim;

	store->victim = chunk;
	if (old)
		update_room(store, old);
	if (!chunk)
		return;
	if (store->open == chunk)
		store->open = NULL;
	update_room(store, chunk);
}

static bool open_chunk(struct memlego_store *store, bool use_credit)
{
	struct memlego_chunk *chunk;

	if (!list_empty(&store->roomy)) {
		chunk = list_first_entry(&store->roomy, struct memlego_chunk, room);
		list_del_init(&chunk->room);
	} else if (use_credit && store->nr_credit) {
		chunk = list_first_entry(&store->credit, struct memlego_chunk, age);
		store->nr_credit--;
		store->nr_in_use++;
		store->credit_goal = min(store->credit_goal + 2, CREDIT_MOST);
		memlego_control_notify();
		if (is_crowded(store))
			store->crowded(store);
	} else {
		return false;
	}
	list_move_tail(&chunk->age, &store->in_use);
	store->open = chunk;
	return true;
}

/* Point @slot at a new cell. */
static bool take_cell(struct memlego_store *store, u32 slot, bool use_credit)
{
	struct memlego_chunk *chunk;
	u32 cell;

	if (!store->open && !open_chunk(store, use_credit))
		return false;

	chunk = store->open;
	cell = find_first_zero_bit(chunk->taken, MEMLEGO_CHUNK_PAGES);
	__set_bit(cell, chunk->taken);
	if (++chunk->count == MEMLEGO_CHUNK_PAGES)
		store->open = NULL;
	store->stored_pages++;

	cell += first_cell(store, chunk);
	store->owners[cell] = slot;
	store->slots[slot] = cell + 1;
	return true;
}

static void put_cell(struct memlego_store *store, u32 cell)
{
	struct memlego_chunk *chunk = &store->chunks[cell / MEMLEGO_CHUNK_PAGES];

	__clear_bit(cell % MEMLEGO_CHUNK_PAGES, chunk->taken);
	chunk->count--;
	store->stored_pages--;
	update_room(store, chunk);
	if (chunk->count)
		return;

	if (store->open == chunk)
		store->open = NULL;
	if (store->victim == chunk)
		store->victim = NULL;
	list_move(&chunk->age, &store->credit);
	store->nr_in_use--;
	store->nr_credit++;
	trim_credit(store, CREDIT_MOST);
}

static void drop_slot(struct memlego_store *store, u32 slot)
{
	put_cell(store, slot_cell(store->slots[slot]));
	store->slots[slot] = 0;
}

bool memlego_store_read(struct memlego_store *store, u32 slot, struct page *page)
{
	u32 entry;

	spin_lock(&store->lock);
	entry = store->slots[slot];
	if (entry)
		memcpy_to_page(page, 0, cell_address(store, slot_cell(entry)),
			       PAGE_SIZE);
	spin_unlock(&store->lock);
	return entry;
}

/* A slot that has a cell is always written there, whatever @may_add says. */
bool memlego_store_write(struct memlego_store *store, u32 slot, struct page *page,
			 bool may_add)
{
	u32 *entry = &store->slots[slot];
	bool stored;

	spin_lock(&store->lock);
	if (*entry & SLOT_DEMOTING)
		*entry = (*entry & ~SLOT_FREED) | SLOT_REWRITTEN;
	/* Above its limit the store only shrinks. */
	stored = *entry || (may_add && store->nr_in_use <= store->limit &&
			    take_cell(store, slot, true));
	if (stored)
		memcpy_from_page(cell_address(store, slot_cell(*entry)), page, 0,
				 PAGE_SIZE);
	spin_unlock(&store->lock);
	return stored;
}

void memlego_store_free(struct memlego_store *store, u32 slot)
{
	spin_lock(&store->lock);
	if (store->slots[slot] & SLOT_DEMOTING)
		store->slots[slot] |= SLOT_FREED;
	else if (store->slots[slot])
		drop_slot(store, slot);
	spin_unlock(&store->lock);
}

void memlego_store_count_write_through(struct memlego_store *store)
{
	spin_lock(&store->lock);
	store->written_through_pages++;
	spin_unlock(&store->lock);
}

void memlego_store_offer(struct memlego_store *store, unsigned int limit,
			 const u8 *grant)
{
	unsigned int i;

	spin_lock(&store->lock);
	store->limit = min(limit, store->nr_chunks);
	for (i = 0; grant && i < store->nr_chunks; i++) {
		if (!(grant[i / 8] & ~store->held[i / 8] & BIT(i % 8)))
			continue;
		store->held[i / 8] |= BIT(i % 8);
		list_add_tail(&store->chunks[i].age, &store->credit);
		store->nr_credit++;
	}
	trim_credit(store, CREDIT_MOST);
	if (is_crowded(store))
		store->crowded(store);
	spin_unlock(&store->lock);
}

void memlego_store_get_state(struct memlego_store *store,
			     struct memlego_state *state)
{
	spin_lock(&store->lock);
	state->swap_chunks = store->nr_chunks;
	state->want = min(store->nr_in_use + store->credit_goal, store->nr_chunks);
	state->stored_pages = store->stored_pages;
	state->written_through_pages = store->written_through_pages;
	state->demoted_pages = store->demoted_pages;
	memcpy(state->held, store->held, sizeof(state->held));
	spin_unlock(&store->lock);
}

unsigned int memlego_store_count_pages(struct memlego_store *store)
{
	unsigned int pages;

	spin_lock(&store->lock);
	pages = store->stored_pages;
	spin_unlock(&store->lock);
	return pages;
}

void memlego_store_decay_credit(struct memlego_store *store)
{
	spin_lock(&store->lock);
	store->credit_goal = max(store->credit_goal * 3 / 4, CREDIT_LEAST);
	trim_credit(store, store->credit_goal);
	spin_unlock(&store->lock);
}

/* Move one of the victim's pages into a hole in another chunk. */
static bool move_page(struct memlego_store *store)
{
	u32 cell = first_cell(store, store->victim) +
		   find_first_bit(store->victim->taken, MEMLEGO_CHUNK_PAGES);
	u32 slot = store->owners[cell];

	if (!take_cell(store, slot, false))
		return false;
	memcpy(cell_address(store, slot_cell(store->slots[slot])),
	       cell_address(store, cell), PAGE_SIZE);
	put_cell(store, cell);
	return true;
}

/*
 * Empty chunk @index into the others if it is sparse. Returns false once the
 * store as a whole is dense enough for the caller to stop. No demotion may be
 * under way.
 */
bool memlego_store_compact(struct memlego_store *store, unsigned int index)
{
	struct memlego_chunk *chunk = &store->chunks[index];
	bool sparse;

	spin_lock(&store->lock);
	/* One chunk is left out of the sum: the open one is rightly part full. */
	sparse = store->stored_pages + SPARSE_COUNT < store->nr_in_use * SPARSE_COUNT;
	if (sparse && chunk->count && chunk->count <= SPARSE_COUNT &&
	    chunk != store->open) {
		set_victim(store, chunk);
		while (store->victim && move_page(store))
			cond_resched_lock(&store->lock);
		set_victim(store, NULL);
	}
	spin_unlock(&store->lock);
	return sparse;
}

/*
 * If the store is crowded, copy up to @most pages of its least recent chunk
 * into @pages, for the caller to write to @slots on the disk. Returns how many.
 */
unsigned int memlego_store_begin_demotion(struct memlego_store *store, u32 *slots,
					  struct page **pages, unsigned int most)
{
	unsigned int count = 0, bit;

	spin_lock(&store->lock);
	if (!is_crowded(store)) {
		set_victim(store, NULL);
		goto unlock;
	}
	if (!store->victim)
		set_victim(store, list_first_entry(&store->in_use,
						   struct memlego_chunk, age));

	for_each_set_bit(bit, store->victim->taken, MEMLEGO_CHUNK_PAGES) {
		u32 cell = first_cell(store, store->victim) + bit;

		slots[count] = store->owners[cell];
		store->slots[slots[count]] |= SLOT_DEMOTING;
		memcpy_to_page(pages[count], 0, cell_address(store, cell), PAGE_SIZE);
		if (++count == most)
			break;
	}
unlock:
	spin_unlock(&store->lock);
	return count;
}

void memlego_store_end_demotion(struct memlego_store *store, const u32 *slots,
				unsigned int count, bool written)
{
	unsigned int i;

	spin_lock(&store->lock);
	for (i = 0; i < count; i++) {
		u32 entry = store->slots[slots[i]];

		store->slots[slots[i]] = entry & SLOT_CELL_MASK;
		if (entry & SLOT_FREED) {
			drop_slot(store, slots[i]);
		} else if (written && !(entry & SLOT_REWRITTEN)) {
			drop_slot(store, slots[i]);
			store->demoted_pages++;
		}
	}
	spin_unlock(&store->lock);
}

int memlego_store_init(struct memlego_store *store, void *base,
		       unsigned int nr_chunks, u32 nr_slots,
		       void (*crowded)(struct memlego_store *store))
{
	unsigned int i;

	BUILD_BUG_ON(MEMLEGO_MAX_CHUNKS * MEMLEGO_CHUNK_PAGES >= SLOT_CELL_MASK);

	store->slots = vcalloc(nr_slots, sizeof(*store->slots));
	store->owners = vcalloc(nr_chunks * MEMLEGO_CHUNK_PAGES,
				sizeof(*store->owners));
	store->chunks = vcalloc(nr_chunks, sizeof(*store->chunks));
	if (!store->slots || !store->owners || !store->chunks) {
		memlego_store_exit(store);
		return -ENOMEM;
	}

	store->base = base;
	store->nr_chunks = nr_chunks;
	store->crowded = crowded;
	store->credit_goal = CREDIT_LEAST;
	spin_lock_init(&store->lock);
	INIT_LIST_HEAD(&store->credit);
	INIT_LIST_HEAD(&store->in_use);
	INIT_LIST_HEAD(&store->roomy);
	for (i = 0; i < nr_chunks; i++) {
		INIT_LIST_HEAD(&store->chunks[i].age);
		INIT_LIST_HEAD(&store->chunks[i].room);
	}
	return 0;
}

void memlego_store_exit(struct memlego_store *store)
{
	vfree(store->chunks);
	vfree(store->owners);
	vfree(store->slots);
}
