// SPDX-License-Identifier: GPL-2.0-only
/*
 * Features of the kernel, for Kbuild to turn into features.h. Vendors backport them, so a
 * version number would not tell. The comments say which release of mainline brought each.
 */

#include <linux/blk-mq.h>
#include <linux/blkdev.h>
#include <linux/hrtimer.h>
#include <linux/mm.h>
#include <linux/netdevice.h>
#include <linux/suspend.h>

#define PROBE(...) \
	static void __maybe_unused __UNIQUE_ID(probe)(struct bio *bio, struct request *request, \
						      struct block_device *bdev, struct gendisk *disk) \
	{ \
		__VA_ARGS__; \
	}

#line 1 "HAVE_BDEV_NR_SECTORS"	/* 5.11 */
PROBE(bdev_nr_sectors(bdev))
#line 1 "HAVE_BI_BDEV"	/* 5.12 */
PROBE(bio->bi_bdev = bdev)
#line 1 "HAVE_APPEND_ONE_BIO"	/* 5.13 */
PROBE(blk_rq_append_bio(request, bio))
#line 1 "HAVE_BUDGET_TOKENS"	/* 5.13 */
PROBE(request->q->mq_ops->put_budget(request->q, 0))
#line 1 "HAVE_ALLOC_DISK_BY_NODE"	/* 5.14, to 6.8 */
PROBE(disk = blk_alloc_disk(NUMA_NO_NODE))
#line 1 "HAVE_CLEANUP_DISK"	/* 5.14, to 5.19 */
PROBE(blk_cleanup_disk(disk))
#line 1 "HAVE_DISK_LIVE"	/* 5.15 */
PROBE(disk_live(disk))
#line 1 "HAVE_ADD_DISK_RESULT"	/* 5.15 */
PROBE(disk->flags = device_add_disk(NULL, disk, NULL))
#line 1 "HAVE_VOID_SUBMIT_BIO"	/* 5.16 */
PROBE(void (*submit)(struct bio *) = disk->fops->submit_bio; submit(bio))
#line 1 "HAVE_NO_PART"	/* 5.17 */
PROBE(disk->flags = GENHD_FL_NO_PART)
#line 1 "HAVE_QUEUE_RQS"	/* 5.17 */
PROBE(request->q->mq_ops->queue_rqs(NULL))
#line 1 "HAVE_BIO_INIT_WITH_BDEV"	/* 5.18 */
PROBE(bio_init(bio, bdev, NULL, 0, 0))
#line 1 "HAVE_BDEV_STABLE_WRITES"	/* 5.19 */
PROBE(bdev_stable_writes(bdev))
#line 1 "HAVE_ENUM_REQ_OP"	/* 6.0 */
PROBE(bio->bi_opf = (__force enum req_op)0)
#line 1 "HAVE_SLEEP_FLAGS"	/* 6.1 */
PROBE(unlock_system_sleep(0))
#line 1 "HAVE_NAPI_ADD_WITHOUT_WEIGHT"	/* 6.1 */
PROBE(netif_napi_add(NULL, NULL, NULL))
#line 1 "HAVE_RW_PAGE"	/* to 6.2 */
PROBE(disk->fops->rw_page(bdev, 0, NULL, 0))
#line 1 "HAVE_VM_FLAGS_SET"	/* 6.3 */
PROBE(vm_flags_set(NULL, 0))
#line 1 "HAVE_GSO_HEADER"	/* 6.5 */
#if !__has_include(<net/gso.h>)
#error
#endif
#line 1 "HAVE_INTEGRITY_HEADER"	/* 5.16 */
#if !__has_include(<linux/blk-integrity.h>)
#error
#endif
#line 1 "HAVE_OPEN_GENDISK"	/* 6.5 */
PROBE(disk->fops->open(disk, 0))
#line 1 "HAVE_HOLDER_OPS"	/* 6.5, to 6.7 */
PROBE(blkdev_get_by_dev(0, 0, NULL, NULL))
#line 1 "HAVE_BDEV_HANDLE"	/* 6.7, to 6.8 */
PROBE(bdev_open_by_dev(0, 0, NULL, NULL))
#line 1 "HAVE_BDEV_FILE"	/* 6.9 */
PROBE(bdev_file_open_by_dev(0, 0, NULL, NULL))
#line 1 "HAVE_ALLOC_DISK_WITH_LIMITS"	/* 6.9 */
PROBE(disk = blk_alloc_disk(NULL, NUMA_NO_NODE))
#line 1 "HAVE_ALLOC_NETDEV_DUMMY"	/* 6.10 */
PROBE(alloc_netdev_dummy(0))
#line 1 "HAVE_QUEUE_FEATURES"	/* 6.11 */
PROBE(request->q->limits.features = BLK_FEAT_SYNCHRONOUS)
#line 1 "HAVE_HRTIMER_SETUP"	/* 6.13 */
PROBE(hrtimer_setup(NULL, NULL, 0, 0))
#line 1 "HAVE_FREEZE_FLAGS"	/* 6.14 */
PROBE(blk_mq_unfreeze_queue(request->q, 0))

/* This one fails, unless the compiler has not come this far or has been silenced. */
#line 1 "HAVE_BROKEN_PROBES"
PROBE(no_such_function())
