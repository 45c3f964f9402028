// SPDX-License-Identifier: GPL-2.0-only
/*
 * Putting the cache between a disk's queue and its driver, and taking it away.
 *
 * A stacked device would need every mount, fstab line and volume group to move to
 * it. Here the disk keeps its name and may be in use, and no write to it or to a
 * partition can go round the cache.
 */

#include <linux/rcupdate.h>
#include <linux/slab.h>

#include "disk.h"

/* Changes wait for a disk's I/O, and a look at the list must not. */
static DEFINE_MUTEX(change_lock);
static DEFINE_SPINLOCK(list_lock);
static LIST_HEAD(disks);

static dev_t device_of(const struct memlego_cache_disks *list, u32 index)
{
	return MKDEV(list->devices[index].major, list->devices[index].minor);
}

static bool is_suitable(struct block_device *bdev)
{
	struct request_queue *queue = bdev_get_queue(bdev);

	/* RCU does not cover the dispatch of a driver that may sleep. */
	return queue_is_mq(queue) && queue->mq_ops->complete &&
	       !(queue->tag_set->flags & BLK_MQ_F_BLOCKING) && !bdev_is_partition(bdev) &&
	       !bdev_is_zoned(bdev) && !(bdev->bd_disk->flags & GENHD_FL_REMOVABLE) &&
	       bdev_logical_block_size(bdev) <= PAGE_SIZE;
}

static void set_ops(struct request_queue *queue, const struct blk_mq_ops *ops)
{
	unsigned int flags = blk_mq_freeze_queue(queue);

	WRITE_ONCE(queue->mq_ops, ops);
	blk_mq_unfreeze_queue(queue, flags);
}

static void free_disk(struct memlego_cached_disk *disk)
{
	free_percpu(disk->turns);
	free_percpu(disk->staging);
	kvfree(disk);
}

static int attach(dev_t device)
{
	struct memlego_cached_disk *disk;
	struct request_queue *queue;
	struct memlego_claim claim;
	unsigned int nr_tags;
	int err;

	err = memlego_claim_get(&claim, device, false);
	if (err)
		return err;
	err = -EOPNOTSUPP;
	if (!is_suitable(claim.bdev))
		goto unclaim;
	queue = bdev_get_queue(claim.bdev);
	nr_tags = queue->tag_set->nr_hw_queues * queue->tag_set->queue_depth;
	err = -ENOMEM;
	disk = kvzalloc(struct_size(disk, by_tag, nr_tags), GFP_KERNEL);
	if (!disk)
		goto unclaim;
	disk->staging = __alloc_percpu(PAGE_SIZE, SMP_CACHE_BYTES);
	disk->turns = alloc_percpu(unsigned int);
	if (!disk->staging || !disk->turns)
		goto free;
	disk->claim = claim;
	disk->nr_tags = nr_tags;
	disk->owner = memlego_cache_new_owner();
	spin_lock_init(&disk->lock);
	INIT_LIST_HEAD(&disk->fills);
	INIT_LIST_HEAD(&disk->writes);
	disk->driver = queue->mq_ops;
	disk->ops = *disk->driver;
	disk->ops.queue_rq = memlego_cache_queue_rq;
#ifdef HAVE_QUEUE_RQS
	disk->ops.queue_rqs = NULL;
#endif
	disk->ops.complete = memlego_cache_complete;
	set_ops(queue, &disk->ops);

	spin_lock(&list_lock);
	list_add_tail(&disk->link, &disks);
	spin_unlock(&list_lock);
	return 0;

free:
	free_disk(disk);
unclaim:
	memlego_claim_put(&claim);
	return err;
}

static void detach(struct memlego_cached_disk *disk)
{
	spin_lock(&list_lock);
	list_del(&disk->link);
	spin_unlock(&list_lock);

	set_ops(bdev_get_queue(disk->claim.bdev), disk->driver);
	/* A dispatch or a completion may outlast its last request. */
	synchronize_rcu();
	memlego_claim_put(&disk->claim);
	free_disk(disk);
}

static bool is_attached(dev_t device)
{
	struct memlego_cached_disk *disk;

	list_for_each_entry(disk, &disks, link)
		if (disk->claim.bdev->bd_dev == device)
			return true;
	return false;
}

static bool is_wanted(const struct memlego_cache_disks *wanted, struct block_device *bdev)
{
	u32 i;

	for (i = 0; i < wanted->count; i++)
		if (device_of(wanted, i) == bdev->bd_dev)
			return disk_live(bdev->bd_disk);
	return false;
}

int memlego_cache_set_disks(const struct memlego_cache_disks *wanted)
{
	struct memlego_cached_disk *disk, *next;
	int err, first_err = 0;
	u32 i;

	if (wanted->count > MEMLEGO_MAX_DISKS || wanted->reserved)
		return -EINVAL;
	mutex_lock(&change_lock);
	list_for_each_entry_safe(disk, next, &disks, link)
		if (!is_wanted(wanted, disk->claim.bdev))
			detach(disk);
	for (i = 0; i < wanted->count; i++) {
		err = is_attached(device_of(wanted, i)) ? 0 : attach(device_of(wanted, i));
		first_err = first_err ?: err;
	}
	mutex_unlock(&change_lock);
	return first_err;
}

void memlego_cache_get_disks(struct memlego_cache_state *state, struct memlego_cache_disks *list)
{
	struct memlego_cached_disk *disk;

	spin_lock(&list_lock);
	list_for_each_entry(disk, &disks, link) {
		list->devices[list->count].major = MAJOR(disk->claim.bdev->bd_dev);
		list->devices[list->count++].minor = MINOR(disk->claim.bdev->bd_dev);
		state->disks_aside += READ_ONCE(disk->latency.is_bypassing);
	}
	spin_unlock(&list_lock);
	state->disks = list->count;
}
