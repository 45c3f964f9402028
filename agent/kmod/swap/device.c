// SPDX-License-Identifier: GPL-2.0-only
/*
 * /dev/memlego-swap: the swap disk, with the window as a write-back tier in
 * front. It has the disk's size and layout, so any page that the store does
 * not take is simply passed down.
 */

#include <linux/bio.h>
#include <linux/module.h>
#include <linux/pagemap.h>
#include <linux/slab.h>

#include "compat/disk.h"
#include "device.h"

static u32 sector_slot(sector_t sector)
{
	return sector >> PAGE_SECTORS_SHIFT;
}

static void swap_pass_down(struct memlego_swap *swap, struct bio *bio)
{
	bio_set_dev(bio, swap->lower.bdev);
	submit_bio_noacct(bio);
}

static void swap_pass_down_page(struct memlego_swap *swap, struct bio *bio, u32 slot)
{
	if (bio_sectors(bio) > PAGE_SECTORS) {
		/* The rest comes back here: it may be in the window. */
		struct bio *first = bio_split(bio, PAGE_SECTORS, GFP_NOIO, &swap->splits);

		bio_chain(first, bio);
		submit_bio_noacct(bio);
		bio = first;
	}
	if (op_is_write(bio_op(bio))) {
		memlego_buffer_wait_for_write(&swap->store.buffer, slot);
		if (bio->bi_opf & REQ_SWAP)
			atomic64_inc(&swap->store.written_through_pages);
	} else {
		memlego_readahead_note_miss(&swap->readahead, slot);
	}
	swap_pass_down(swap, bio);
}

/* mkswap's header and a hibernation image are not swap, and must reach the disk. */
static bool swap_write(struct memlego_swap *swap, u32 slot, struct page *page, bool is_swap)
{
	while (!memlego_store_write(&swap->store, slot, page, is_swap))
		if (!is_swap || !memlego_buffer_wait_for_room(&swap->store.buffer))
			return false;
	return true;
}

static void swap_submit_bio(struct bio *bio)
{
	struct memlego_swap *swap = memlego_disk_of_bio(bio)->private_data;

	if (!bio_sectors(bio)) {
		swap_pass_down(swap, bio);	/* a flush */
		return;
	}

	do {
		struct bio_vec vec = bio_iovec(bio);
		u32 slot = sector_slot(bio->bi_iter.bi_sector);
		bool done;

		if (vec.bv_len != PAGE_SIZE ||
		    (bio->bi_iter.bi_sector & (PAGE_SECTORS - 1))) {
			bio_io_error(bio);
			return;
		}
		if (op_is_write(bio_op(bio)))
			done = swap_write(swap, slot, vec.bv_page, bio->bi_opf & REQ_SWAP);
		else
			done = memlego_store_read(&swap->store, slot, vec.bv_page);
		if (!done) {
			swap_pass_down_page(swap, bio, slot);
			return;
		}
		bio_advance(bio, PAGE_SIZE);
	} while (bio_sectors(bio));
	bio_endio(bio);
}

#ifndef HAVE_VOID_SUBMIT_BIO
static blk_qc_t swap_submit_bio_for_cookie(struct bio *bio)
{
	swap_submit_bio(bio);
	return BLK_QC_T_NONE;
}

#define swap_submit_bio swap_submit_bio_for_cookie
#endif

#ifdef HAVE_RW_PAGE
/* After an error here the caller tries again with a bio. */
static int swap_rw_page(struct block_device *bdev, sector_t sector,
			struct page *page, memlego_req_op op)
{
	struct memlego_swap *swap = bdev->bd_disk->private_data;
	u32 slot = sector_slot(sector);

	if (PageTransHuge(page) || sector >= bdev_nr_sectors(bdev))
		return -EOPNOTSUPP;
	if (op_is_write(op) ?
	    !memlego_store_write(&swap->store, slot, page, PageSwapCache(page)) :
	    !memlego_store_read(&swap->store, slot, page))
		return -EOPNOTSUPP;
	page_endio(page, op_is_write(op), 0);
	return 0;
}
#endif

static void swap_slot_free_notify(struct block_device *bdev, unsigned long slot)
{
	struct memlego_swap *swap = bdev->bd_disk->private_data;

	memlego_store_free(&swap->store, slot);
}

#ifdef HAVE_OPEN_GENDISK
static int swap_open(struct gendisk *disk, blk_mode_t mode)
{
#else
static int swap_open(struct block_device *bdev, fmode_t mode)
{
	struct gendisk *disk = bdev->bd_disk;
#endif
	struct memlego_swap *swap = disk->private_data;

	return atomic_inc_unless_negative(&swap->openers) ? 0 : -ENXIO;
}

#ifdef HAVE_OPEN_GENDISK
static void swap_release(struct gendisk *disk)
#else
static void swap_release(struct gendisk *disk, fmode_t mode)
#endif
{
	struct memlego_swap *swap = disk->private_data;

	atomic_dec(&swap->openers);
}

static const struct block_device_operations swap_fops = {
	.owner = THIS_MODULE,
	.open = swap_open,
	.release = swap_release,
	.submit_bio = swap_submit_bio,
#ifdef HAVE_RW_PAGE
	.rw_page = swap_rw_page,
#endif
	.swap_slot_free_notify = swap_slot_free_notify,
};

static void swap_wake_evictor(struct memlego_chunks *chunks)
{
	memlego_evictor_wake(&container_of(chunks, struct memlego_swap, store.chunks)->evictor);
}

/* The disk's MAJOR:MINOR, for the daemon to point /sys/power/resume at the right one. */
static ssize_t backing_dev_show(struct device *dev, struct device_attribute *attr, char *text)
{
	struct memlego_swap *swap = dev_to_disk(dev)->private_data;

	return print_dev_t(text, swap->lower.bdev->bd_dev);
}
static DEVICE_ATTR_RO(backing_dev);

static struct attribute *swap_attrs[] = { &dev_attr_backing_dev.attr, NULL };
ATTRIBUTE_GROUPS(swap);

static int swap_add_disk(struct memlego_swap *swap, u32 nr_slots)
{
	struct gendisk *disk = memlego_alloc_disk(swap->lower.bdev);
	int err;

	if (IS_ERR(disk))
		return PTR_ERR(disk);
	strscpy(disk->disk_name, MEMLEGO_SWAP_NAME, sizeof(disk->disk_name));
	disk->flags |= GENHD_FL_NO_PART;
	disk->fops = &swap_fops;
	disk->private_data = swap;
	set_capacity(disk, (sector_t)nr_slots << PAGE_SECTORS_SHIFT);
	swap->disk = disk;

	err = device_add_disk(NULL, disk, swap_groups);
	if (err)
		memlego_free_disk(disk);
	return err;
}

struct memlego_swap *memlego_swap_create(dev_t disk, void *window, unsigned int chunks)
{
	struct memlego_swap *swap;
	u32 nr_slots;
	int err;

	swap = kvzalloc(sizeof(*swap), GFP_KERNEL);
	if (!swap)
		return ERR_PTR(-ENOMEM);

	err = memlego_claim_get(&swap->lower, disk, true);
	if (err)
		goto free;
	/* A swap header counts its pages in 32 bits too. */
	nr_slots = min_t(sector_t, U32_MAX,
			 bdev_nr_sectors(swap->lower.bdev) >> PAGE_SECTORS_SHIFT);
	if (!nr_slots || bdev_read_only(swap->lower.bdev) ||
	    bdev_logical_block_size(swap->lower.bdev) > PAGE_SIZE) {
		err = -EINVAL;
		goto unclaim;
	}

	err = bioset_init(&swap->splits, BIO_POOL_SIZE, 0, 0);
	if (err)
		goto unclaim;
	err = memlego_store_init(&swap->store, window, chunks, nr_slots, swap_wake_evictor);
	if (err)
		goto exit_splits;
	err = memlego_readahead_init(&swap->readahead, &swap->store, swap->lower.bdev, nr_slots);
	if (err)
		goto exit_store;
	err = memlego_evictor_start(&swap->evictor, &swap->store, swap->lower.bdev);
	if (err)
		goto exit_readahead;
	err = swap_add_disk(swap, nr_slots);
	if (err)
		goto stop_evictor;
	return swap;

stop_evictor:
	memlego_evictor_stop(&swap->evictor);
exit_readahead:
	memlego_readahead_exit(&swap->readahead);
exit_store:
	memlego_store_exit(&swap->store);
exit_splits:
	bioset_exit(&swap->splits);
unclaim:
	memlego_claim_put(&swap->lower);
free:
	kvfree(swap);
	return ERR_PTR(err);
}

int memlego_swap_destroy(struct memlego_swap *swap)
{
	if (atomic_cmpxchg(&swap->openers, 0, -1))
		return -EBUSY;

	del_gendisk(swap->disk);
	memlego_free_disk(swap->disk);
	memlego_evictor_stop(&swap->evictor);
	memlego_readahead_exit(&swap->readahead);
	memlego_store_exit(&swap->store);
	bioset_exit(&swap->splits);
	memlego_claim_put(&swap->lower);
	kvfree(swap);
	return 0;
}
