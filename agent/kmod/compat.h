/* SPDX-License-Identifier: GPL-2.0-only */
/* What differs between the supported kernels, 6.1 and 6.12. */
#ifndef MEMLEGO_COMPAT_H
#define MEMLEGO_COMPAT_H

#include <linux/blkdev.h>
#include <linux/file.h>
#include <linux/mm.h>
#include <linux/netdevice.h>
#include <linux/version.h>

#if LINUX_VERSION_CODE >= KERNEL_VERSION(6, 4, 10)
#include <net/gso.h>
#endif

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

/* A hold on a block device: exclusive by _get, or only to keep it there by _share. */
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

static inline int memlego_claim_share(struct memlego_claim *claim, dev_t dev)
{
	claim->file = bdev_file_open_by_dev(dev, BLK_OPEN_READ, NULL, NULL);
	if (IS_ERR(claim->file))
		return PTR_ERR(claim->file);
	claim->bdev = file_bdev(claim->file);
	return 0;
}

static inline void memlego_claim_unshare(struct memlego_claim *claim)
{
	fput(claim->file);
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

static inline int memlego_claim_share(struct memlego_claim *claim, dev_t dev)
{
	claim->bdev = blkdev_get_by_dev(dev, FMODE_READ, NULL);
	return PTR_ERR_OR_ZERO(claim->bdev);
}

static inline void memlego_claim_unshare(struct memlego_claim *claim)
{
	blkdev_put(claim->bdev, FMODE_READ);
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

static inline void memlego_vm_flags_set(struct vm_area_struct *vma, unsigned long flags)
{
#if LINUX_VERSION_CODE >= KERNEL_VERSION(6, 3, 0)
	vm_flags_set(vma, flags);
#else
	vma->vm_flags |= flags;
#endif
}

static inline void memlego_vm_flags_clear(struct vm_area_struct *vma, unsigned long flags)
{
#if LINUX_VERSION_CODE >= KERNEL_VERSION(6, 3, 0)
	vm_flags_clear(vma, flags);
#else
	vma->vm_flags &= ~flags;
#endif
}

/* NAPI needs a device, which nobody has to see. */
static inline struct net_device *memlego_alloc_dummy_netdev(void)
{
#if LINUX_VERSION_CODE >= KERNEL_VERSION(6, 10, 0)
	return alloc_netdev_dummy(0);
#else
	struct net_device *dev = kzalloc(sizeof(*dev), GFP_KERNEL);

	if (dev)
		init_dummy_netdev(dev);
	return dev;
#endif
}

static inline void memlego_free_dummy_netdev(struct net_device *dev)
{
#if LINUX_VERSION_CODE >= KERNEL_VERSION(6, 10, 0)
	free_netdev(dev);
#else
	kfree(dev);
#endif
}

static inline bool memlego_has_tc_egress(const struct net_device *dev)
{
#if defined(CONFIG_NET_XGRESS)
	return rcu_access_pointer(dev->tcx_egress);
#elif defined(CONFIG_NET_CLS_ACT)
	return rcu_access_pointer(dev->miniq_egress);
#else
	return false;
#endif
}

#endif
