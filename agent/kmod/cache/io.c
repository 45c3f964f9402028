// SPDX-License-Identifier: GPL-2.0-only
/*
 * A cached disk's requests, on their way to its driver.
 *
 * A write makes the index forget its blocks, and goes on unchanged. A read that
 * misses may become a fill, which is stored unless some write to its blocks was with
 * the driver at any time while it was. A fill reads into pages of its own, since a
 * program could change a direct read's and so forge what others read later.
 */

#include <linux/blk-crypto.h>
#include <linux/blk-integrity.h>
#include <linux/highmem.h>
#include <linux/percpu.h>
#include <linux/slab.h>

#include "disk.h"
#include "index.h"

#define MAX_BYTES	SZ_64K
#define MAX_TIMED	SZ_16K
/* Beyond this, a discard is cheaper to answer by forgetting the whole disk. */
#define MAX_INVALIDATED	(SZ_32M >> PAGE_SHIFT)
/* One in this many reads is timed: from the cache, from the disk, and of each in bypass. */
#define HIT_INTERVAL	16
#define DISK_INTERVAL	1024
#define BYPASS_INTERVAL	64

struct fill {
	struct memlego_range in_flight;
	struct memlego_cached_disk *disk;
	enum memlego_admission admission;
	bool is_stale;
	u64 began_ns;
	struct bio_list readers;
	struct page *pages;
	unsigned int order;
	struct bio bio;
	struct bio_vec vec;
};

/* A place in a chain of bios. */
struct cursor {
	struct bio *bio;
	struct bvec_iter iter;
};

struct counts {
	u64 hits, misses, bypassed;
};

static DEFINE_PER_CPU(struct counts, counts);

static struct memlego_cached_disk *disk_of(struct request *request)
{
	return container_of(request->q->mq_ops, struct memlego_cached_disk, ops);
}

static struct memlego_range blocks_of(struct request *request)
{
	u64 byte = (u64)blk_rq_pos(request) << SECTOR_SHIFT;

	/* A discard's bios may lie anywhere. */
	if (blk_rq_is_passthrough(request) ||
	    (req_op(request) == REQ_OP_DISCARD && request->bio != request->biotail))
		return (struct memlego_range){ .end = U64_MAX };
	return (struct memlego_range){
		.first = byte >> PAGE_SHIFT,
		.end = DIV_ROUND_UP_ULL(byte + blk_rq_bytes(request), PAGE_SIZE),
	};
}

static bool overlap(const struct memlego_range *one, const struct memlego_range *other)
{
	return one->first < other->end && other->first < one->end;
}

static void copy_out(struct cursor *to, const void *from, unsigned int bytes)
{
	while (bytes) {
		struct bio_vec vec;

		while (!to->iter.bi_size) {
			to->bio = to->bio->bi_next;
			to->iter = to->bio->bi_iter;
		}
		vec = bio_iter_iovec(to->bio, to->iter);
		vec.bv_len = min(vec.bv_len, bytes);
		memcpy_to_bvec(&vec, from);
		bio_advance_iter_single(to->bio, &to->iter, vec.bv_len);
		from += vec.bv_len;
		bytes -= vec.bv_len;
	}
}

/* Returns the first block that is missing, if any is. Only checked bytes reach the reader. */
static u64 serve(struct memlego_cached_disk *disk, struct request *request,
		 const struct memlego_range *blocks)
{
	struct memlego_block block = { READ_ONCE(disk->owner), blocks->first };
	struct cursor to = { request->bio, request->bio->bi_iter };
	void *staging = get_cpu_ptr(disk->staging);

	for (; block.number < blocks->end && memlego_index_read(block, staging); block.number++)
		copy_out(&to, staging, PAGE_SIZE);
	put_cpu_ptr(disk->staging);
	return block.number;
}

static void fill_done(struct bio *bio)
{
	struct fill *fill = container_of(bio, struct fill, bio);
	struct cursor to = { fill->readers.head, fill->readers.head->bi_iter };
	unsigned int bytes = (fill->in_flight.end - fill->in_flight.first) << PAGE_SHIFT;
	struct memlego_cached_disk *disk = fill->disk;
	void *data = page_address(fill->pages);
	unsigned long flags;
	struct bio *reader;
	unsigned int i;

	spin_lock_irqsave(&disk->lock, flags);
	list_del(&fill->in_flight.link);
	if (!bio->bi_status && bytes <= MAX_TIMED)
		memlego_latency_add_disk(&disk->latency, ktime_get_ns() - fill->began_ns);
	for (i = 0; i < bytes >> PAGE_SHIFT && !bio->bi_status && !fill->is_stale; i++)
		memlego_index_store((struct memlego_block){ disk->owner, fill->in_flight.first + i },
				    data + i * PAGE_SIZE, fill->admission);
	spin_unlock_irqrestore(&disk->lock, flags);

	if (!bio->bi_status)
		copy_out(&to, data, bytes);
	while ((reader = bio_list_pop(&fill->readers))) {
		reader->bi_status = reader->bi_status ?: bio->bi_status;
		bio_advance(reader, reader->bi_iter.bi_size);
		bio_endio(reader);
	}
	__free_pages(fill->pages, fill->order);
	bio_uninit(bio);
	kfree(fill);
}

/* Without the memory for it, the request stays an ordinary one. */
static void begin_fill(struct memlego_cached_disk *disk, struct request *request,
		       const struct memlego_range *blocks, enum memlego_admission admission)
{
	unsigned int bytes = blk_rq_bytes(request);
	struct memlego_range *write;
	unsigned long flags;
	struct fill *fill;

	if (bytes > queue_max_segment_size(request->q) || request->cmd_flags & REQ_POLLED)
		return;
	fill = kzalloc(sizeof(*fill), GFP_NOWAIT | __GFP_NOWARN);
	if (!fill)
		return;
	fill->order = get_order(bytes);
	fill->pages = alloc_pages(GFP_NOWAIT | __GFP_NOWARN, fill->order);
	if (!fill->pages) {
		kfree(fill);
		return;
	}
	fill->in_flight = *blocks;
	fill->disk = disk;
	fill->admission = admission;
	fill->began_ns = ktime_get_ns();
	bio_init(&fill->bio, NULL, &fill->vec, 1, REQ_OP_READ);
	fill->bio.bi_iter.bi_sector = blk_rq_pos(request);
	fill->bio.bi_end_io = fill_done;
	__bio_add_page(&fill->bio, fill->pages, bytes, 0);

	spin_lock_irqsave(&disk->lock, flags);
	fill->is_stale = disk->has_lost_track;
	list_for_each_entry(write, &disk->writes, link)
		fill->is_stale |= overlap(write, blocks);
	list_add(&fill->in_flight.link, &disk->fills);
	spin_unlock_irqrestore(&disk->lock, flags);

	/* The driver may hand it back to the queue for later. */
	request->cmd_flags |= REQ_NOMERGE;
	blk_steal_bios(&fill->readers, request);
	WARN_ON_ONCE(blk_rq_append_bio(request, &fill->bio));
}

static bool is_cacheable(struct request *request)
{
	u64 byte = (u64)blk_rq_pos(request) << SECTOR_SHIFT;

	return blk_rq_bytes(request) && blk_rq_bytes(request) <= MAX_BYTES &&
	       PAGE_ALIGNED(byte | blk_rq_bytes(request)) && !blk_integrity_rq(request) &&
	       !bio_has_crypt_ctx(request->bio);
}

static bool follow_streams(struct memlego_cached_disk *disk, struct request *request)
{
	unsigned long flags;
	bool is_stream;

	spin_lock_irqsave(&disk->lock, flags);
	is_stream = memlego_is_stream(&disk->streams, (u64)blk_rq_pos(request) << SECTOR_SHIFT,
				      blk_rq_bytes(request));
	spin_unlock_irqrestore(&disk->lock, flags);
	return is_stream;
}

static void miss(struct memlego_cached_disk *disk, struct request *request,
		 const struct memlego_range *blocks, u64 number)
{
	struct memlego_block block = { READ_ONCE(disk->owner), number };
	enum memlego_admission admission;

	if (follow_streams(disk, request)) {
		this_cpu_inc(counts.bypassed);
		return;
	}
	this_cpu_inc(counts.misses);
	admission = memlego_index_admit(block);
	if (admission != MEMLEGO_REJECT)
		begin_fill(disk, request, blocks, admission);
}

/* Returns whether the request has all of its data. */
static bool try_read(struct memlego_cached_disk *disk, struct request *request)
{
	unsigned int turn = data_race(disk->turn++);
	struct memlego_range blocks = blocks_of(request);
	bool is_bypassing = READ_ONCE(disk->latency.is_bypassing);
	u64 began_ns = 0, missing;
	unsigned long flags;

	if (!is_cacheable(request) || (is_bypassing && turn % BYPASS_INTERVAL > 1)) {
		/* A large read may be split, and its small end is no random read. */
		follow_streams(disk, request);
		this_cpu_inc(counts.bypassed);
		return false;
	}
	if (turn % (is_bypassing ? BYPASS_INTERVAL : DISK_INTERVAL) == 1) {
		this_cpu_inc(counts.bypassed);
		begin_fill(disk, request, &blocks, MEMLEGO_ADMIT_IF_ROOM);
		return false;
	}
	if (!(turn % HIT_INTERVAL) && blk_rq_bytes(request) <= MAX_TIMED)
		began_ns = ktime_get_ns();
	missing = serve(disk, request, &blocks);
	/* In bypass a miss votes too, or an emptied cache would never come back. */
	if (began_ns && (missing == blocks.end || is_bypassing)) {
		spin_lock_irqsave(&disk->lock, flags);
		memlego_latency_add_hit(&disk->latency, ktime_get_ns() - began_ns);
		spin_unlock_irqrestore(&disk->lock, flags);
	}
	if (missing < blocks.end) {
		miss(disk, request, &blocks, missing);
		return false;
	}
	this_cpu_inc(counts.hits);
	return true;
}

static struct memlego_write *write_of(struct memlego_cached_disk *disk, struct request *request)
{
	unsigned int index = request->mq_hctx->queue_num * request->q->tag_set->queue_depth +
			     request->tag;

	return index < disk->nr_tags ? &disk->by_tag[index] : NULL;
}

static void invalidate(struct memlego_cached_disk *disk, u64 byte, u64 bytes)
{
	u64 first = byte >> PAGE_SHIFT, count = DIV_ROUND_UP_ULL(byte + bytes, PAGE_SIZE) - first;

	if (count > MAX_INVALIDATED)
		WRITE_ONCE(disk->owner, memlego_index_new_owner());
	else
		memlego_index_invalidate((struct memlego_block){ disk->owner, first }, count);
}

static void begin_write(struct memlego_cached_disk *disk, struct request *request)
{
	struct memlego_write *write = write_of(disk, request);
	struct memlego_range blocks = blocks_of(request);
	unsigned long flags;
	struct fill *fill;
	struct bio *bio;

	spin_lock_irqsave(&disk->lock, flags);
	list_for_each_entry(fill, &disk->fills, in_flight.link)
		fill->is_stale |= overlap(&fill->in_flight, &blocks);
	if (write) {
		/* One that was polled for, or timed out, has ended unseen. */
		if (write->request)
			list_del(&write->in_flight.link);
		*write = (struct memlego_write){ blocks, request };
		list_add(&write->in_flight.link, &disk->writes);
	} else {
		disk->has_lost_track = true;
	}
	if (blk_rq_is_passthrough(request)) {
		invalidate(disk, 0, S64_MAX);
	} else if (req_op(request) == REQ_OP_DISCARD) {
		__rq_for_each_bio(bio, request)
			invalidate(disk, (u64)bio->bi_iter.bi_sector << SECTOR_SHIFT, bio->bi_iter.bi_size);
	} else {
		invalidate(disk, (u64)blk_rq_pos(request) << SECTOR_SHIFT, blk_rq_bytes(request));
	}
	spin_unlock_irqrestore(&disk->lock, flags);
}

static void end_write(struct memlego_cached_disk *disk, struct request *request)
{
	struct memlego_write *write = write_of(disk, request);
	unsigned long flags;

	spin_lock_irqsave(&disk->lock, flags);
	if (write && write->request == request) {
		list_del(&write->in_flight.link);
		write->request = NULL;
	}
	spin_unlock_irqrestore(&disk->lock, flags);
}

blk_status_t memlego_cache_queue_rq(struct blk_mq_hw_ctx *hctx,
				    const struct blk_mq_queue_data *data)
{
	struct request *request = data->rq;
	struct memlego_cached_disk *disk = disk_of(request);
	const struct blk_mq_ops *driver = disk->driver;
	bool is_write = op_is_write(req_op(request));
	blk_status_t status;

	if (is_write)
		begin_write(disk, request);
	/* One that comes again is a fill already, or has been prepared by the driver. */
	else if (req_op(request) == REQ_OP_READ && !(request->rq_flags & RQF_DONTPREP) &&
		 request->bio && request->bio->bi_end_io != fill_done && try_read(disk, request))
		goto served;

	status = driver->queue_rq(hctx, data);
	if (is_write && status != BLK_STS_OK)
		end_write(disk, request);
	return status;

served:
	if (driver->put_budget)
		driver->put_budget(hctx->queue, driver->get_rq_budget_token(request));
	/* The driver has been waiting for the last of a batch, to tell its device. */
	if (data->last && driver->commit_rqs)
		driver->commit_rqs(hctx);
	blk_mq_end_request(request, BLK_STS_OK);
	return BLK_STS_OK;
}

void memlego_cache_complete(struct request *request)
{
	struct memlego_cached_disk *disk = disk_of(request);

	if (op_is_write(req_op(request)))
		end_write(disk, request);
	disk->driver->complete(request);
}

void memlego_cache_get_counts(struct memlego_cache_state *state)
{
	int cpu;

	for_each_possible_cpu(cpu) {
		state->hits += per_cpu(counts.hits, cpu);
		state->misses += per_cpu(counts.misses, cpu);
		state->bypassed += per_cpu(counts.bypassed, cpu);
	}
}
