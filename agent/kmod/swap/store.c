// SPDX-License-Identifier: GPL-2.0-only
/* The index of swapped pages, and the copies to and from the places that hold them. */

#include <linux/hash.h>
#include <linux/sched.h>
#include <linux/vmalloc.h>

#include "store.h"

/*
 * An entry of zero may be that of a page which the kernel is still writing to the disk, and
 * which therefore cannot be read ahead.
 */
#define ENTRY_WINDOW	BIT(31)	/* the number is its window slot */
#define ENTRY_BUFFER	BIT(30)	/* the number is where in the buffer it is, or last was */
#define ENTRY_NUMBER	(ENTRY_BUFFER - 1)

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
	store->entries[slot] = ENTRY_WINDOW | wslot;
}

static void clear_entry(struct memlego_store *store, u32 slot)
{
	u32 entry = store->entries[slot];

	if (entry & ENTRY_WINDOW)
		memlego_wslot_put(&store->chunks, entry & ENTRY_NUMBER);
	else if (entry & ENTRY_BUFFER)
		memlego_buffer_forget(&store->buffer, slot, entry & ENTRY_NUMBER);
	store->entries[slot] = 0;
}

bool memlego_store_read(struct memlego_store *store, u32 slot, struct page *page)
{
	unsigned long flags;
	bool is_read;
	u32 entry;

	spin_lock_irqsave(lock_of(store, slot), flags);
	entry = store->entries[slot];
	is_read = entry & ENTRY_WINDOW;
	if (is_read)
		memcpy(page_address(page), address_of(store, slot), PAGE_SIZE);
	else if (entry & ENTRY_BUFFER)
		is_read = memlego_buffer_read(&store->buffer, slot, entry & ENTRY_NUMBER,
					      page_address(page));
	spin_unlock_irqrestore(lock_of(store, slot), flags);
	return is_read;
}

static bool write_to_window(struct memlego_store *store, u32 slot, const void *from)
{
	u32 wslot = memlego_wslot_take(&store->chunks);

	if (wslot == MEMLEGO_NO_WSLOT)
		return false;
	set_wslot(store, slot, wslot);
	memcpy(address_of(store, slot), from, PAGE_SIZE);
	return true;
}

static bool write_to_buffer(struct memlego_store *store, u32 slot, const void *from)
{
	int index = memlego_buffer_write(&store->buffer, slot, from);

	if (index < 0)
		return false;
	clear_entry(store, slot);
	store->entries[slot] = ENTRY_BUFFER | index;
	return true;
}

static bool write_through(struct memlego_store *store, u32 slot, const void *from)
{
	/* A disk that fails is tried again once a second, and not for each page. */
	if (memlego_buffer_has_batch(&store->buffer) && !READ_ONCE(store->buffer.is_stalled))
		store->chunks.wake_evictor(&store->chunks);
	if (!memlego_buffer_has_room(&store->buffer) || !write_to_buffer(store, slot, from))
		return false;
	atomic64_inc(&store->written_through_pages);
	return true;
}

/* Whether or not the new page is taken, the old one is forgotten. */
bool memlego_store_write(struct memlego_store *store, u32 slot, struct page *page, bool may_take)
{
	unsigned long flags;
	bool is_taken;

	spin_lock_irqsave(lock_of(store, slot), flags);
	clear_entry(store, slot);
	is_taken = may_take && (write_to_window(store, slot, page_address(page)) ||
				write_through(store, slot, page_address(page)));
	spin_unlock_irqrestore(lock_of(store, slot), flags);
	return is_taken;
}

void memlego_store_free(struct memlego_store *store, u32 slot)
{
	unsigned long flags;

	spin_lock_irqsave(lock_of(store, slot), flags);
	clear_entry(store, slot);
	spin_unlock_irqrestore(lock_of(store, slot), flags);
}

int memlego_store_begin_read(struct memlego_store *store, u32 slot)
{
	u32 *entry = &store->entries[slot];
	unsigned long flags;
	int index = -ENOENT;

	spin_lock_irqsave(lock_of(store, slot), flags);
	if (*entry & ENTRY_BUFFER)
		index = memlego_buffer_begin_read(&store->buffer, slot, *entry & ENTRY_NUMBER);
	if (index >= 0)
		*entry = ENTRY_BUFFER | index;
	spin_unlock_irqrestore(lock_of(store, slot), flags);
	return index;
}

void memlego_store_get_state(struct memlego_store *store, struct memlego_state *state)
{
	memlego_chunks_get_state(&store->chunks, state);
	state->written_through_pages = atomic64_read(&store->written_through_pages);
	state->demoted_pages = atomic64_read(&store->demoted_pages);
}

/* Under the lock of @slot, which was read from the owners without it. */
static bool is_in(struct memlego_store *store, u32 slot, u32 wslot)
{
	return store->entries[slot] == (ENTRY_WINDOW | wslot);
}

/* Returns false if no other chunk has a hole. */
static bool move_page(struct memlego_store *store, u32 wslot)
{
	u32 slot = READ_ONCE(store->owners[wslot]), hole = 0;
	struct memlego_chunks *chunks = &store->chunks;

	spin_lock_irq(lock_of(store, slot));
	if (!is_in(store, slot, wslot))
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

static bool demote_page(struct memlego_store *store, u32 wslot)
{
	u32 slot = READ_ONCE(store->owners[wslot]);
	bool has_moved;

	spin_lock_irq(lock_of(store, slot));
	has_moved = is_in(store, slot, wslot) &&
		    write_to_buffer(store, slot, address_of(store, slot));
	spin_unlock_irq(lock_of(store, slot));
	return has_moved;
}

/* If the window is crowded, move pages of its oldest chunk to the buffer. Returns how many. */
unsigned int memlego_store_demote(struct memlego_store *store, unsigned int most)
{
	struct memlego_chunk *victim = memlego_chunks_choose_oldest(&store->chunks);
	unsigned int count = 0, bit;

	if (!victim)
		return 0;
	for_each_set_bit(bit, victim->taken, MEMLEGO_CHUNK_PAGES) {
		count += demote_page(store, memlego_first_wslot(&store->chunks, victim) + bit);
		if (count == most)
			break;
	}
	atomic64_add(count, &store->demoted_pages);
	return count;
}

int memlego_store_init(struct memlego_store *store, void *base, unsigned int nr_chunks,
		       u32 nr_slots, void (*wake_evictor)(struct memlego_chunks *chunks))
{
	unsigned int i;

	BUILD_BUG_ON(MEMLEGO_MAX_CHUNKS * MEMLEGO_CHUNK_PAGES > ENTRY_NUMBER);

	store->entries = vzalloc(array_size(nr_slots, sizeof(u32)));
	store->owners = vzalloc(array3_size(nr_chunks, MEMLEGO_CHUNK_PAGES, sizeof(u32)));
	if (!store->entries || !store->owners || memlego_buffer_init(&store->buffer))
		goto free;
	if (memlego_chunks_init(&store->chunks, base, nr_chunks, wake_evictor))
		goto exit_buffer;
	for (i = 0; i < MEMLEGO_SLOT_LOCKS; i++)
		spin_lock_init(&store->locks[i].lock);
	return 0;

exit_buffer:
	memlego_buffer_exit(&store->buffer);
free:
	vfree(store->owners);
	vfree(store->entries);
	return -ENOMEM;
}

void memlego_store_exit(struct memlego_store *store)
{
	memlego_chunks_exit(&store->chunks);
	memlego_buffer_exit(&store->buffer);
	vfree(store->owners);
	vfree(store->entries);
}
