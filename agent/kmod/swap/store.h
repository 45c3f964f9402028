/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef MEMLEGO_STORE_H
#define MEMLEGO_STORE_H

#include "buffer.h"
#include "chunks.h"

#define MEMLEGO_SLOT_LOCKS 256

/*
 * Which swap slots are in the window or the buffer, and where. A swap slot that is in
 * neither is at its own offset on the disk.
 *
 * A swap slot's lock covers its entry and the copy of its page. It nests inside the
 * swap core's locks and outside those of the chunks and the buffer. Older kernels free
 * slots in interrupts.
 */
struct memlego_store {
	struct memlego_chunks chunks;
	struct memlego_buffer buffer;
	u32 *entries;			/* for each swap slot */
	u32 *owners;			/* window slot to swap slot */
	atomic64_t written_through_pages, demoted_pages;
	struct {
		spinlock_t lock;
	} ____cacheline_aligned_in_smp locks[MEMLEGO_SLOT_LOCKS];
};

int memlego_store_init(struct memlego_store *store, void *base, unsigned int nr_chunks,
		       u32 nr_slots, void (*wake_evictor)(struct memlego_chunks *chunks));
void memlego_store_exit(struct memlego_store *store);
void memlego_store_get_state(struct memlego_store *store, struct memlego_state *state);

/* I/O. None of these sleeps. False means that the page is the disk's affair. */
bool memlego_store_read(struct memlego_store *store, u32 slot, struct page *page);
bool memlego_store_write(struct memlego_store *store, u32 slot, struct page *page, bool may_take);
void memlego_store_free(struct memlego_store *store, u32 slot);
/* See memlego_buffer_begin_read(). */
int memlego_store_begin_read(struct memlego_store *store, u32 slot);

/* Eviction, by one thread at a time. */
void memlego_store_compact(struct memlego_store *store);
unsigned int memlego_store_demote(struct memlego_store *store, unsigned int most);

#endif
