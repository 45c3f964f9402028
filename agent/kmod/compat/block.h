/* SPDX-License-Identifier: GPL-2.0-only */
/* What differs in bios, requests and queues. Older kernels get the newer names. */
#ifndef MEMLEGO_COMPAT_BLOCK_H
#define MEMLEGO_COMPAT_BLOCK_H

#include <linux/blk-mq.h>
#include <linux/blkdev.h>

#include "kernel.h"

#ifdef HAVE_INTEGRITY_HEADER
#include <linux/blk-integrity.h>
#endif

#ifndef PAGE_SECTORS
#define PAGE_SECTORS_SHIFT	(PAGE_SHIFT - SECTOR_SHIFT)
#define PAGE_SECTORS		(1 << PAGE_SECTORS_SHIFT)
#endif

#ifndef REQ_POLLED
#define REQ_POLLED REQ_HIPRI
#endif

#ifndef HAVE_BDEV_NR_SECTORS
#define bdev_nr_sectors(bdev) (i_size_read((bdev)->bd_inode) >> SECTOR_SHIFT)
#endif

#ifndef HAVE_BDEV_STABLE_WRITES
#define bdev_stable_writes(bdev) blk_queue_stable_writes(bdev_get_queue(bdev))
#endif

#ifndef HAVE_DISK_LIVE
#define disk_live(disk) ((disk)->flags & GENHD_FL_UP)
#endif

#ifdef HAVE_BI_BDEV
#define memlego_disk_of_bio(bio) ((bio)->bi_bdev->bd_disk)
#else
#define memlego_disk_of_bio(bio) ((bio)->bi_disk)
#endif

#ifndef HAVE_BIO_INIT_WITH_BDEV
static inline void memlego_bio_init(struct bio *bio, struct block_device *bdev,
				    struct bio_vec *vecs, unsigned short count, unsigned int opf)
{
	bio_init(bio, vecs, count);
	if (bdev)
		bio_set_dev(bio, bdev);
	bio->bi_opf = opf;
}

#define bio_init memlego_bio_init
#endif

#ifndef HAVE_APPEND_ONE_BIO
#define blk_rq_append_bio(request, one) blk_rq_append_bio(request, &(struct bio *){ one })
#endif

#ifndef HAVE_FREEZE_FLAGS
#define blk_mq_freeze_queue(queue)		(blk_mq_freeze_queue(queue), 0)
#define blk_mq_unfreeze_queue(queue, flags)	((void)(flags), blk_mq_unfreeze_queue(queue))
#endif

/* What a driver such as SCSI has set aside for a request, and must have back. */
static inline int memlego_budget_of(const struct blk_mq_ops *driver, struct request *request)
{
#ifdef HAVE_BUDGET_TOKENS
	if (driver->get_rq_budget_token)
		return driver->get_rq_budget_token(request);
#endif
	return -1;
}

static inline void memlego_put_budget(const struct blk_mq_ops *driver,
				      struct request_queue *queue, int budget)
{
	if (!driver->put_budget)
		return;
#ifdef HAVE_BUDGET_TOKENS
	driver->put_budget(queue, budget);
#else
	driver->put_budget(queue);
#endif
}

#endif
