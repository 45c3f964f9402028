// SPDX-License-Identifier: GPL-2.0-only
/*
 * Reads that the window missed, and whose blocks it may keep: from the disk, or from
 * the remote cache. They are kept unless a write to them was under way at any time
 * while the read was. A read from the disk goes into pages of its own, since a
 * program could change a direct read's and so forge what others read later.
 */

#include <linux/slab.h>

#include "disk.h"
#include "remote.h"

#define GFP_FILL (GFP_NOWAIT | __GFP_NOWARN)

struct fill {
	struct memlego_range in_flight;
	struct memlego_cached_disk *disk;
	struct memlego_block first;
	unsigned int bytes;
	enum memlego_admission admission;
};

struct disk_fill {
	struct fill fill;
	bool is_for_remote;
	u64 began_ns;
	struct bio_list readers;
	struct page *pages;
	struct bio bio;
	struct bio_vec vec;
};

struct remote_fill {
	struct fill fill;
	struct request *request;
	struct memlego_remote_reader reader;
};

static void begin(struct fill *fill, struct memlego_cached_disk *disk, struct request *request,
		  enum memlego_admission admission)
{
	struct memlego_range *write;
	unsigned long flags;

	*fill = (struct fill){
		.in_flight = memlego_blocks_of(request),
		.disk = disk,
		.bytes = blk_rq_bytes(request),
		.admission = admission,
	};
	spin_lock_irqsave(&disk->lock, flags);
	fill->first = (struct memlego_block){ READ_ONCE(disk->owner), fill->in_flight.first };
	fill->in_flight.is_stale = disk->has_lost_track;
	list_for_each_entry(write, &disk->writes, link)
		fill->in_flight.is_stale |= memlego_overlap(write, &fill->in_flight);
	list_add(&fill->in_flight.link, &disk->fills);
	spin_unlock_irqrestore(&disk->lock, flags);
}

/* @data is NULL if the read has failed, and @disk_ns zero unless the disk was timed. */
static void end(struct fill *fill, const void *data, bool is_for_remote, u64 disk_ns)
{
	struct memlego_cached_disk *disk = fill->disk;
	struct memlego_block block = fill->first;
	unsigned long flags;

	for (; data && block.number < fill->in_flight.end; block.number++, data += PAGE_SIZE) {
		memlego_index_store(block, data, fill->admission, &fill->in_flight.is_stale);
		if (is_for_remote)
			memlego_remote_store(block, data, &fill->in_flight.is_stale);
	}
	spin_lock_irqsave(&disk->lock, flags);
	list_del(&fill->in_flight.link);
	if (disk_ns)
		memlego_latency_add_disk(&disk->latency, disk_ns);
	spin_unlock_irqrestore(&disk->lock, flags);
}

static void disk_fill_done(struct bio *bio)
{
	struct disk_fill *own = container_of(bio, struct disk_fill, bio);
	struct memlego_cursor to = memlego_start_of(own->readers.head);
	void *data = bio->bi_status ? NULL : page_address(own->pages);
	bool is_timed = data && own->fill.bytes <= MEMLEGO_MAX_TIMED;
	struct bio *reader;

	end(&own->fill, data, own->is_for_remote, is_timed ? ktime_get_ns() - own->began_ns : 0);
	if (data)
		memlego_copy_out(&to, data, own->fill.bytes);
	while ((reader = bio_list_pop(&own->readers))) {
		reader->bi_status = reader->bi_status ?: bio->bi_status;
		bio_advance(reader, reader->bi_iter.bi_size);
		bio_endio(reader);
	}
	__free_pages(own->pages, get_order(own->fill.bytes));
	bio_uninit(bio);
	kfree(own);
}

bool memlego_is_disk_fill(struct request *request)
{
	return request->bio->bi_end_io == disk_fill_done;
}

void memlego_fill_from_disk(struct memlego_cached_disk *disk, struct request *request,
			    enum memlego_admission admission, bool is_for_remote)
{
	unsigned int bytes = blk_rq_bytes(request);
	struct disk_fill *own;

	if (bytes > queue_max_segment_size(request->q) || request->cmd_flags & REQ_POLLED)
		return;
	own = kzalloc(sizeof(*own), GFP_FILL);
	if (!own)
		return;
	own->pages = alloc_pages(GFP_FILL, get_order(bytes));
	if (!own->pages) {
		kfree(own);
		return;
	}
	own->is_for_remote = is_for_remote;
	own->began_ns = ktime_get_ns();
	bio_init(&own->bio, NULL, &own->vec, 1, REQ_OP_READ);
	own->bio.bi_iter.bi_sector = blk_rq_pos(request);
	own->bio.bi_end_io = disk_fill_done;
	__bio_add_page(&own->bio, own->pages, bytes, 0);
	begin(&own->fill, disk, request, admission);

	/* The driver may hand it back to the queue for later. */
	request->cmd_flags |= REQ_NOMERGE;
	blk_steal_bios(&own->readers, request);
	WARN_ON_ONCE(blk_rq_append_bio(request, &own->bio));
}

static void remote_fill_done(struct memlego_remote_reader *reader, const void *data)
{
	struct remote_fill *own = container_of(reader, struct remote_fill, reader);
	struct memlego_cursor to = memlego_start_of(own->request->bio);

	end(&own->fill, data, false, 0);
	if (data) {
		memlego_copy_out(&to, data, own->fill.bytes);
		blk_mq_end_request(own->request, BLK_STS_OK);
	} else {
		blk_mq_requeue_request(own->request, true);
	}
	kfree(own);
}

bool memlego_fill_from_remote(struct memlego_cached_disk *disk, struct request *request,
			      enum memlego_admission admission)
{
	struct remote_fill *own;

	/* Nothing would wake whoever polls for it. */
	if (request->cmd_flags & REQ_POLLED)
		return false;
	own = kmalloc(sizeof(*own), GFP_FILL);
	if (!own)
		return false;
	own->request = request;
	own->reader.end = remote_fill_done;
	begin(&own->fill, disk, request, admission);
	if (memlego_remote_read(own->fill.first, own->fill.bytes >> PAGE_SHIFT, &own->reader))
		return true;
	end(&own->fill, NULL, false, 0);
	kfree(own);
	return false;
}
