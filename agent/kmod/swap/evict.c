// SPDX-License-Identifier: GPL-2.0-only
/*
 * Background work: demotion to the disk, of the buffer's pages and of a crowded
 * window's, and compaction when swap-ins have left the chunks full of holes. It
 * runs when memory is shortest, so it allocates nothing.
 */

#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/bio.h>
#include <linux/slab.h>

#include "evict.h"

#define MAINTAIN_PERIOD HZ

static void evictor_end_io(struct bio *bio)
{
	struct memlego_evictor *evictor = bio->bi_private;

	if (atomic_dec_and_test(&evictor->in_flight))
		complete(&evictor->done);
}

static bool evictor_write_batch(struct memlego_evictor *evictor, unsigned int count)
{
	struct blk_plug plug;
	bool written = true;
	unsigned int i;

	atomic_set(&evictor->in_flight, count);
	reinit_completion(&evictor->done);

	blk_start_plug(&plug);
	for (i = 0; i < count; i++) {
		struct bio *bio = evictor->bios[i];

		bio_init(bio, evictor->disk, &evictor->vecs[i], 1, REQ_OP_WRITE | REQ_SWAP);
		bio->bi_iter.bi_sector = (sector_t)evictor->slots[i] << PAGE_SECTORS_SHIFT;
		bio->bi_end_io = evictor_end_io;
		bio->bi_private = evictor;
		__bio_add_page(bio, evictor->pages[i], PAGE_SIZE, 0);
		submit_bio(bio);
	}
	blk_finish_plug(&plug);
	wait_for_completion_io(&evictor->done);

	for (i = 0; i < count; i++) {
		if (evictor->bios[i]->bi_status)
			written = false;
		bio_uninit(evictor->bios[i]);
	}
	return written;
}

/* One batch at a time, so that compaction gets its turn. */
static void evictor_demote(struct work_struct *work)
{
	struct memlego_evictor *evictor =
		container_of(work, struct memlego_evictor, demote);
	unsigned int count;
	bool written;

	count = memlego_store_begin_demotion(evictor->store, evictor->slots,
					     evictor->pages, MEMLEGO_EVICT_BATCH);
	if (!count)
		return;
	written = evictor_write_batch(evictor, count);
	memlego_store_end_demotion(evictor->store, evictor->slots, count, written);
	if (written) {
		memlego_evictor_wake(evictor);
		return;
	}
	WRITE_ONCE(evictor->failed_writes, evictor->failed_writes + 1);
	pr_warn_ratelimited("cannot write to %pg; its pages stay in memory\n", evictor->disk);
}

static void evictor_maintain(struct work_struct *work)
{
	struct memlego_evictor *evictor =
		container_of(work, struct memlego_evictor, maintain.work);

	memlego_chunks_decay(&evictor->store->chunks);
	memlego_store_compact(evictor->store);
	/* This is also the retry after a disk error. */
	memlego_evictor_wake(evictor);
	queue_delayed_work(evictor->queue, &evictor->maintain, MAINTAIN_PERIOD);
}

void memlego_evictor_wake(struct memlego_evictor *evictor)
{
	queue_work(evictor->queue, &evictor->demote);
}

static void evictor_free_batch(struct memlego_evictor *evictor)
{
	unsigned int i;

	for (i = 0; i < MEMLEGO_EVICT_BATCH; i++) {
		if (evictor->pages[i])
			__free_page(evictor->pages[i]);
		kfree(evictor->bios[i]);
	}
}

int memlego_evictor_start(struct memlego_evictor *evictor,
			  struct memlego_store *store, struct block_device *disk)
{
	unsigned int i;

	for (i = 0; i < MEMLEGO_EVICT_BATCH; i++) {
		evictor->pages[i] = alloc_page(GFP_KERNEL);
		evictor->bios[i] = kmalloc(sizeof(struct bio), GFP_KERNEL);
		if (!evictor->pages[i] || !evictor->bios[i])
			goto free_batch;
	}
	evictor->queue = alloc_ordered_workqueue("memlego-evict",
						 WQ_MEM_RECLAIM | WQ_FREEZABLE);
	if (!evictor->queue)
		goto free_batch;

	evictor->store = store;
	evictor->disk = disk;
	init_completion(&evictor->done);
	INIT_WORK(&evictor->demote, evictor_demote);
	INIT_DELAYED_WORK(&evictor->maintain, evictor_maintain);
	queue_delayed_work(evictor->queue, &evictor->maintain, MAINTAIN_PERIOD);
	return 0;

free_batch:
	evictor_free_batch(evictor);
	return -ENOMEM;
}

void memlego_evictor_stop(struct memlego_evictor *evictor)
{
	cancel_delayed_work_sync(&evictor->maintain);
	cancel_work_sync(&evictor->demote);
	destroy_workqueue(evictor->queue);
	evictor_free_batch(evictor);
}
