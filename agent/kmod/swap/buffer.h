/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The buffer: a small write-back cache of the disk, in the guest's own RAM. Pages wait
 * here to be written in batches, and are read ahead into here. A page that is also on the
 * disk stays until its place is needed, so the guest loses no RAM by the buffer.
 *
 * Callers remember the index of a swap slot's page, and are told if it has gone since.
 * Their calls about any one swap slot must not overlap. Nothing sleeps unless it says so.
 */
#ifndef MEMLEGO_BUFFER_H
#define MEMLEGO_BUFFER_H

#include <linux/list.h>
#include <linux/mm.h>
#include <linux/spinlock.h>
#include <linux/wait.h>

#define MEMLEGO_BUFFER_PAGES	512
/* Fewer dirty pages than the least wait for more, however long that takes. */
#define MEMLEGO_BATCH_LEAST	128
#define MEMLEGO_BATCH_MOST	256

struct memlego_buffer_page {
	struct page *page;
	struct list_head lru;		/* on clean or dirty, while it has no users */
	u32 slot;
	u16 users;			/* copies and I/O under way */
	bool is_dirty, is_being_read;
};

struct memlego_buffer_write {
	u32 slot;
	struct memlego_buffer_page *from;
};

struct memlego_buffer {
	wait_queue_head_t batch_ended;
	bool is_stalled;		/* the last batch has failed, or is overdue */

	spinlock_t lock;		/* for the rest; no page is copied under it */
	struct list_head clean;		/* the empty ones, then the oldest */
	struct list_head dirty;		/* oldest first */
	unsigned int nr_dirty, nr_writes;
	struct memlego_buffer_write writes[MEMLEGO_BATCH_MOST];
	struct memlego_buffer_page pages[MEMLEGO_BUFFER_PAGES];
};

/* These two sleep. */
int memlego_buffer_init(struct memlego_buffer *buffer);
void memlego_buffer_exit(struct memlego_buffer *buffer);

static inline bool memlego_buffer_has_batch(const struct memlego_buffer *buffer)
{
	return READ_ONCE(buffer->nr_dirty) >= MEMLEGO_BATCH_LEAST;
}

/* For a page that is written through. An eighth is left for demotion and readahead. */
static inline bool memlego_buffer_has_room(const struct memlego_buffer *buffer)
{
	return READ_ONCE(buffer->nr_dirty) < MEMLEGO_BUFFER_PAGES * 7 / 8 &&
	       !list_empty(&buffer->clean);
}

/* Sleeps, but returns false if the disk fails or hangs, or the evictor is frozen. */
bool memlego_buffer_wait_for_room(struct memlego_buffer *buffer);

/* For a swap slot that has no page here. Returns the index, or -ENOSPC. */
int memlego_buffer_write(struct memlego_buffer *buffer, u32 slot, const void *from);
/* False means that the page is on the disk. */
bool memlego_buffer_read(struct memlego_buffer *buffer, u32 slot, unsigned int index, void *to);
void memlego_buffer_forget(struct memlego_buffer *buffer, u32 slot, unsigned int index);

/* Returns the index of a page to read the disk into, or an error if none is needed or free. */
int memlego_buffer_begin_read(struct memlego_buffer *buffer, u32 slot, unsigned int index);
void memlego_buffer_end_read(struct memlego_buffer *buffer, unsigned int index, bool has_failed);

/* One batch at a time. The first fills ->writes in the disk's order, and returns how many. */
unsigned int memlego_buffer_begin_batch(struct memlego_buffer *buffer);
void memlego_buffer_end_batch(struct memlego_buffer *buffer, bool has_failed);
/* Sleeps until no write of a forgotten page can overtake a new write to the disk. */
void memlego_buffer_wait_for_write(struct memlego_buffer *buffer, u32 slot);

#endif
