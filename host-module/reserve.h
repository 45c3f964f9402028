/* SPDX-License-Identifier: GPL-2.0-only */
/* A mount's memory, taken from the kernel ahead of any grant. */
#ifndef MEMLEGOFS_RESERVE_H
#define MEMLEGOFS_RESERVE_H

#include <linux/list.h>
#include <linux/mm.h>
#include <linux/mutex.h>

#define CHUNK_SHIFT	21
#define CHUNK_BYTES	(1UL << CHUNK_SHIFT)
#define CHUNK_ORDER	(CHUNK_SHIFT - PAGE_SHIFT)
#define CHUNK_PAGES	(1UL << CHUNK_ORDER)

/* It holds one reference to each page. A free one's pages are zero, and have no other. */
struct memlegofs_chunk {
	struct list_head link;
	int node;
	bool is_unreserved;		/* it goes back to the kernel, and not to the reserve */
	struct page **pages;
};

struct memlegofs_node {
	struct list_head free;
	unsigned long total;
};

struct memlegofs_reserve {
	struct mutex lock;		/* for all of this; nothing is allocated under it */
	unsigned long total, free;
	struct memlegofs_node nodes[];
};

struct memlegofs_chunk *memlegofs_chunk_alloc_unreserved(void);
void memlegofs_chunk_free(struct memlegofs_chunk *chunk);

struct memlegofs_reserve *memlegofs_reserve_create(void);
/* Every chunk has come back. */
void memlegofs_reserve_destroy(struct memlegofs_reserve *reserve);
/* All or nothing. Callers take turns. */
int memlegofs_reserve_resize(struct memlegofs_reserve *reserve, unsigned long total);
/* All or nothing, from as near to @node as there are any. It may be NUMA_NO_NODE. */
int memlegofs_reserve_take(struct memlegofs_reserve *reserve, unsigned long count, int node,
			   struct list_head *chunks);
/* They are mapped nowhere. Returns how many of their pages were still pinned. */
unsigned long memlegofs_reserve_return(struct memlegofs_reserve *reserve, struct list_head *chunks);

#endif
