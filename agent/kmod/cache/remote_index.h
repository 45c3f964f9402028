/* SPDX-License-Identifier: GPL-2.0-only */
/* Which disk blocks have been sent to the remote cache, and to which slots. The caller locks. */
#ifndef MEMLEGO_REMOTE_INDEX_H
#define MEMLEGO_REMOTE_INDEX_H

#include "block.h"

struct memlego_remote_slot {
	struct memlego_block block;	/* owner is zero if it is free */
	u64 checksum;
	u32 uses;
};

struct memlego_remote_index {
	struct memlego_remote_slot *slots;
	u32 nr_sets, nr_stored;
};

/* It has at most @blocks slots, and fewer in a guest with little RAM. Sleeps. */
int memlego_remote_index_init(struct memlego_remote_index *index, u32 blocks);
void memlego_remote_index_exit(struct memlego_remote_index *index);

struct memlego_remote_slot *memlego_remote_index_find(struct memlego_remote_index *index,
						      struct memlego_block block);
void memlego_remote_index_use(struct memlego_remote_slot *slot);
/* NULL if the block has a slot already, or all that it could have are in use. */
struct memlego_remote_slot *memlego_remote_index_add(struct memlego_remote_index *index,
						     struct memlego_block block);
void memlego_remote_index_drop(struct memlego_remote_index *index, struct memlego_block block);

#endif
