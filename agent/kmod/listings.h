/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef MEMLEGO_LISTINGS_H
#define MEMLEGO_LISTINGS_H

#include "region.h"

/* A segment that this guest holds. Callers serialize all of these. */
struct memlego_holding {
	struct memlego_listing listing;	/* the truth behind our desk's */
	unsigned int index;		/* in our desk */
	bool made_here;
};

static inline unsigned int memlego_listing_chunks(const struct memlego_listing *listing)
{
	return DIV_ROUND_UP_ULL(listing->size, 1 << MEMLEGO_REGION_SHIFT);
}

/*
 * Join the segment of the listing's name, or else make it, zeroed, if the listing
 * has a size and that is within @quota chunks. -EAGAIN means a clash with another member.
 */
int memlego_listings_acquire(struct memlego_region *region, struct memlego_holding *holding,
			     unsigned int quota);
void memlego_listings_release(struct memlego_region *region, struct memlego_holding *holding);
void memlego_listings_publish(struct memlego_region *region, const struct memlego_holding *holding);
/* In other members. */
unsigned int memlego_listings_owners(const struct memlego_region *region,
				     const struct memlego_holding *holding);

#endif
