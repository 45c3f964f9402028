/* SPDX-License-Identifier: GPL-2.0-only */
/* The cache's second level, in another host's RAM. Only memlego_remote_open() sleeps. */
#ifndef MEMLEGO_REMOTE_H
#define MEMLEGO_REMOTE_H

#include <memlego/ioctl.h>

#include "block.h"

struct memlego_remote_reader {
	/* Called once, with no lock held. @data has been checked, and is NULL for a miss. */
	void (*end)(struct memlego_remote_reader *reader, const void *data);
};

/* Begins a session. Returns the descriptor that carries it. */
int memlego_remote_open(u32 blocks);
void memlego_remote_get_state(struct memlego_remote_state *state);

bool memlego_remote_is_open(void);
/* Whether it has lately been slower than a disk whose reads take @disk_ns. */
bool memlego_remote_is_slower(u64 disk_ns);
/* Time the network, if nothing else has just done so. Nobody waits for that. */
void memlego_remote_probe(void);

/* Returns false unless all @count blocks should be there. @reader may end before it returns. */
bool memlego_remote_read(struct memlego_block first, u32 count,
			 struct memlego_remote_reader *reader);
/* As their namesakes in index.h. */
void memlego_remote_store(struct memlego_block block, const void *page, const bool *is_stale);
void memlego_remote_invalidate(struct memlego_block first, u64 count);

#endif
