/* SPDX-License-Identifier: GPL-2.0-only */
/* A request's blocks, and its buffers. */
#ifndef MEMLEGO_REQUEST_H
#define MEMLEGO_REQUEST_H

#include "compat/block.h"

/* Blocks @first to @end - 1, while a request for them is under way. */
struct memlego_range {
	struct list_head link;
	u64 first, end;
	bool is_stale;		/* of a read: a write to them has been under way too */
};

/* A place in a chain of bios. */
struct memlego_cursor {
	struct bio *bio;
	struct bvec_iter iter;
};

static inline struct memlego_range memlego_blocks_of(struct request *request)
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

static inline bool memlego_overlap(const struct memlego_range *one,
				   const struct memlego_range *other)
{
	return one->first < other->end && other->first < one->end;
}

static inline struct memlego_cursor memlego_start_of(struct bio *bio)
{
	return (struct memlego_cursor){ bio, bio->bi_iter };
}

static inline void memlego_copy_out(struct memlego_cursor *to, const void *from, unsigned int bytes)
{
	while (bytes) {
		struct bio_vec vec;

		while (!to->iter.bi_size)
			*to = memlego_start_of(to->bio->bi_next);
		vec = bio_iter_iovec(to->bio, to->iter);
		vec.bv_len = min(vec.bv_len, bytes);
		memcpy(page_address(vec.bv_page) + vec.bv_offset, from, vec.bv_len);
		bio_advance_iter(to->bio, &to->iter, vec.bv_len);
		from += vec.bv_len;
		bytes -= vec.bv_len;
	}
}

#endif
