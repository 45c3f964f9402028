// SPDX-License-Identifier: GPL-2.0-only
/*
 * The kernel reads nothing ahead on a synchronous swap device. So when three reads of the
 * disk lie close together, the cluster around the last is read as well. Nobody waits
 * for it: a page that has not arrived yet is read by itself.
 */

#include <linux/slab.h>

#include "readahead.h"

#define for_each_cluster(cluster, readahead) \
	for (cluster = (readahead)->clusters; \
	     cluster < (readahead)->clusters + MEMLEGO_CLUSTERS; cluster++)

static u32 tag_of(const struct memlego_cluster *cluster)
{
	return cluster - cluster->readahead->clusters + 1;
}

static void cluster_done(struct bio *bio)
{
	struct memlego_cluster *cluster = bio->bi_private;
	struct memlego_readahead *readahead = cluster->readahead;
	bool has_failed = bio->bi_status;
	unsigned long flags;

	bio_uninit(bio);
	spin_lock_irqsave(&readahead->lock, flags);
	cluster->state = has_failed ? MEMLEGO_CLUSTER_EMPTY : MEMLEGO_CLUSTER_READY;
	wake_up(&readahead->idle);
	spin_unlock_irqrestore(&readahead->lock, flags);
}

static void read_cluster(struct memlego_cluster *cluster)
{
	struct memlego_readahead *readahead = cluster->readahead;
	u32 i, count = min_t(u32, MEMLEGO_CLUSTER_PAGES, readahead->nr_slots - cluster->first);
	struct bio *bio = cluster->bio;

	bio_init(bio, readahead->disk, cluster->vecs, count, REQ_OP_READ);
	bio->bi_iter.bi_sector = (sector_t)cluster->first << PAGE_SECTORS_SHIFT;
	bio->bi_end_io = cluster_done;
	bio->bi_private = cluster;
	for (i = 0; i < count; i++) {
		memlego_store_set_tag(readahead->store, cluster->first + i, tag_of(cluster));
		__bio_add_page(bio, cluster->pages[i], PAGE_SIZE, 0);
	}
	submit_bio_noacct(bio);
}

static bool is_near_recent(struct memlego_readahead *readahead, u32 slot)
{
	unsigned int i, near = 0;

	for (i = 0; i < MEMLEGO_CLUSTERS; i++)
		near += abs((s64)readahead->recent[i] - slot) < MEMLEGO_CLUSTER_PAGES;
	readahead->recent[readahead->nr_misses++ % MEMLEGO_CLUSTERS] = slot;
	return near > 1;
}

/* The one to read into, if any. */
static struct memlego_cluster *claim_cluster(struct memlego_readahead *readahead, u32 first)
{
	struct memlego_cluster *cluster;

	for_each_cluster(cluster, readahead)
		if (cluster->first == first && cluster->state == MEMLEGO_CLUSTER_READING)
			return NULL;
	cluster = &readahead->clusters[readahead->nr_clusters++ % MEMLEGO_CLUSTERS];
	if (cluster->state == MEMLEGO_CLUSTER_READING)
		return NULL;
	cluster->state = MEMLEGO_CLUSTER_READING;
	cluster->first = first;
	return cluster;
}

bool memlego_readahead_read(struct memlego_readahead *readahead, u32 slot, struct page *page)
{
	u32 tag, first = round_down(slot, MEMLEGO_CLUSTER_PAGES);
	struct memlego_cluster *cluster;
	unsigned long flags;
	bool is_hit, is_near;

	spin_lock_irqsave(&readahead->lock, flags);
	tag = memlego_store_get_tag(readahead->store, slot);
	cluster = tag ? &readahead->clusters[tag - 1] : NULL;
	is_hit = cluster && cluster->state == MEMLEGO_CLUSTER_READY && cluster->first == first;
	if (is_hit)
		memcpy(page_address(page), page_address(cluster->pages[slot - first]), PAGE_SIZE);
	is_near = is_near_recent(readahead, slot);
	cluster = !is_hit && is_near ? claim_cluster(readahead, first) : NULL;
	spin_unlock_irqrestore(&readahead->lock, flags);
	if (cluster)
		read_cluster(cluster);
	return is_hit;
}

static bool is_idle(struct memlego_readahead *readahead)
{
	struct memlego_cluster *cluster;

	for_each_cluster(cluster, readahead)
		if (cluster->state == MEMLEGO_CLUSTER_READING)
			return false;
	return true;
}

void memlego_readahead_exit(struct memlego_readahead *readahead)
{
	struct memlego_cluster *cluster;
	unsigned int i;

	spin_lock_irq(&readahead->lock);
	wait_event_lock_irq(readahead->idle, is_idle(readahead), readahead->lock);
	spin_unlock_irq(&readahead->lock);
	for_each_cluster(cluster, readahead) {
		for (i = 0; i < MEMLEGO_CLUSTER_PAGES && cluster->pages[i]; i++)
			__free_page(cluster->pages[i]);
		kfree(cluster->bio);
	}
}

int memlego_readahead_init(struct memlego_readahead *readahead, struct memlego_store *store,
			   struct block_device *disk, u32 nr_slots)
{
	struct memlego_cluster *cluster;
	unsigned int i;

	readahead->store = store;
	readahead->disk = disk;
	readahead->nr_slots = nr_slots;
	spin_lock_init(&readahead->lock);
	init_waitqueue_head(&readahead->idle);
	for_each_cluster(cluster, readahead) {
		cluster->readahead = readahead;
		cluster->bio = kmalloc(sizeof(*cluster->bio), GFP_KERNEL);
		for (i = 0; i < MEMLEGO_CLUSTER_PAGES; i++) {
			cluster->pages[i] = alloc_page(GFP_KERNEL);
			if (!cluster->pages[i] || !cluster->bio) {
				memlego_readahead_exit(readahead);
				return -ENOMEM;
			}
		}
	}
	return 0;
}
