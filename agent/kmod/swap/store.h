/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef MEMLEGO_STORE_H
#define MEMLEGO_STORE_H

#include <linux/list.h>
#include <linux/mm.h>
#include <linux/spinlock.h>
#include <memlego/ioctl.h>

#define MEMLEGO_CHUNK_PAGES (1U << (MEMLEGO_CHUNK_SHIFT - PAGE_SHIFT))

struct memlego_chunk {
	struct list_head age;	/* on credit or in_use; empty if not held */
	struct list_head partial;	/* on partial, or empty */
	unsigned int count;	/* of bits in taken */
	DECLARE_BITMAP(taken, MEMLEGO_CHUNK_PAGES);
};

/*
 * Which swap slots are in the window, and where. A swap slot that is not there is
 * at its own offset on the disk. A page of the window is called a window slot.
 *
 * lock guards every field below it, and the window's contents too: a page is
 * copied with the lock held, so no chunk can go back to the host under a copy.
 * It nests inside the swap core's locks and is never taken in an interrupt.
 */
struct memlego_store {
	void *base;
	unsigned int nr_chunks;
	void (*wake_evictor)(struct memlego_store *store);	/* must not sleep */

	spinlock_t lock;
	u32 *entries;			/* swap slot to window slot + 1 and flags, or zero */
	u32 *owners;			/* window slot to swap slot */
	struct memlego_chunk *chunks;
	struct list_head credit;	/* held and empty */
	struct list_head in_use;	/* least recently filled first */
	struct list_head partial;	/* in use, and worth filling again */
	struct memlego_chunk *open;	/* being filled */
	struct memlego_chunk *victim;	/* being emptied; takes no new page */
	unsigned int nr_credit;
	unsigned int nr_in_use;
	unsigned int credit_goal;
	unsigned int limit;
	unsigned int stored_pages;
	u64 written_through_pages;
	u64 demoted_pages;
	u8 held[MEMLEGO_MAP_BYTES];
};

int memlego_store_init(struct memlego_store *store, void *base,
		       unsigned int nr_chunks, u32 nr_slots,
		       void (*wake_evictor)(struct memlego_store *store));
void memlego_store_exit(struct memlego_store *store);

/* I/O. None of these sleeps. False means that the page is the disk's affair. */
bool memlego_store_read(struct memlego_store *store, u32 slot, struct page *page);
bool memlego_store_write(struct memlego_store *store, u32 slot, struct page *page,
			 bool may_add);
void memlego_store_free(struct memlego_store *store, u32 slot);
void memlego_store_count_write_through(struct memlego_store *store);

/* Dealings with the host. @grant may be NULL. */
void memlego_store_offer(struct memlego_store *store, unsigned int limit,
			 const u8 *grant);
void memlego_store_get_state(struct memlego_store *store,
			     struct memlego_state *state);
unsigned int memlego_store_count_pages(struct memlego_store *store);
void memlego_store_decay_credit(struct memlego_store *store);

/* Eviction, by one thread at a time. */
bool memlego_store_compact(struct memlego_store *store, unsigned int chunk);
unsigned int memlego_store_begin_demotion(struct memlego_store *store, u32 *slots,
					  struct page **pages, unsigned int most);
void memlego_store_end_demotion(struct memlego_store *store, const u32 *slots,
				unsigned int count, bool written);

#endif
