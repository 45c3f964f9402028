/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Where the guarded heap's memory comes from. A bin has slots of one size, in an address range
 * of its own. They grow from its bottom and their records from its top, where no overflow reaches.
 */
#ifndef LIBMEMLEGO_GUARD_SLOTS_H
#define LIBMEMLEGO_GUARD_SLOTS_H

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define SLOT_MOST ((size_t)1 << 36)
/* A slot of this size or more is zero when it is taken. */
#define SLOT_LARGE ((size_t)128 << 10)

struct record {
	uint64_t size:40;		/* while free: one more than the next free slot's index */
	uint64_t alignment_shift:6;
	uint64_t is_live:1;
	uint64_t caller:47;
	uint64_t number:34;
} __attribute__((packed, aligned(8)));

struct bin {
	pthread_mutex_t lock;		/* over the rest, and the records */
	size_t size;			/* of a slot, without its guard page */
	bool is_guarded;
	unsigned char *base;
	size_t used, first_free;
	size_t slot_bytes, record_bytes;	/* mapped so far */
};

struct slot {
	struct bin *bin;
	unsigned char *start;
	struct record *record;
};

/* The smallest bin whose slots have that size and alignment. A guarded one's have a page's. */
struct bin *slots_bin(size_t size, size_t alignment, bool is_guarded);

/* These two return with the bin locked, if they succeed. */
bool slot_take(struct bin *bin, struct slot *slot);
bool slot_find(const void *address, struct slot *slot);
void slot_release(const struct slot *slot);

/* Sums up what it returns for each live slot. It is called with the bin locked. */
int slots_visit(int (*visit)(const struct slot *));
void slots_lock_all(void);
void slots_unlock_all(void);

#endif
