/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef MEMLEGO_DIRECTORY_H
#define MEMLEGO_DIRECTORY_H

#include "region/region.h"

/* A segment that this guest holds. Callers serialize all of these. */
struct memlego_local_entry {
	struct memlego_dirent dirent;	/* the truth behind our header's */
	unsigned int index;		/* in our header */
	bool made_here;
};

static inline unsigned int memlego_entry_chunks(const struct memlego_dirent *dirent)
{
	return DIV_ROUND_UP_ULL(dirent->size, 1 << MEMLEGO_REGION_SHIFT);
}

/*
 * Join the segment of the entry's name, or else make it, zeroed, if the entry
 * has a size and that is within @quota chunks. -EAGAIN means a clash with another member.
 */
int memlego_directory_acquire(struct memlego_region *region, struct memlego_local_entry *local,
			      unsigned int quota);
void memlego_directory_release(struct memlego_region *region, struct memlego_local_entry *local);
void memlego_directory_publish(struct memlego_region *region, const struct memlego_local_entry *local);
/* In other members. */
unsigned int memlego_directory_owners(const struct memlego_region *region,
				      const struct memlego_local_entry *local);

#endif
