// SPDX-License-Identifier: GPL-2.0-only
/* The index of swapped pages, and the copies to and from the chunks that hold them. */

#include <linux/hash.h>
#include <linux/sched.h>
#include <linux/vmalloc.h>

#include "store.h"

/*
 * While a swap slot is on its way to the disk it keeps its window slot, even if it is
 * freed. A new write to it then lands in that window slot, and so can never race
 * with the older write to the same sector.
 */
#define ENTRY_DEMOTING	BIT(31)
#define ENTRY_REWRITTEN	BIT(30)	/* since the demotion began */
#define ENTRY_FREED	BIT(29)	/* likewise */
#define ENTRY_STORED	BIT(28)	/* the number is its window slot */
#define ENTRY_DEMOTED	BIT(27)	/* the number is its tag, or zero */
#define ENTRY_NUMBER	(ENTRY_DEMOTED - 1)

static spinlock_t *lock_of(struct memlego_store *store, u32 slot)
{
	return &store->locks[hash_32(slot, ilog2(MEMLEGO_SLOT_LOCKS))].lock;
}

static void *address_of(struct memlego_store *store, u32 slot)
{
	return memlego_wslot_address(&store->chunks, store->entries[slot] & ENTRY_NUMBER);
}

static void set_wslot(struct memlego_store *store, u32 slot, u32 wslot)
{
	WRITE_ONCE(store->owners[wslot], slot);
	store->entries[slot] = ENTRY_STORED | wslot;
}

static void replace_entry(struct memlego_store *store, u32 slot, u32 entry)
{
	if (store->entries[slot] & ENTRY_STORED)
		memlego_wslot_put(&store->chunks, store->entries[slot] & ENTRY_NUMBER);
	store->entries[slot] = entry;
}

bool memlego_store_read(struct memlego_store *store, u32 slot, struct page *page)
{
	unsigned long flags;
	bool is_stored;

	spin_lock_irqsave(lock_of(store, slot), flags);
	is_stored = store->entries[slot] & ENTRY_STORED;
	if (is_stored)
		memcpy(page_address(page), address_of(store, slot), PAGE_SIZE);
	spin_unlock_irqrestore(lock_of(store, slot), flags);
	return is_stored;
}

static void add(struct memlego_store *store, u32 slot)
{
	u32 wslot = memlego_wslot_take(&store->chunks);

	if (wslot == MEMLEGO_NO_WSLOT)
		return;
	set_wslot(store, slot, wslot);
	if (memlego_wslot_is_buffer(&store->chunks, wslot))
		atomic64_inc(&store->written_through_pages);
}

/* A swap slot that has a window slot is always written there, whatever @may_add says. */
bool memlego_store_write(struct memlego_store *store, u32 slot, struct page *page, bool may_add)
{
	u32 *entry = &store->entries[slot];
	unsigned long flags;
	bool is_stored;

	spin_lock_irqsave(lock_of(store, slot), flags);
	if (*entry & ENTRY_DEMOTING)
		*entry = (*entry & ~ENTRY_FREED) | ENTRY_REWRITTEN;
	if (*entry & ENTRY_DEMOTED)
		*entry = 0;
	if (!*entry && may_add)
		add(store, slot);
	is_stored = *entry;
	if (is_stored)
		memcpy(address_of(store, slot), page_address(page), PAGE_SIZE);
	spin_unlock_irqrestore(lock_of(store, slot), flags);
	return is_stored;
}

void memlego_store_free(struct memlego_store *store, u32 slot)
{
	unsigned long flags;

	spin_lock_irqsave(lock_of(store, slot), flags);
	if (store->entries[slot] & ENTRY_DEMOTING)
		store->entries[slot] |= ENTRY_FREED;
	else
		replace_entry(store, slot, 0);
	spin_unlock_irqrestore(lock_of(store, slot), flags);
}

void memlego_store_set_tag(struct memlego_store *store, u32 slot, u32 tag)
{
	unsigned long flags;

	spin_lock_irqsave(lock_of(store, slot), flags);
	if (store->entries[slot] & ENTRY_DEMOTED)
		store->entries[slot] = ENTRY_DEMOTED | tag;
	spin_unlock_irqrestore(lock_of(store, slot), flags);
}

u32 memlego_store_get_tag(struct memlego_store *store, u32 slot)
{
	u32 entry = READ_ONCE(store->entries[slot]);

	return entry & ENTRY_DEMOTED ? entry & ENTRY_NUMBER : 0;
}

void memlego_store_get_state(struct memlego_store *store, struct memlego_state *state)
{
	memlego_chunks_get_state(&store->chunks, state);
	state->written_through_pages = atomic64_read(&store->written_through_pages);
	state->demoted_pages = atomic64_read(&store->demoted_pages);
}

/* Under the lock of @slot, which was read from the owners without it. */
static bool is_settled_in(struct memlego_store *store, u32 slot, u32 wslot)
{
	return store->entries[slot] == (ENTRY_STORED | wslot);
}

/* Returns false if no other chunk has a hole. */
static bool move_page(struct memlego_store *store, u32 wslot)
{
	u32 slot = READ_ONCE(store->owners[wslot]), hole = 0;
	struct memlego_chunks *chunks = &store->chunks;

	spin_lock_irq(lock_of(store, slot));
	if (!is_settled_in(store, slot, wslot))
		goto unlock;
	hole = memlego_wslot_take_hole(chunks);
	if (hole == MEMLEGO_NO_WSLOT)
		goto unlock;
	memcpy(memlego_wslot_address(chunks, hole), address_of(store, slot), PAGE_SIZE);
	set_wslot(store, slot, hole);
	memlego_wslot_put(chunks, wslot);
unlock:
	spin_unlock_irq(lock_of(store, slot));
	return hole != MEMLEGO_NO_WSLOT;
}

/* No demotion may be under way. */
void memlego_store_compact(struct memlego_store *store)
{
	unsigned int bit, below = store->chunks.count;
	struct memlego_chunk *victim;

	while ((victim = memlego_chunks_choose_sparse(&store->chunks, &below))) {
		for_each_set_bit(bit, victim->taken, MEMLEGO_CHUNK_PAGES) {
			if (!move_page(store, memlego_first_wslot(&store->chunks, victim) + bit))
				break;
			cond_resched();
		}
		memlego_chunks_spare_victim(&store->chunks);
	}
}

static unsigned int copy_out(struct memlego_store *store, struct memlego_chunk *chunk, u32 *slots,
			     struct page **pages, unsigned int most)
{
	unsigned int count = 0, bit;

	for_each_set_bit(bit, chunk->taken, MEMLEGO_CHUNK_PAGES) {
		u32 wslot = memlego_first_wslot(&store->chunks, chunk) + bit;
		u32 slot = READ_ONCE(store->owners[wslot]);

		spin_lock_irq(lock_of(store, slot));
		if (is_settled_in(store, slot, wslot)) {
			store->entries[slot] |= ENTRY_DEMOTING;
			memcpy(page_address(pages[count]), address_of(store, slot), PAGE_SIZE);
			slots[count++] = slot;
		}
		spin_unlock_irq(lock_of(store, slot));
		if (count == most)
			break;
	}
	return count;
}

/*
 * Copy up to @most pages into @pages, for the caller to write to @slots on the disk: the
 * buffer's, and if the window is crowded, those of its oldest chunk. Returns how many.
 */
unsigned int memlego_store_begin_demotion(struct memlego_store *store, u32 *slots,
					  struct page **pages, unsigned int most)
{
	struct memlego_chunk *victim = memlego_chunks_choose_oldest(&store->chunks);
	unsigned int count;

	count = copy_out(store, store->chunks.buffer, slots, pages, victim ? most / 2 : most);
	if (victim)
		count += copy_out(store, victim, slots + count, pages + count, most - count);
	return count;
}

static void end_demotion(struct memlego_store *store, u32 slot, bool written)
{
	u32 entry = store->entries[slot];

	if (entry & ENTRY_FREED) {
		replace_entry(store, slot, 0);
	} else if (written && !(entry & ENTRY_REWRITTEN)) {
		if (!memlego_wslot_is_buffer(&store->chunks, entry & ENTRY_NUMBER))
			atomic64_inc(&store->demoted_pages);
		replace_entry(store, slot, ENTRY_DEMOTED);
	} else {
		store->entries[slot] &= ENTRY_STORED | ENTRY_NUMBER;
	}
}

void memlego_store_end_demotion(struct memlego_store *store, const u32 *slots,
				unsigned int count, bool written)
{
	unsigned int i;

	for (i = 0; i < count; i++) {
		spin_lock_irq(lock_of(store, slots[i]));
		end_demotion(store, slots[i], written);
		spin_unlock_irq(lock_of(store, slots[i]));
	}
}

int memlego_store_init(struct memlego_store *store, void *base, unsigned int nr_chunks,
		       u32 nr_slots, void (*wake_evictor)(struct memlego_chunks *chunks))
{
	unsigned int i;

	BUILD_BUG_ON((MEMLEGO_MAX_CHUNKS + 1) * MEMLEGO_CHUNK_PAGES > ENTRY_NUMBER);

	store->entries = vzalloc(array_size(nr_slots, sizeof(u32)));
	store->owners = vzalloc(array3_size(nr_chunks + 1, MEMLEGO_CHUNK_PAGES, sizeof(u32)));
	if (!store->entries || !store->owners ||
	    memlego_chunks_init(&store->chunks, base, nr_chunks, wake_evictor)) {
		vfree(store->owners);
		vfree(store->entries);
		return -ENOMEM;
	}
	for (i = 0; i < MEMLEGO_SLOT_LOCKS; i++)
		spin_lock_init(&store->locks[i].lock);
	return 0;
}

void memlego_store_exit(struct memlego_store *store)
{
	memlego_chunks_exit(&store->chunks);
	vfree(store->owners);
	vfree(store->entries);
}
