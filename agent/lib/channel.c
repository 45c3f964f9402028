// SPDX-License-Identifier: Apache-2.0
/*
 * A channel is a segment with one ring in it: the chunks, and then the control
 * blocks. The kernel is called only to sleep, and to wake an end that sleeps.
 */

#include <errno.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/param.h>
#include <time.h>
#include <memlego/ioctl.h>
#include <memlego/ring.h>

#include "memlego.h"
#include "message.h"
#include "segment.h"

#define VERSION		1
#define LEAST_SHIFT	14
#define MOST_SHIFT	26
/* A guest that has died wakes nobody. */
#define POLL_MS		100

struct control {
	__u32 opened[2];	/* by each end, with its VERSION */
	__u32 reserved[14];
	struct memlego_ring_out out;
	struct memlego_ring_in in;
};

struct memlego_channel {
	struct segment segment;
	struct control *control;
	enum memlego_end end;
	size_t longest;
	bool has_message;	/* a message is reserved, or is being read */
	__u32 length;		/* its length */
	union {
		struct memlego_sender tx;
		struct memlego_receiver rx;
	};
};

struct deadline {
	int timeout_ms;
	int64_t until_ms;	/* zero until there is something to wait for */
};

/* Sets errno, and reports a channel that is no longer shared. */
static void *fail_on(struct memlego_channel *channel, int error)
{
	if (error == ENOTCONN)
		segment_report_private(&channel->segment);
	return fail(error, NULL);
}

static int wake(const struct memlego_channel *channel)
{
	return ioctl(channel->segment.fd, MEMLEGO_SHM_WAKE);
}

/* Sleep a little if *word is still value. Returns an errno if there is no more to wait for. */
static int wait_on(const struct memlego_channel *channel, const __u32 *word, __u32 value,
		   struct deadline *deadline)
{
	struct memlego_shm_wait wait = {
		.offset = (const char *)word - (const char *)channel->segment.base,
		.value = value,
		.timeout_ms = POLL_MS,
	};
	bool has_peer = ring_load(&channel->control->opened[!channel->end]);
	int owners = ioctl(channel->segment.fd, MEMLEGO_SHM_OWNERS);
	struct timespec now;
	int64_t now_ms;

	if (owners < 0)
		return errno;
	if (has_peer && owners < 2)
		return EPIPE;
	if (deadline->timeout_ms >= 0) {
		clock_gettime(CLOCK_MONOTONIC, &now);
		now_ms = now.tv_sec * 1000 + now.tv_nsec / 1000000;
		deadline->until_ms = deadline->until_ms ?: now_ms + deadline->timeout_ms;
		if (now_ms >= deadline->until_ms)
			return ETIMEDOUT;
		wait.timeout_ms = MIN(deadline->until_ms - now_ms, POLL_MS);
	}
	return ioctl(channel->segment.fd, MEMLEGO_SHM_WAIT, &wait) && errno != ETIMEDOUT ? errno : 0;
}

static int handshake(struct memlego_channel *channel, const struct memlego_ring *ring, int timeout_ms)
{
	__u32 *theirs = &channel->control->opened[!channel->end];
	struct deadline deadline = { .timeout_ms = timeout_ms };
	int error = 0;

	if (__atomic_exchange_n(&channel->control->opened[channel->end], VERSION, __ATOMIC_SEQ_CST))
		return EBUSY;
	if (channel->end == MEMLEGO_SENDER) {
		channel->tx.ring = *ring;
		memlego_sender_restart(&channel->tx, VERSION);
		for (__u32 chunk = 0; chunk < ring->chunks; chunk++)
			memlego_sender_grow(&channel->tx, chunk);
	} else {
		channel->rx.ring = *ring;
		memlego_receiver_begin(&channel->rx, VERSION);
	}
	wake(channel);
	while (!error && !ring_load(theirs))
		error = wait_on(channel, theirs, 0, &deadline);
	return ring_load(theirs) == VERSION ? 0 : error ?: EPROTO;
}

struct memlego_channel *memlego_channel_open(const char *name, enum memlego_end end,
					     size_t longest, int timeout_ms)
{
	struct memlego_ring ring = { .shift = LEAST_SHIFT };
	struct memlego_channel *channel;
	size_t ring_bytes;
	int error;

	while (ring.shift < MOST_SHIFT && memlego_ring_longest(&ring) < longest)
		ring.shift++;
	if (memlego_ring_longest(&ring) < longest)
		return fail(EMSGSIZE, NULL);
	if (end != MEMLEGO_SENDER && end != MEMLEGO_RECEIVER)
		return fail(EINVAL, NULL);
	/* With the control blocks, just under a power of two. No two shifts give one size. */
	ring.chunks = ring.shift <= 16 ? MEMLEGO_RING_CHUNKS - 1 : 3;
	ring_bytes = (size_t)ring.chunks << ring.shift;

	channel = calloc(1, sizeof(*channel));
	if (!channel || !segment_open(&channel->segment, name, ring_bytes + sizeof(struct control))) {
		free(channel);
		return NULL;
	}
	channel->end = end;
	channel->longest = longest;
	ring.arena = channel->segment.base;
	channel->control = (struct control *)(ring.arena + ring_bytes);
	ring.out = &channel->control->out;
	ring.in = &channel->control->in;
	error = handshake(channel, &ring, timeout_ms);
	if (!error)
		return channel;
	memlego_channel_close(channel);
	return fail(error, NULL);
}

void memlego_channel_close(struct memlego_channel *channel)
{
	if (channel)
		segment_close(&channel->segment);
	free(channel);
}

static void *wait_for_room(struct memlego_channel *channel, int timeout_ms)
{
	struct deadline deadline = { .timeout_ms = timeout_ms };
	struct memlego_sender *tx = &channel->tx;
	void *room;
	int error;

	for (;;) {
		memlego_sender_stall(tx);
		room = memlego_sender_reserve(tx, channel->length);
		if (room)
			return room;
		if (memlego_sender_owes_doorbell(tx))
			wake(channel);
		error = wait_on(channel, &tx->ring.in->tail, tx->tail, &deadline);
		if (error)
			return fail_on(channel, error);
	}
}

void *memlego_channel_reserve(struct memlego_channel *channel, size_t size, int timeout_ms)
{
	void *room;

	if (channel->end != MEMLEGO_SENDER)
		return fail(EBADF, NULL);
	if (size > channel->longest)
		return fail(EMSGSIZE, NULL);
	if (segment_is_private(&channel->segment))
		return fail_on(channel, ENOTCONN);
	channel->length = size;
	room = memlego_sender_reserve(&channel->tx, size) ?: wait_for_room(channel, timeout_ms);
	channel->has_message = room;
	return room;
}

int memlego_channel_send(struct memlego_channel *channel, size_t size)
{
	if (channel->end != MEMLEGO_SENDER || !channel->has_message || size > channel->length)
		return fail(channel->end == MEMLEGO_SENDER ? EINVAL : EBADF, -1);
	channel->has_message = false;
	memlego_sender_commit(&channel->tx, size);
	if (memlego_sender_owes_doorbell(&channel->tx) && wake(channel))
		fail_on(channel, errno);
	/* After the barrier in that question, so success means that the commit was to shared memory. */
	else if (segment_is_private(&channel->segment))
		fail_on(channel, ENOTCONN);
	else
		return 0;
	return -1;
}

const void *memlego_channel_receive(struct memlego_channel *channel, size_t *size, int timeout_ms)
{
	struct deadline deadline = { .timeout_ms = timeout_ms };
	struct memlego_receiver *rx = &channel->rx;
	const void *message;
	int error = 0;

	if (channel->end != MEMLEGO_RECEIVER)
		return fail(EBADF, NULL);
	if (segment_is_private(&channel->segment))
		return fail_on(channel, ENOTCONN);
	if (channel->has_message && !memlego_receiver_consume(rx, channel->length))
		memlego_receiver_leave(rx);
	/* After an error it looks once more, for what was sent just before the other end left. */
	for (;;) {
		message = memlego_receiver_peek(rx, &channel->length);
		if (memlego_receiver_owes_doorbell(rx))
			wake(channel);
		if (message && channel->length > channel->longest) {
			memlego_receiver_leave(rx);
			message = NULL;
		}
		channel->has_message = message;
		if (message)
			break;
		if (error || !rx->session)
			return fail_on(channel, rx->session ? error : EPROTO);
		if (memlego_receiver_sleep(rx))
			error = wait_on(channel, &rx->ring.out->head, rx->tail, &deadline);
	}
	*size = channel->length;
	return message;
}
