// SPDX-License-Identifier: GPL-2.0-only
/* The index of swapped pages in the window, and the chunks that hold them. */

#include <linux/highmem.h>
#include <linux/vmalloc.h>

#include "core/core.h"
#include "store.h"

/*
 * While a swap slot is on its way to the disk it keeps its window slot, even if it is
 * freed. A new write to it then lands in that window slot, and so can never race
 * with the older write to the same sector.
 */
#define ENTRY_DEMOTING	BIT(31)
#define ENTRY_REWRITTEN	BIT(30)	/* since the demotion began */
#define ENTRY_FREED	BIT(29)	/* likewise */
#define ENTRY_WSLOT_MASK	(ENTRY_FREED - 1)

/* Refilling smaller holes would blur the chunks' ages for little gain. */
#define PARTIAL_COUNT	(MEMLEGO_CHUNK_PAGES * 7 / 8)
#define SPARSE_COUNT	(MEMLEGO_CHUNK_PAGES * 3 / 4)

/* Credit covers the round trip to the host, so it follows the rate of use. */
#define CREDIT_MIN	4U
#define CREDIT_MAX	32U

static u32 entry_wslot(u32 entry)
{
	return (entry & ENTRY_WSLOT_MASK) - 1;
}

static void *wslot_address(const struct memlego_store *store, u32 wslot)
{
	return store->base + ((size_t)wslot << PAGE_SHIFT);
}

static u32 first_wslot(const struct memlego_store *store, const struct memlego_chunk *chunk)
{
	return (chunk - store->chunks) * MEMLEGO_CHUNK_PAGES;
}

/* Demotion starts a quarter below the limit, or one full credit if that is less. */
static bool is_above_watermark(const struct memlego_store *store)
{
	unsigned int headroom = min(DIV_ROUND_UP(store->limit, 4), CREDIT_MAX);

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
		memlego_window_notify();
	}
}

static void update_partial(struct memlego_store *store, struct memlego_chunk *chunk)
{
	if (chunk->count && chunk->count <= PARTIAL_COUNT &&
	    chunk != store->open && chunk != store->victim) {
		if (list_empty(&chunk->partial))
			list_add_tail(&chunk->partial, &store->partial);
	} else {
		list_del_init(&chunk->partial);
	}
}

static void set_victim(struct memlego_store *store, struct memlego_chunk *chunk)
{
	struct memlego_chunk *old = store->victim;

	store->victim = chunk;
	if (old)
		update_partial(store, old);
	if (!chunk)
		return;
	if (store->open == chunk)
		store->open = NULL;
	update_partial(store, chunk);
}

static bool open_chunk(struct memlego_store *store, bool use_credit)
{
	struct memlego_chunk *chunk;

	if (!list_empty(&store->partial)) {
		chunk = list_first_entry(&store->partial, struct memlego_chunk, partial);
		list_del_init(&chunk->partial);
	} else if (use_credit && store->nr_credit) {
		chunk = list_first_entry(&store->credit, struct memlego_chunk, age);
		store->nr_credit--;
		store->nr_in_use++;
		store->credit_goal = min(store->credit_goal + 2, CREDIT_MAX);
		memlego_window_notify();
		if (is_above_watermark(store))
			store->wake_evictor(store);
	} else {
		return false;
	}
	list_move_tail(&chunk->age, &store->in_use);
	store->open = chunk;
	return true;
}

/* Point @slot at a new window slot. */
static bool take_wslot(struct memlego_store *store, u32 slot, bool use_credit)
{
	struct memlego_chunk *chunk;
	u32 wslot;

	if (!store->open && !open_chunk(store, use_credit))
		return false;

	chunk = store->open;
	wslot = find_first_zero_bit(chunk->taken, MEMLEGO_CHUNK_PAGES);
	__set_bit(wslot, chunk->taken);
	if (++chunk->count == MEMLEGO_CHUNK_PAGES)
		store->open = NULL;
	store->stored_pages++;

	wslot += first_wslot(store, chunk);
	store->owners[wslot] = slot;
	store->entries[slot] = wslot + 1;
	return true;
}

static void put_wslot(struct memlego_store *store, u32 wslot)
{
	struct memlego_chunk *chunk = &store->chunks[wslot / MEMLEGO_CHUNK_PAGES];

	__clear_bit(wslot % MEMLEGO_CHUNK_PAGES, chunk->taken);
	chunk->count--;
	store->stored_pages--;
	update_partial(store, chunk);
	if (chunk->count)
		return;

	if (store->open == chunk)
		store->open = NULL;
	if (store->victim == chunk)
		store->victim = NULL;
	list_move(&chunk->age, &store->credit);
	store->nr_in_use--;
	store->nr_credit++;
	trim_credit(store, CREDIT_MAX);
}

static void drop_entry(struct memlego_store *store, u32 slot)
{
	put_wslot(store, entry_wslot(store->entries[slot]));
	store->entries[slot] = 0;
}

bool memlego_store_read(struct memlego_store *store, u32 slot, struct page *page)
{
	u32 entry;

	spin_lock(&store->lock);
	entry = store->entries[slot];
	if (entry)
		memcpy_to_page(page, 0, wslot_address(store, entry_wslot(entry)),
			       PAGE_SIZE);
	spin_unlock(&store->lock);
	return entry;
}

/* A swap slot that has a window slot is always written there, whatever @may_add says. */
bool memlego_store_write(struct memlego_store *store, u32 slot, struct page *page,
			 bool may_add)
{
	u32 *entry = &store->entries[slot];
	bool stored;

	spin_lock(&store->lock);
	if (*entry & ENTRY_DEMOTING)
		*entry = (*entry & ~ENTRY_FREED) | ENTRY_REWRITTEN;
	/* Above its limit the store only shrinks. */
	stored = *entry || (may_add && store->nr_in_use <= store->limit &&
			    take_wslot(store, slot, true));
	if (stored)
		memcpy_from_page(wslot_address(store, entry_wslot(*entry)), page, 0,
				 PAGE_SIZE);
	spin_unlock(&store->lock);
	return stored;
}

void memlego_store_free(struct memlego_store *store, u32 slot)
{
	spin_lock(&store->lock);
	if (store->entries[slot] & ENTRY_DEMOTING)
		store->entries[slot] |= ENTRY_FREED;
	else if (store->entries[slot])
		drop_entry(store, slot);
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
	trim_credit(store, CREDIT_MAX);
	if (is_above_watermark(store))
		store->wake_evictor(store);
	spin_unlock(&store->lock);
}

void memlego_store_get_state(struct memlego_store *store,
			     struct memlego_state *state)
{
	unsigned int i;

	spin_lock(&store->lock);
	state->swap_chunks = store->nr_chunks;
	state->want = min(store->nr_in_use + store->credit_goal, store->nr_chunks);
	state->stored_pages = store->stored_pages;
	state->written_through_pages = store->written_through_pages;
	state->demoted_pages = store->demoted_pages;
	for (i = 0; i < BITS_TO_BYTES(store->nr_chunks); i++)
		state->held[i] |= store->held[i];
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
	store->credit_goal = max(store->credit_goal * 3 / 4, CREDIT_MIN);
	trim_credit(store, store->credit_goal);
	spin_unlock(&store->lock);
}

/* Move one of the victim's pages into a hole in another chunk. */
static bool move_page(struct memlego_store *store)
{
	u32 wslot = first_wslot(store, store->victim) +
		   find_first_bit(store->victim->taken, MEMLEGO_CHUNK_PAGES);
	u32 slot = store->owners[wslot];

	if (!take_wslot(store, slot, false))
		return false;
	memcpy(wslot_address(store, entry_wslot(store->entries[slot])),
	       wslot_address(store, wslot), PAGE_SIZE);
	put_wslot(store, wslot);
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
	if (!is_above_watermark(store)) {
		set_victim(store, NULL);
		goto unlock;
	}
	if (!store->victim)
		set_victim(store, list_first_entry(&store->in_use,
						   struct memlego_chunk, age));

	for_each_set_bit(bit, store->victim->taken, MEMLEGO_CHUNK_PAGES) {
		u32 wslot = first_wslot(store, store->victim) + bit;

		slots[count] = store->owners[wslot];
		store->entries[slots[count]] |= ENTRY_DEMOTING;
		memcpy_to_page(pages[count], 0, wslot_address(store, wslot), PAGE_SIZE);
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
		u32 entry = store->entries[slots[i]];

		store->entries[slots[i]] = entry & ENTRY_WSLOT_MASK;
		if (entry & ENTRY_FREED) {
			drop_entry(store, slots[i]);
		} else if (written && !(entry & ENTRY_REWRITTEN)) {
			drop_entry(store, slots[i]);
			store->demoted_pages++;
		}
	}
	spin_unlock(&store->lock);
}

int memlego_store_init(struct memlego_store *store, void *base,
		       unsigned int nr_chunks, u32 nr_slots,
		       void (*wake_evictor)(struct memlego_store *store))
{
	unsigned int i;

	BUILD_BUG_ON(MEMLEGO_MAX_CHUNKS * MEMLEGO_CHUNK_PAGES >= ENTRY_WSLOT_MASK);

	store->entries = vcalloc(nr_slots, sizeof(*store->entries));
	store->owners = vcalloc(nr_chunks * MEMLEGO_CHUNK_PAGES,
				sizeof(*store->owners));
	store->chunks = vcalloc(nr_chunks, sizeof(*store->chunks));
	if (!store->entries || !store->owners || !store->chunks) {
		memlego_store_exit(store);
		return -ENOMEM;
	}

	store->base = base;
	store->nr_chunks = nr_chunks;
	store->wake_evictor = wake_evictor;
	store->credit_goal = CREDIT_MIN;
	spin_lock_init(&store->lock);
	INIT_LIST_HEAD(&store->credit);
	INIT_LIST_HEAD(&store->in_use);
	INIT_LIST_HEAD(&store->partial);
	for (i = 0; i < nr_chunks; i++) {
		INIT_LIST_HEAD(&store->chunks[i].age);
		INIT_LIST_HEAD(&store->chunks[i].partial);
	}
	return 0;
}

void memlego_store_exit(struct memlego_store *store)
{
	vfree(store->chunks);
	vfree(store->owners);
	vfree(store->entries);
}
