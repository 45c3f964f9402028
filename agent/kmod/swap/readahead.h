/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef MEMLEGO_READAHEAD_H
#define MEMLEGO_READAHEAD_H

#include "compat/block.h"
#include "store.h"

#define MEMLEGO_CLUSTERS	4
#define MEMLEGO_CLUSTER_PAGES	32

/* An aligned run of swap slots. Those of them that are tagged with its number are valid. */
struct memlego_cluster {
	struct memlego_readahead *readahead;
	enum { MEMLEGO_CLUSTER_EMPTY, MEMLEGO_CLUSTER_READING, MEMLEGO_CLUSTER_READY } state;
	u32 first;
	struct page *pages[MEMLEGO_CLUSTER_PAGES];
	struct bio *bio;
	struct bio_vec vecs[MEMLEGO_CLUSTER_PAGES];
};

struct memlego_readahead {
	struct memlego_store *store;
	struct block_device *disk;
	u32 nr_slots;
	wait_queue_head_t idle;

	spinlock_t lock;		/* for the rest */
	u32 recent[MEMLEGO_CLUSTERS];	/* the last swap slots to be read from the disk */
	unsigned int nr_misses, nr_clusters;
	struct memlego_cluster clusters[MEMLEGO_CLUSTERS];
};

int memlego_readahead_init(struct memlego_readahead *readahead, struct memlego_store *store,
			   struct block_device *disk, u32 nr_slots);
void memlego_readahead_exit(struct memlego_readahead *readahead);
/* For a page that is on the disk. False means that the caller must read it from there. */
bool memlego_readahead_read(struct memlego_readahead *readahead, u32 slot, struct page *page);

#endif
