/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef MEMLEGO_BLOCK_H
#define MEMLEGO_BLOCK_H

#include <linux/hash.h>
#include <linux/sizes.h>
#include <linux/types.h>

/* The largest read that is cached, and the largest that is timed. */
#define MEMLEGO_MAX_READ	SZ_64K
#define MEMLEGO_MAX_TIMED	SZ_16K
/* A cache is not worth pushing anything out of the guest's RAM for. */
#define GFP_INDEX		(GFP_KERNEL | __GFP_NORETRY | __GFP_NOWARN)

/* A page-sized block of a disk. A disk that takes a new owner number has nothing cached. */
struct memlego_block {
	u64 owner;		/* never zero */
	u64 number;
};

static inline bool memlego_is_same_block(struct memlego_block one, struct memlego_block other)
{
	return one.owner == other.owner && one.number == other.number;
}

/* Its high bits are the best. */
static inline u64 memlego_block_hash(struct memlego_block block)
{
	return (block.number + (block.owner << 40)) * GOLDEN_RATIO_64;
}

#endif
