/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef MEMLEGO_INDEX_H
#define MEMLEGO_INDEX_H

#include <memlego/ioctl.h>

#include "block.h"

enum memlego_admission {
	MEMLEGO_REJECT,
	MEMLEGO_ADMIT_IF_ROOM,	/* there is room for it */
	MEMLEGO_ADMIT_REUSED,	/* it has been read before, so what is above has not kept it */
};

/*
 * Use the @chunks that come before @end, of @most that there may come to be. It may
 * take fewer. On return no other is touched. Sleeps, and callers take turns.
 */
void memlego_index_resize(void *end, u32 chunks, u32 most);
u32 memlego_index_chunks(void);
void memlego_index_get_state(struct memlego_cache_state *state);

/* The rest never sleeps. If this fails, @page may hold anything, other blocks' bytes too. */
bool memlego_index_read(struct memlego_block block, void *page);
/* For a block that was missed. */
enum memlego_admission memlego_index_admit(struct memlego_block block);
/* Unless *@is_stale, which a write must set before it invalidates the block. */
void memlego_index_store(struct memlego_block block, const void *page,
			 enum memlego_admission admission, const bool *is_stale);
void memlego_index_invalidate(struct memlego_block first, u64 count);

#endif
