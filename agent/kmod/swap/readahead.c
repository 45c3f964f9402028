// SPDX-License-Identifier: GPL-2.0-only
/*
 * The kernel reads nothing ahead on a synchronous swap device. So when three reads of the
 * disk lie close together, the cluster around the last is read into the buffer. Nobody
 * waits for it: a page that has not arrived yet is read by itself.
 */

#include <linux/slab.h>

#include "readahead.h"

/* Once readahead works, a sweep misses only once in each cluster. */
#define NEAR_PAGES (3 * MEMLEGO_CLUSTER_PAGES)

#define for_each_cluster(cluster, readahead) \
	for (cluster = (readahead)->clusters; \
	     cluster < (readahead)->clusters + MEMLEGO_CLUSTERS; cluster++)

static void release_cluster(struct memlego_cluster *cluster)
{
	struct memlego_readahead *readahead = cluster->readahead;
	unsigned long flags;

	spin_lock_irqsave(&readahead->lock, flags);
	cluster->is_busy = false;
	wake_up(&readahead->idle);
	spin_unlock_irqrestore(&readahead->lock, flags);
}

static void cluster_done(struct bio *bio)
{
	struct memlego_cluster *cluster = bio->bi_private;
	struct memlego_buffer *buffer = &cluster->readahead->store->buffer;
	unsigned int i;

	for (i = 0; i < MEMLEGO_CLUSTER_PAGES; i++)
		if (cluster->indexes[i] >= 0)
			memlego_buffer_end_read(buffer, cluster->indexes[i], bio->bi_status);
	bio_uninit(bio);
	release_cluster(cluster);
}

static void read_around(struct memlego_cluster *cluster, u32 missed)
{
	struct memlego_readahead *readahead = cluster->readahead;
	struct memlego_store *store = readahead->store;
	u32 first = round_down(missed, MEMLEGO_CLUSTER_PAGES);
	unsigned int i, begin = MEMLEGO_CLUSTER_PAGES, end = 0;
	struct bio *bio = cluster->bio;

	for (i = 0; i < MEMLEGO_CLUSTER_PAGES; i++) {
		bool is_wanted = first + i != missed && first + i < readahead->nr_slots;

		cluster->indexes[i] = is_wanted ? memlego_store_begin_read(store, first + i) : -1;
		if (cluster->indexes[i] >= 0) {
			begin = min(begin, i);
			end = i + 1;
		}
	}
	if (!end) {
		release_cluster(cluster);
		return;
	}

	bio_init(bio, readahead->disk, cluster->vecs, end - begin, REQ_OP_READ);
	bio->bi_iter.bi_sector = (sector_t)(first + begin) << PAGE_SECTORS_SHIFT;
	bio->bi_end_io = cluster_done;
	bio->bi_private = cluster;
	for (i = begin; i < end; i++) {
		int index = cluster->indexes[i];

		__bio_add_page(bio, index < 0 ? readahead->scratch : store->buffer.pages[index].page,
			       PAGE_SIZE, 0);
	}
	submit_bio_noacct(bio);
}

static bool is_near_recent(struct memlego_readahead *readahead, u32 slot)
{
	unsigned int i, near = 0;

	for (i = 0; i < MEMLEGO_CLUSTERS; i++)
		near += abs((s64)readahead->recent[i] - slot) < NEAR_PAGES;
	readahead->recent[readahead->nr_misses++ % MEMLEGO_CLUSTERS] = slot;
	return near > 1;
}

static struct memlego_cluster *claim_cluster(struct memlego_readahead *readahead)
{
	struct memlego_cluster *cluster;

	for_each_cluster(cluster, readahead) {
		if (!cluster->is_busy) {
			cluster->is_busy = true;
			return cluster;
		}
	}
	return NULL;
}

void memlego_readahead_note_miss(struct memlego_readahead *readahead, u32 slot)
{
	struct memlego_cluster *cluster;
	unsigned long flags;

	spin_lock_irqsave(&readahead->lock, flags);
	cluster = is_near_recent(readahead, slot) ? claim_cluster(readahead) : NULL;
	spin_unlock_irqrestore(&readahead->lock, flags);
	if (cluster)
		read_around(cluster, slot);
}

static bool is_idle(struct memlego_readahead *readahead)
{
	struct memlego_cluster *cluster;

	for_each_cluster(cluster, readahead)
		if (cluster->is_busy)
			return false;
	return true;
}

void memlego_readahead_exit(struct memlego_readahead *readahead)
{
	struct memlego_cluster *cluster;

	spin_lock_irq(&readahead->lock);
	wait_event_lock_irq(readahead->idle, is_idle(readahead), readahead->lock);
	spin_unlock_irq(&readahead->lock);
	for_each_cluster(cluster, readahead)
		kfree(cluster->bio);
	__free_page(readahead->scratch);
}

int memlego_readahead_init(struct memlego_readahead *readahead, struct memlego_store *store,
			   struct block_device *disk, u32 nr_slots)
{
	struct memlego_cluster *cluster;

	readahead->scratch = alloc_page(GFP_KERNEL);
	if (!readahead->scratch)
		return -ENOMEM;
	readahead->store = store;
	readahead->disk = disk;
	readahead->nr_slots = nr_slots;
	spin_lock_init(&readahead->lock);
	init_waitqueue_head(&readahead->idle);
	for_each_cluster(cluster, readahead) {
		cluster->readahead = readahead;
		cluster->bio = kmalloc(sizeof(*cluster->bio), GFP_KERNEL);
		if (!cluster->bio) {
			memlego_readahead_exit(readahead);
			return -ENOMEM;
		}
	}
	return 0;
}
