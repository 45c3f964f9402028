/* SPDX-License-Identifier: Apache-2.0 */
/* libmemlego: memory and messages that the members of a trust group share. See libmemlego(3). */
#ifndef MEMLEGO_H
#define MEMLEGO_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Whatever fails returns NULL or -1, and sets errno. A negative timeout never ends. */

#define MEMLEGO_NAME_MAX 43

/* Own the segment of this name, which is made, zeroed, if there is none and size is not zero. */
void *memlego_shm_malloc(const char *name, size_t size);
/* Stop owning it. It is freed when its last owner has done so, or has died. */
int memlego_shm_free(void *segment);
/* Zero if this is no segment. */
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

#ifdef __cplusplus
}
#endif

#endif
