/* SPDX-License-Identifier: GPL-2.0-only */
/* What differs between the supported kernels, 6.1 and 6.12. */
#ifndef MEMLEGO_COMPAT_H
#define MEMLEGO_COMPAT_H

#include <linux/blkdev.h>
#include <linux/file.h>
#include <linux/version.h>

/* Swap takes ->rw_page, or later a queue feature, to mean "as fast as RAM". */
#if LINUX_VERSION_CODE < KERNEL_VERSION(6, 3, 0)
#define HAVE_RW_PAGE
#endif
#if LINUX_VERSION_CODE >= KERNEL_VERSION(6, 5, 0)
#define HAVE_OPEN_GENDISK
#endif
#if LINUX_VERSION_CODE >= KERNEL_VERSION(6, 9, 0)
#define HAVE_BDEV_FILE
#endif
#if LINUX_VERSION_CODE >= KERNEL_VERSION(6, 11, 0)
#define HAVE_QUEUE_FEATURES
#endif

/* An exclusive hold on a block device. */
struct memlego_claim {
	struct block_device *bdev;
#ifdef HAVE_BDEV_FILE
	struct file *file;
#endif
};

#ifdef HAVE_BDEV_FILE
static inline int memlego_claim_get(struct memlego_claim *claim, dev_t dev)
{
	claim->file = bdev_file_open_by_dev(dev, BLK_OPEN_READ | BLK_OPEN_WRITE,
					    claim, NULL);
	if (IS_ERR(claim->file))
		return PTR_ERR(claim->file);
	claim->bdev = file_bdev(claim->file);
	return 0;
}

static inline void memlego_claim_put(struct memlego_claim *claim)
{
	bdev_fput(claim->file);
}
#else
#define MEMLEGO_CLAIM_MODE (FMODE_READ | FMODE_WRITE | FMODE_EXCL)

static inline int memlego_claim_get(struct memlego_claim *claim, dev_t dev)
{
	claim->bdev = blkdev_get_by_dev(dev, MEMLEGO_CLAIM_MODE, claim);
	return PTR_ERR_OR_ZERO(claim->bdev);
}

static inline void memlego_claim_put(struct memlego_claim *claim)
{
	blkdev_put(claim->bdev, MEMLEGO_CLAIM_MODE);
}
#endif

/* A bio-based disk that takes whole pages only, to stack on @lower. */
static inline struct gendisk *memlego_alloc_disk(struct block_device *lower)
{
#ifdef HAVE_QUEUE_FEATURES
	struct queue_limits limits = {
		.logical_block_size = PAGE_SIZE,
		.physical_block_size = PAGE_SIZE,
		.dma_alignment = PAGE_SIZE - 1,
		.features = BLK_FEAT_SYNCHRONOUS | BLK_FEAT_WRITE_CACHE |
			    BLK_FEAT_FUA,
	};

	if (bdev_stable_writes(lower))
		limits.features |= BLK_FEAT_STABLE_WRITES;
	return blk_alloc_disk(&limits, NUMA_NO_NODE);
#else
	struct gendisk *disk = blk_alloc_disk(NUMA_NO_NODE);

	if (!disk)
		return ERR_PTR(-ENOMEM);
	blk_queue_logical_block_size(disk->queue, PAGE_SIZE);
	blk_queue_physical_block_size(disk->queue, PAGE_SIZE);
	blk_queue_dma_alignment(disk->queue, PAGE_SIZE - 1);
	blk_queue_write_cache(disk->queue, true, true);
	blk_queue_flag_set(QUEUE_FLAG_NONROT, disk->queue);
	if (bdev_stable_writes(lower))
		blk_queue_flag_set(QUEUE_FLAG_STABLE_WRITES, disk->queue);
	return disk;
#endif
}

#endif
