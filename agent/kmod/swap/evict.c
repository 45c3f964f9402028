// SPDX-License-Identifier: GPL-2.0-only
/*
 * Background work: demotion of a crowded window's pages to the buffer, writing the
 * buffer to the disk, and compaction when swap-ins have left the chunks full of holes.
 * It runs when memory is shortest, so it allocates nothing.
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

/* One bio for each run of neighbouring swap slots. Returns how many. */
static unsigned int evictor_make_bios(struct memlego_evictor *evictor,
				      const struct memlego_buffer_write *writes, unsigned int count)
{
	unsigned int i, nr_bios = 0;
	struct bio *bio = NULL;

	for (i = 0; i < count; i++) {
		if (!i || writes[i].slot != writes[i - 1].slot + 1) {
			bio = evictor->bios[nr_bios++];
			bio_init(bio, evictor->disk, &evictor->vecs[i], count - i,
				 REQ_OP_WRITE | REQ_SWAP);
			bio->bi_iter.bi_sector = (sector_t)writes[i].slot << PAGE_SECTORS_SHIFT;
			bio->bi_end_io = evictor_end_io;
			bio->bi_private = evictor;
		}
		__bio_add_page(bio, writes[i].from->page, PAGE_SIZE, 0);
	}
	return nr_bios;
}

static bool evictor_write_batch(struct memlego_evictor *evictor)
{
	struct memlego_buffer *buffer = &evictor->store->buffer;
	unsigned int i, count = memlego_buffer_begin_batch(buffer);
	unsigned int nr_bios = evictor_make_bios(evictor, buffer->writes, count);
	bool has_failed = false;
	struct blk_plug plug;

	atomic_set(&evictor->in_flight, nr_bios);
	reinit_completion(&evictor->done);
	blk_start_plug(&plug);
	for (i = 0; i < nr_bios; i++)
		submit_bio(evictor->bios[i]);
	blk_finish_plug(&plug);
	if (nr_bios)
		wait_for_completion_io(&evictor->done);

	for (i = 0; i < nr_bios; i++) {
		if (evictor->bios[i]->bi_status)
			has_failed = true;
		bio_uninit(evictor->bios[i]);
	}
	memlego_buffer_end_batch(buffer, has_failed);
	return !has_failed;
}

/* One batch at a time, so that compaction gets its turn. */
static void evictor_demote(struct work_struct *work)
{
	struct memlego_evictor *evictor =
		container_of(work, struct memlego_evictor, demote);
	struct memlego_store *store = evictor->store;
	/* First, so that the window shrinks however much is written through. */
	unsigned int demoted = memlego_store_demote(store, MEMLEGO_BATCH_LEAST);

	if (!memlego_buffer_has_batch(&store->buffer)) {
		if (demoted)
			memlego_evictor_wake(evictor);
		return;
	}
	if (evictor_write_batch(evictor)) {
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

static void evictor_free_bios(struct memlego_evictor *evictor)
{
	unsigned int i;

	for (i = 0; i < MEMLEGO_BATCH_MOST; i++)
		kfree(evictor->bios[i]);
}

int memlego_evictor_start(struct memlego_evictor *evictor,
			  struct memlego_store *store, struct block_device *disk)
{
	unsigned int i;

	for (i = 0; i < MEMLEGO_BATCH_MOST; i++) {
		evictor->bios[i] = kmalloc(sizeof(struct bio), GFP_KERNEL);
		if (!evictor->bios[i])
			goto free_bios;
	}
	evictor->queue = alloc_ordered_workqueue("memlego-evict",
						 WQ_MEM_RECLAIM | WQ_FREEZABLE);
	if (!evictor->queue)
		goto free_bios;

	evictor->store = store;
	evictor->disk = disk;
	init_completion(&evictor->done);
	INIT_WORK(&evictor->demote, evictor_demote);
	INIT_DELAYED_WORK(&evictor->maintain, evictor_maintain);
	queue_delayed_work(evictor->queue, &evictor->maintain, MAINTAIN_PERIOD);
	return 0;

free_bios:
	evictor_free_bios(evictor);
	return -ENOMEM;
}

void memlego_evictor_stop(struct memlego_evictor *evictor)
{
	cancel_delayed_work_sync(&evictor->maintain);
	cancel_work_sync(&evictor->demote);
	destroy_workqueue(evictor->queue);
	evictor_free_bios(evictor);
}
