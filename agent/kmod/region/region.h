/* SPDX-License-Identifier: GPL-2.0-only */
/* A trust group's region and its chunks, which pipes and segments share. */
#ifndef MEMLEGO_REGION_H
#define MEMLEGO_REGION_H

#include <linux/interrupt.h>
#include <linux/spinlock.h>
#include <linux/workqueue.h>
#include <memlego/layout.h>

#define MEMLEGO_HEADER_CHUNKS \
	((MEMLEGO_SLOTS * sizeof(struct memlego_member_header)) >> MEMLEGO_REGION_SHIFT)

/* Other members can write anything to all of @headers, our own included, at any time. */
struct memlego_region {
	struct memlego_member_header *headers;	/* which is where the region begins */
	struct memlego_member_header *own;
	phys_addr_t start;
	unsigned int chunks;
	unsigned int slot;
	void __iomem *registers;
	unsigned int segment_chunks;	/* that this guest has open, for reports only */
	struct delayed_work maintain;
	/* Under the device's lock. */
	bool is_paused;			/* it has no routes and no maintenance */
	bool is_lost;			/* in a hibernation, so it is never touched again */
	u32 sleep_mark;			/* what our header had at the last suspend or freeze */

	/* The truth behind our header's last page. */
	spinlock_t alloc_lock;
	u32 joins;
	u64 allocated[MEMLEGO_REGION_CHUNKS / 64];
};

/* A brick that lives in the region. It has a doorbell vector of its own. */
struct memlego_region_user {
	const char *irq_name;
	irq_handler_t interrupt;	/* only between start and stop */
	int (*start)(struct memlego_region *region);
	void (*stop)(void);

	/* The rest is optional. A user starts paused, and is paused when it is stopped. */
	void (*resume)(void);
	void (*pause)(void);		/* on return only programs touch the region */
	bool (*maintain)(void);		/* periodic unless paused; returns whether it is busy */
	void (*repair)(void);		/* write its part of our header anew */
	void (*freeze)(void);		/* programs are frozen for a hibernation */
	void (*lose)(void);		/* is_lost has been set; stop comes later */
};

int memlego_region_init(void);
void memlego_region_exit(void);
/* Each vector must have its user from before the init until after the exit. */
void memlego_region_set_user(enum memlego_vector vector, const struct memlego_region_user *user);

static inline void *memlego_region_chunk(const struct memlego_region *region, unsigned int chunk)
{
	return (void *)region->headers + ((size_t)chunk << MEMLEGO_REGION_SHIFT);
}

static inline bool memlego_member_is_present(const struct memlego_member_header *header)
{
	return READ_ONCE(header->magic) == MEMLEGO_HEADER_MAGIC;
}

/* Whether more than its allocation bitmap can be understood. */
static inline bool memlego_member_is_compatible(const struct memlego_member_header *header)
{
	return memlego_member_is_present(header) && READ_ONCE(header->version) == MEMLEGO_LAYOUT_VERSION;
}

void memlego_region_ring(const struct memlego_region *region, unsigned int slot,
			 enum memlego_vector vector);

/* bitmap.c. None of these sleeps, and none may be called from a hard interrupt. */
void memlego_chunks_publish(struct memlego_region *region);
/* Allocate @count chunks in a row, none below @lowest. Returns the first, or an errno. */
int memlego_chunks_alloc(struct memlego_region *region, unsigned int count, unsigned int lowest);
/* Share what another member has. It must be seen to have it still, afterwards. */
bool memlego_chunks_join(struct memlego_region *region, unsigned int first, unsigned int count);
void memlego_chunks_free(struct memlego_region *region, unsigned int first, unsigned int count);
/* A bit for each other slot whose bitmap has @chunk. */
unsigned long memlego_chunks_holders(const struct memlego_region *region, unsigned int chunk);
/* A search of the headers has missed nothing if this is the same before and after it. */
u32 memlego_chunks_joins(const struct memlego_region *region);

#endif
