// SPDX-License-Identifier: GPL-2.0-only
/*
 * A cached disk's requests, on their way to its driver. A write makes both levels of
 * the cache forget its blocks, and goes on unchanged.
 */

#include <linux/blk-crypto.h>
#include <linux/percpu.h>

#include "disk.h"
#include "remote.h"

/* Beyond this, a discard is cheaper to answer by forgetting the whole disk. */
#define MAX_INVALIDATED	(SZ_32M >> PAGE_SHIFT)
/* One in this many reads is timed: from the cache, from the disk, and of each in bypass. */
#define HIT_INTERVAL	16
#define DISK_INTERVAL	1024
#define BYPASS_INTERVAL	64
/* While the remote cache is in use, timing the disk takes one part in this many of the time. */
#define DISK_TIME_PART	64

enum route {
	TO_DRIVER,
	SERVED,		/* the request has all of its data */
	TO_REMOTE,	/* the request is no longer the caller's */
};

struct counts {
	u64 hits, misses, bypassed, remote_bypassed;
};

static DEFINE_PER_CPU(struct counts, counts);

static struct memlego_cached_disk *disk_of(struct request *request)
{
	return container_of(request->q->mq_ops, struct memlego_cached_disk, ops);
}

u64 memlego_cache_new_owner(void)
{
	static atomic64_t last;

	return atomic64_inc_return(&last);
}

/* Returns the first block that is missing, if any is. Only checked bytes reach the reader. */
static u64 serve(struct memlego_cached_disk *disk, struct request *request,
		 const struct memlego_range *blocks)
{
	struct memlego_block block = { READ_ONCE(disk->owner), blocks->first };
	struct memlego_cursor to = memlego_start_of(request->bio);
	void *staging = get_cpu_ptr(disk->staging);

	for (; block.number < blocks->end && memlego_index_read(block, staging); block.number++)
		memlego_copy_out(&to, staging, PAGE_SIZE);
	put_cpu_ptr(disk->staging);
	return block.number;
}

static bool is_cacheable(struct request *request)
{
	u64 byte = (u64)blk_rq_pos(request) << SECTOR_SHIFT;

	return blk_rq_bytes(request) && blk_rq_bytes(request) <= MEMLEGO_MAX_READ &&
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

/* A disk that was slow when it was last read may be quick by now. */
static bool is_disk_due(struct memlego_cached_disk *disk, u64 disk_ns)
{
	u64 now_ns = ktime_get_ns();

	if (now_ns < READ_ONCE(disk->read_at_ns) + DISK_TIME_PART * disk_ns)
		return false;
	WRITE_ONCE(disk->read_at_ns, now_ns);
	return disk_ns;
}

/*
 * Each read takes the way that has lately been quicker. So a disk with a limit on its
 * IOPS gets what it can do at once, and the remote cache gets the rest. One quick read
 * is enough to go back to such a disk, as it saves up only a little of its allowance.
 */
static enum route miss_with_remote(struct memlego_cached_disk *disk, struct request *request,
				   enum memlego_admission admission)
{
	u64 disk_ns = READ_ONCE(disk->latency.disk_ns);
	bool is_slower = memlego_remote_is_slower(disk_ns);

	if (is_slower || memlego_remote_is_slower(READ_ONCE(disk->latency.last_disk_ns)))
		this_cpu_inc(counts.remote_bypassed);
	else if (!is_disk_due(disk, disk_ns) && memlego_fill_from_remote(disk, request, admission))
		return TO_REMOTE;
	memlego_remote_probe();
	memlego_fill_from_disk(disk, request, admission, !is_slower);
	return TO_DRIVER;
}

static enum route miss(struct memlego_cached_disk *disk, struct request *request, u64 number)
{
	struct memlego_block block = { READ_ONCE(disk->owner), number };
	enum memlego_admission admission;

	if (follow_streams(disk, request)) {
		this_cpu_inc(counts.bypassed);
		return TO_DRIVER;
	}
	this_cpu_inc(counts.misses);
	admission = memlego_index_admit(block);
	if (memlego_remote_is_open())
		return miss_with_remote(disk, request, admission);
	if (admission != MEMLEGO_REJECT)
		memlego_fill_from_disk(disk, request, admission, false);
	return TO_DRIVER;
}

static enum route route_read(struct memlego_cached_disk *disk, struct request *request)
{
	unsigned int turn = this_cpu_inc_return(*disk->turns);
	struct memlego_range blocks = memlego_blocks_of(request);
	bool is_bypassing = READ_ONCE(disk->latency.is_bypassing);
	u64 began_ns = 0, missing;
	unsigned long flags;

	if (!is_cacheable(request) || (is_bypassing && turn % BYPASS_INTERVAL > 1)) {
		/* A large read may be split, and its small end is no random read. */
		follow_streams(disk, request);
		this_cpu_inc(counts.bypassed);
		return TO_DRIVER;
	}
	if (turn % (is_bypassing ? BYPASS_INTERVAL : DISK_INTERVAL) == 1) {
		this_cpu_inc(counts.bypassed);
		memlego_fill_from_disk(disk, request, MEMLEGO_ADMIT_IF_ROOM, false);
		return TO_DRIVER;
	}
	if (!(turn % HIT_INTERVAL) && blk_rq_bytes(request) <= MEMLEGO_MAX_TIMED)
		began_ns = ktime_get_ns();
	missing = serve(disk, request, &blocks);
	/* In bypass a miss votes too, or an emptied cache would never come back. */
	if (began_ns && (missing == blocks.end || is_bypassing)) {
		spin_lock_irqsave(&disk->lock, flags);
		memlego_latency_add_hit(&disk->latency, ktime_get_ns() - began_ns);
		spin_unlock_irqrestore(&disk->lock, flags);
	}
	if (missing < blocks.end)
		return miss(disk, request, missing);
	this_cpu_inc(counts.hits);
	return SERVED;
}

static struct memlego_write *write_of(struct memlego_cached_disk *disk, struct request *request)
{
	unsigned int index = request->mq_hctx->queue_num * request->q->tag_set->queue_depth +
			     request->tag;

	return index < disk->nr_tags ? &disk->by_tag[index] : NULL;
}

static void invalidate(struct memlego_cached_disk *disk, u64 byte, u64 bytes)
{
	struct memlego_block first = { READ_ONCE(disk->owner), byte >> PAGE_SHIFT };
	u64 count = DIV_ROUND_UP_ULL(byte + bytes, PAGE_SIZE) - first.number;

	if (count > MAX_INVALIDATED) {
		WRITE_ONCE(disk->owner, memlego_cache_new_owner());
		return;
	}
	memlego_index_invalidate(first, count);
	if (memlego_remote_is_open())
		memlego_remote_invalidate(first, count);
}

static void begin_write(struct memlego_cached_disk *disk, struct request *request)
{
	struct memlego_write *write = write_of(disk, request);
	struct memlego_range *fill, blocks = memlego_blocks_of(request);
	unsigned long flags;
	struct bio *bio;

	spin_lock_irqsave(&disk->lock, flags);
	list_for_each_entry(fill, &disk->fills, link)
		if (memlego_overlap(fill, &blocks))
			WRITE_ONCE(fill->is_stale, true);
	if (write) {
		/* One that was polled for, or timed out, has ended unseen. */
		if (write->request)
			list_del(&write->in_flight.link);
		*write = (struct memlego_write){ blocks, request };
		list_add(&write->in_flight.link, &disk->writes);
	} else {
		disk->has_lost_track = true;
	}
	spin_unlock_irqrestore(&disk->lock, flags);

	if (blk_rq_is_passthrough(request)) {
		invalidate(disk, 0, S64_MAX);
	} else if (req_op(request) == REQ_OP_DISCARD) {
		__rq_for_each_bio(bio, request)
			invalidate(disk, (u64)bio->bi_iter.bi_sector << SECTOR_SHIFT, bio->bi_iter.bi_size);
	} else {
		invalidate(disk, (u64)blk_rq_pos(request) << SECTOR_SHIFT, blk_rq_bytes(request));
	}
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

/* One that comes again may be a fill already, or have been prepared by the driver. */
static bool is_new_read(struct request *request)
{
	return req_op(request) == REQ_OP_READ && !(request->rq_flags & RQF_DONTPREP) &&
	       request->bio && !memlego_is_disk_fill(request);
}

blk_status_t memlego_cache_queue_rq(struct blk_mq_hw_ctx *hctx,
				    const struct blk_mq_queue_data *data)
{
	struct request *request = data->rq;
	struct memlego_cached_disk *disk = disk_of(request);
	const struct blk_mq_ops *driver = disk->driver;
	int budget = memlego_budget_of(driver, request);
	bool is_write = op_is_write(req_op(request));
	enum route route = TO_DRIVER;
	blk_status_t status;

	if (is_write)
		begin_write(disk, request);
	else if (is_new_read(request))
		route = route_read(disk, request);

	if (route == TO_DRIVER) {
		status = driver->queue_rq(hctx, data);
		if (is_write && status != BLK_STS_OK)
			end_write(disk, request);
		return status;
	}
	memlego_put_budget(driver, hctx->queue, budget);
	/* The driver has been waiting for the last of a batch, to tell its device. */
	if (data->last && driver->commit_rqs)
		driver->commit_rqs(hctx);
	if (route == SERVED)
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

u64 memlego_cache_count_remote_bypassed(void)
{
	u64 sum = 0;
	int cpu;

	for_each_possible_cpu(cpu)
		sum += per_cpu(counts.remote_bypassed, cpu);
	return sum;
}
