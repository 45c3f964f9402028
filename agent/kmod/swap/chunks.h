/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The chunks that swap holds, and which of their pages are taken. A page of a chunk is
 * called a window slot.
 *
 * Nothing here sleeps, and all may be called in an interrupt.
 */
#ifndef MEMLEGO_CHUNKS_H
#define MEMLEGO_CHUNKS_H

#include <linux/list.h>
#include <linux/mm.h>
#include <linux/percpu_counter.h>
#include <linux/spinlock.h>
#include <memlego/ioctl.h>

#define MEMLEGO_CHUNK_PAGES	(1U << (MEMLEGO_CHUNK_SHIFT - PAGE_SHIFT))
#define MEMLEGO_NO_WSLOT	U32_MAX
/* CPUs fill this many chunks at once. One more is compaction's. */
#define MEMLEGO_HEADS		8

struct memlego_chunk {
	struct list_head age;		/* on credit or in_use; empty if not held */
	struct list_head partial;	/* on partial, or empty */
	bool is_in_use;

	spinlock_t lock;		/* for the rest; nests inside that of all chunks */
	bool is_open;			/* changed under both */
	unsigned int count;		/* of bits in taken */
	DECLARE_BITMAP(taken, MEMLEGO_CHUNK_PAGES);
} ____cacheline_aligned_in_smp;

struct memlego_chunks {
	void *base;
	struct memlego_chunk *all;
	unsigned int count;
	struct percpu_counter pages;	/* taken */
	void (*wake_evictor)(struct memlego_chunks *chunks);

	/* For the rest. Only a chunk that fills up, thins out or empties needs it. */
	spinlock_t lock;
	struct memlego_chunk *heads[MEMLEGO_HEADS + 1];	/* the open ones */
	struct memlego_chunk *victim;	/* being emptied; takes no new page */
	struct list_head credit;	/* held and empty */
	struct list_head in_use;	/* least recently filled first */
	struct list_head partial;	/* in use, and worth filling again */
	unsigned int nr_credit, nr_in_use;
	unsigned int credit_goal;
	unsigned int limit;
	u8 held[MEMLEGO_MAP_BYTES];
};

/* These two sleep. */
int memlego_chunks_init(struct memlego_chunks *chunks, void *base, unsigned int count,
			void (*wake_evictor)(struct memlego_chunks *chunks));
void memlego_chunks_exit(struct memlego_chunks *chunks);

/* Its chunk stays for as long as the window slot is taken. */
static inline void *memlego_wslot_address(const struct memlego_chunks *chunks, u32 wslot)
{
	return chunks->base + (size_t)wslot * PAGE_SIZE;
}

static inline u32 memlego_first_wslot(const struct memlego_chunks *chunks,
				      const struct memlego_chunk *chunk)
{
	return (chunk - chunks->all) * MEMLEGO_CHUNK_PAGES;
}

/* MEMLEGO_NO_WSLOT if there is no room and no credit. */
u32 memlego_wslot_take(struct memlego_chunks *chunks);
/* In a chunk that is in use already, for a page of the victim. */
u32 memlego_wslot_take_hole(struct memlego_chunks *chunks);
void memlego_wslot_put(struct memlego_chunks *chunks, u32 wslot);

/* Dealings with the host. @grant may be NULL. */
void memlego_chunks_offer(struct memlego_chunks *chunks, unsigned int limit, const u8 *grant);
void memlego_chunks_get_state(struct memlego_chunks *chunks, struct memlego_state *state);
/* Roughly, but zero only if no chunk is in use. */
unsigned int memlego_chunks_count_pages(struct memlego_chunks *chunks);
/* Once a second or so: lets go of what has not been needed. */
void memlego_chunks_decay(struct memlego_chunks *chunks);

/* For one thread at a time, which calls the last when it has done with a victim. */
struct memlego_chunk *memlego_chunks_choose_oldest(struct memlego_chunks *chunks);
struct memlego_chunk *memlego_chunks_choose_sparse(struct memlego_chunks *chunks,
						   unsigned int *below);
void memlego_chunks_spare_victim(struct memlego_chunks *chunks);

#endif
