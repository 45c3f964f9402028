/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef MEMLEGO_CATALOGUE_H
#define MEMLEGO_CATALOGUE_H

#include <linux/types.h>
#include <memlego/ioctl.h>

/* A page-sized block of a disk. A disk that takes a new owner number has nothing cached. */
struct memlego_block {
	u64 owner;
	u64 number;
};

enum memlego_admission {
	MEMLEGO_NOT_YET,
	MEMLEGO_ON_TRIAL,	/* there is room for it */
	MEMLEGO_PROVEN,		/* it has been read before, so what is above has not kept it */
};

/*
 * Use the @chunks that come before @end, of @most that there may come to be. It may
 * take fewer. On return no other is touched. Sleeps, and callers take turns.
 */
void memlego_catalogue_resize(void *end, u32 chunks, u32 most);
u32 memlego_catalogue_chunks(void);
void memlego_catalogue_get_state(struct memlego_cache_state *state);

/* The rest never sleeps. */
u64 memlego_catalogue_new_owner(void);
/* If it fails, @page may hold anything, other blocks' bytes too. */
bool memlego_catalogue_read(struct memlego_block block, void *page);
/* For a block that was missed. */
enum memlego_admission memlego_catalogue_admit(struct memlego_block block);
void memlego_catalogue_store(struct memlego_block block, const void *page,
			     enum memlego_admission admission);
void memlego_catalogue_forget(struct memlego_block first, u64 count);

#endif
