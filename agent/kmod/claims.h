/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef MEMLEGO_CLAIMS_H
#define MEMLEGO_CLAIMS_H

#include "region.h"

/* None of these sleeps, and none may be called from a hard interrupt. */

void memlego_chunks_init(struct memlego_region *region);
void memlego_chunks_publish(struct memlego_region *region);

/* Claim @count chunks in a row, none below @lowest. Returns the first, or an errno. */
int memlego_chunks_alloc(struct memlego_region *region, unsigned int count, unsigned int lowest);
/* Claim what another member has. It must be seen to have it still, afterwards. */
bool memlego_chunks_join(struct memlego_region *region, unsigned int first, unsigned int count);
void memlego_chunks_free(struct memlego_region *region, unsigned int first, unsigned int count);

/* A bit for each other slot that claims @chunk. */
unsigned long memlego_chunks_holders(const struct memlego_region *region, unsigned int chunk);
/* A search of the headers has missed nothing if this is the same before and after it. */
u32 memlego_chunks_joins(const struct memlego_region *region);

#endif
