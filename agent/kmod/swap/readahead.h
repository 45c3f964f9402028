/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef MEMLEGO_READAHEAD_H
#define MEMLEGO_READAHEAD_H

#include "compat/block.h"
#include "store.h"

#define MEMLEGO_CLUSTERS	4
#define MEMLEGO_CLUSTER_PAGES	32

/* The read of an aligned run of swap slots. */
struct memlego_cluster {
	struct memlego_readahead *readahead;
	bool is_busy;
	int indexes[MEMLEGO_CLUSTER_PAGES];	/* in the buffer; negative if not wanted */
	struct bio *bio;
	struct bio_vec vecs[MEMLEGO_CLUSTER_PAGES];
};

struct memlego_readahead {
	struct memlego_store *store;
	struct block_device *disk;
	u32 nr_slots;
	struct page *scratch;		/* takes what lies between the wanted pages */
	wait_queue_head_t idle;

	spinlock_t lock;		/* for the rest */
	u32 recent[MEMLEGO_CLUSTERS];	/* the last swap slots to be read from the disk */
	unsigned int nr_misses;
	struct memlego_cluster clusters[MEMLEGO_CLUSTERS];
};

int memlego_readahead_init(struct memlego_readahead *readahead, struct memlego_store *store,
			   struct block_device *disk, u32 nr_slots);
void memlego_readahead_exit(struct memlego_readahead *readahead);
/* For a page that the caller is about to read from the disk. */
void memlego_readahead_note_miss(struct memlego_readahead *readahead, u32 slot);

#endif
