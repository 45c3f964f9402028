/* SPDX-License-Identifier: GPL-2.0-only */
/* What differs in making a disk of one's own. */
#ifndef MEMLEGO_COMPAT_DISK_H
#define MEMLEGO_COMPAT_DISK_H

#include "block.h"

#ifndef HAVE_NO_PART
#define GENHD_FL_NO_PART GENHD_FL_NO_PART_SCAN
#endif

#ifndef HAVE_ADD_DISK_RESULT
#define device_add_disk(parent, disk, groups) (device_add_disk(parent, disk, groups), 0)
#endif

#ifdef HAVE_ENUM_REQ_OP
#define memlego_req_op enum req_op
#else
#define memlego_req_op unsigned int
#endif

#ifndef HAVE_QUEUE_FEATURES
static inline struct gendisk *memlego_alloc_plain_disk(void)
{
#if defined(HAVE_ALLOC_DISK_WITH_LIMITS)
	return blk_alloc_disk(NULL, NUMA_NO_NODE);
#elif defined(HAVE_ALLOC_DISK_BY_NODE)
	return blk_alloc_disk(NUMA_NO_NODE) ?: ERR_PTR(-ENOMEM);
#else
	struct gendisk *disk = alloc_disk(0);

	if (!disk)
		return ERR_PTR(-ENOMEM);
	disk->flags = GENHD_FL_EXT_DEVT;
	disk->queue = blk_alloc_queue(NUMA_NO_NODE);
	if (disk->queue)
		return disk;
	put_disk(disk);
	return ERR_PTR(-ENOMEM);
#endif
}
#endif

/*
 * A bio-based disk that takes whole pages only, to stack on @lower. Swap takes it to be as
 * fast as RAM by a feature of its queue, and on earlier kernels by a flag or by ->rw_page.
 */
static inline struct gendisk *memlego_alloc_disk(struct block_device *lower)
{
#ifdef HAVE_QUEUE_FEATURES
	struct queue_limits limits = {
		.logical_block_size = PAGE_SIZE,
		.physical_block_size = PAGE_SIZE,
		.dma_alignment = PAGE_SIZE - 1,
		.features = BLK_FEAT_SYNCHRONOUS | BLK_FEAT_WRITE_CACHE | BLK_FEAT_FUA,
	};

	if (bdev_stable_writes(lower))
		limits.features |= BLK_FEAT_STABLE_WRITES;
	return blk_alloc_disk(&limits, NUMA_NO_NODE);
#else
	struct gendisk *disk = memlego_alloc_plain_disk();

	if (IS_ERR(disk))
		return disk;
	blk_queue_logical_block_size(disk->queue, PAGE_SIZE);
	blk_queue_physical_block_size(disk->queue, PAGE_SIZE);
	blk_queue_dma_alignment(disk->queue, PAGE_SIZE - 1);
	blk_queue_write_cache(disk->queue, true, true);
	blk_queue_flag_set(QUEUE_FLAG_NONROT, disk->queue);
#ifdef QUEUE_FLAG_SYNCHRONOUS
	blk_queue_flag_set(QUEUE_FLAG_SYNCHRONOUS, disk->queue);
#endif
	if (bdev_stable_writes(lower))
		blk_queue_flag_set(QUEUE_FLAG_STABLE_WRITES, disk->queue);
	return disk;
#endif
}

static inline void memlego_free_disk(struct gendisk *disk)
{
#if defined(HAVE_CLEANUP_DISK)
	blk_cleanup_disk(disk);
#else
#if !defined(HAVE_ALLOC_DISK_BY_NODE) && !defined(HAVE_ALLOC_DISK_WITH_LIMITS)
	blk_cleanup_queue(disk->queue);
#endif
	put_disk(disk);
#endif
}

#endif
