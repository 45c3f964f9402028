/* SPDX-License-Identifier: Apache-2.0 */
/* libmemlego: memory that a trust group shares, and guards for a program. See libmemlego(3). */
#ifndef MEMLEGO_H
#define MEMLEGO_H

#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/*
 * Whatever fails returns NULL or -1, and sets errno. A negative timeout never ends. Once the guest
 * has lost its group's region, the next call on each segment or channel fails with ENOTCONN.
 */

#define MEMLEGO_NAME_MAX 43

/* Own the segment of this name, which is made, zeroed, if there is none and size is not zero. */
void *memlego_shm_malloc(const char *name, size_t size);
/* Stop owning it. It is freed when its last owner has done so, or has died. */
int memlego_shm_free(void *segment);
/* Zero if it fails. */
size_t memlego_shm_size(const void *segment);
/* How many own it. ENOTCONN once the guest has left its host, and this is a private copy. */
int memlego_shm_owners(const void *segment);

struct memlego_channel;

enum memlego_end {
	MEMLEGO_SENDER,
	MEMLEGO_RECEIVER,
};

/* Waits for the other end, which must give the same longest message. */
struct memlego_channel *memlego_channel_open(const char *name, enum memlego_end end,
					     size_t longest, int timeout_ms);
/* What has been sent can still be received. */
void memlego_channel_close(struct memlego_channel *channel);

/* Room to write a message in, which memlego_channel_send() then sends the beginning of. */
void *memlego_channel_reserve(struct memlego_channel *channel, size_t size, int timeout_ms);
int memlego_channel_send(struct memlego_channel *channel, size_t size);
/* The next message, where the sender wrote it. It is valid until this is called again. */
const void *memlego_channel_receive(struct memlego_channel *channel, size_t *size, int timeout_ms);

/* All that follows needs the package memlego-vault. The vault: see memlego_vault(3). */

#define MEMLEGO_VAULT_BUFFERS 16

/* Hide this buffer during each of this thread's untrusted calls, and keep it out of swap. */
int memlego_vault_register(void *buffer, size_t size);
/* That also zeroes it. */
int memlego_vault_unregister(void *buffer);
/*
 * Make an untrusted call. The argument's `size` bytes stay usable, with what they point to.
 * `frame` is __builtin_frame_address(0) to hide the caller's frame too, or else NULL.
 */
int memlego_vault_call(void (*function)(void *), void *argument, size_t size, const void *frame);
/* Zero that many bytes of the stack that earlier calls have used, and the scratch registers. */
void memlego_vault_wipe(size_t size);

/* Guarded allocation: report each canary that has changed, and return how many have. */
int memlego_guard_check(void);

/* Dirty pages: see memlego_dirty(3). With neither method given, the best one is used. */

#define MEMLEGO_DIRTY_SCAN	1U
#define MEMLEGO_DIRTY_SOFT	2U
/* The first collection also has what was written before the opening. */
#define MEMLEGO_DIRTY_BACKLOG	4U

struct memlego_dirty;

struct memlego_dirty_range {
	uintptr_t start, end;
	int is_assumed;			/* it cannot be tracked, and so is always listed */
};

struct memlego_dirty_pages {
	const struct memlego_dirty_range *ranges;	/* in order; valid until the next call */
	size_t count;
	size_t written, assumed;	/* pages of 4 KiB */
	double seconds, per_second;	/* since the last call; of those written */
	unsigned int method;
};

/* Zero is the calling process. */
struct memlego_dirty *memlego_dirty_open(pid_t pid, unsigned int flags);
/* What has been written since the last call, or the opening. */
int memlego_dirty_collect(struct memlego_dirty *dirty, struct memlego_dirty_pages *pages);
void memlego_dirty_close(struct memlego_dirty *dirty);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
