/* SPDX-License-Identifier: GPL-2.0-only */
/* The four ways in which kernels open a block device. */
#ifndef MEMLEGO_COMPAT_CLAIM_H
#define MEMLEGO_COMPAT_CLAIM_H

#include <linux/blkdev.h>
#include <linux/file.h>

#include "kernel.h"

struct memlego_claim {
	struct block_device *bdev;
	void *handle;
	void *holder;		/* NULL unless it is exclusive */
};

/* One that is not exclusive only keeps the device there. */
static inline int memlego_claim_get(struct memlego_claim *claim, dev_t dev, bool is_exclusive)
{
	void *holder = claim->holder = is_exclusive ? claim : NULL;

#if defined(HAVE_BDEV_FILE)
	claim->handle = bdev_file_open_by_dev(dev, BLK_OPEN_READ | (holder ? BLK_OPEN_WRITE : 0),
					      holder, NULL);
	claim->bdev = IS_ERR(claim->handle) ? claim->handle : file_bdev(claim->handle);
#elif defined(HAVE_BDEV_HANDLE)
	claim->handle = bdev_open_by_dev(dev, BLK_OPEN_READ | (holder ? BLK_OPEN_WRITE : 0),
					 holder, NULL);
	claim->bdev = IS_ERR(claim->handle) ? claim->handle :
					      ((struct bdev_handle *)claim->handle)->bdev;
#elif defined(HAVE_HOLDER_OPS)
	claim->bdev = blkdev_get_by_dev(dev, BLK_OPEN_READ | (holder ? BLK_OPEN_WRITE : 0),
					holder, NULL);
#else
	claim->bdev = blkdev_get_by_dev(dev, FMODE_READ | (holder ? FMODE_WRITE | FMODE_EXCL : 0),
					holder);
#endif
	return PTR_ERR_OR_ZERO(claim->bdev);
}

static inline void memlego_claim_put(struct memlego_claim *claim)
{
#if defined(HAVE_BDEV_FILE)
	bdev_fput(claim->handle);
#elif defined(HAVE_BDEV_HANDLE)
	bdev_release(claim->handle);
#elif defined(HAVE_HOLDER_OPS)
	blkdev_put(claim->bdev, claim->holder);
#else
	blkdev_put(claim->bdev, FMODE_READ | (claim->holder ? FMODE_WRITE | FMODE_EXCL : 0));
#endif
}

#endif
