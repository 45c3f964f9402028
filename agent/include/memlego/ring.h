/* SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0 */
/*
 * A lock-free ring of records from one sender to one receiver, for the module's
 * pipes and libmemlego's channels.
 *
 * Positions count bytes, and wrap. The ring is a stream of chunks: the sender
 * names the chunk behind each stretch of the stream before it writes there, and
 * has it back once the receiver has passed it. So the ring is as large as the
 * chunks that its sender is given. No record straddles two.
 *
 * Each side writes only its own control block and keeps a private copy of it.
 * What it reads from shared memory it reads once, and checks. Whatever is written
 * there, no call leaves the arena or loops for long.
 *
 * A sender that starts a new session drops what it has sent. The receiver joins a
 * session at its head and repeats its number, and only then may the sender write.
 */
#ifndef MEMLEGO_RING_H
#define MEMLEGO_RING_H

#include <linux/types.h>

#ifdef __KERNEL__
#include <asm/barrier.h>
/* The other side has a CPU of its own even if this kernel has only one. */
#define ring_load(p)		virt_load_acquire(p)
#define ring_store(p, v)	virt_store_release(p, v)
#define ring_fence()		virt_mb()
#define ring_read_fence()	virt_rmb()
#else
#include <stdbool.h>
#include <stddef.h>
#define ring_load(p)		__atomic_load_n(p, __ATOMIC_ACQUIRE)
#define ring_store(p, v)	__atomic_store_n(p, v, __ATOMIC_RELEASE)
#define ring_fence()		__atomic_thread_fence(__ATOMIC_SEQ_CST)
#define ring_read_fence()	__atomic_thread_fence(__ATOMIC_ACQUIRE)
#endif

#define MEMLEGO_RING_CHUNKS	16
/* A record is its length as a __u32, padding to this size, and its bytes. */
#define MEMLEGO_RECORD_HEAD	8
/* In place of a length: the rest of the chunk is unused. */
#define MEMLEGO_RECORD_SKIP	0xffffffffU

struct memlego_ring_out {
	__u32 session;		/* zero if there is none */
	__u32 head;
	__u32 stalls;		/* rises when the sender wants a doorbell for room */
	__u32 reserved[5];
	__u16 table[MEMLEGO_RING_CHUNKS];
};

struct memlego_ring_in {
	__u32 session;
	__u32 tail;
	__u32 sleeps;		/* rises when the receiver wants a doorbell for a record */
	__u32 watching;		/* it needs none just now, and will look once more after that */
	__u32 reserved[12];
};

struct memlego_ring {
	struct memlego_ring_out *out;
	struct memlego_ring_in *in;
	__u8 *arena;
	__u32 chunks;		/* in the arena; at most 65536 */
	__u32 shift;		/* of a chunk's size; at most 26 */
};

struct memlego_sender {
	struct memlego_ring ring;
	__u32 session, head, tail;
	__u32 first, end;	/* the part of the stream that has chunks behind it */
	__u32 stalls, sleeps_heard;
	__u32 spares;
	__u16 table[MEMLEGO_RING_CHUNKS];
	__u16 spare[MEMLEGO_RING_CHUNKS];
};

struct memlego_receiver {
	struct memlego_ring ring;
	__u32 session, head, tail;
	__u32 sleeps, stalls_heard;
	bool passed_chunk;
};

static inline __u32 ring_chunk_bytes(const struct memlego_ring *ring)
{
	return 1U << ring->shift;
}

static inline __u32 ring_offset(const struct memlego_ring *ring, __u32 position)
{
	return position & (ring_chunk_bytes(ring) - 1);
}

static inline __u32 ring_index(const struct memlego_ring *ring, __u32 position)
{
	return (position >> ring->shift) % MEMLEGO_RING_CHUNKS;
}

static inline __u32 *ring_record(const struct memlego_ring *ring, __u32 chunk, __u32 position)
{
	return (__u32 *)(ring->arena + ((size_t)chunk << ring->shift) + ring_offset(ring, position));
}

static inline __u32 ring_record_bytes(__u32 length)
{
	return (length + 2 * MEMLEGO_RECORD_HEAD - 1) & ~(MEMLEGO_RECORD_HEAD - 1);
}

static inline __u32 memlego_ring_longest(const struct memlego_ring *ring)
{
	return ring_chunk_bytes(ring) - MEMLEGO_RECORD_HEAD;
}

/* The sender's side. Its structure begins as zeroes but for the ring. */

static inline __u32 *sender_record(const struct memlego_sender *tx)
{
	return ring_record(&tx->ring, tx->table[ring_index(&tx->ring, tx->head)], tx->head);
}

static inline void sender_retire_chunk(struct memlego_sender *tx)
{
	tx->spare[tx->spares++] = tx->table[ring_index(&tx->ring, tx->first)];
	tx->first += ring_chunk_bytes(&tx->ring);
}

/* With nothing left to read, even the chunk under the head is spare. */
static inline void sender_retire_all(struct memlego_sender *tx)
{
	while (tx->first != tx->end)
		sender_retire_chunk(tx);
	tx->first = tx->end = tx->head - ring_offset(&tx->ring, tx->head);
}

/* @session is not zero, nor a recent one. */
static inline void memlego_sender_restart(struct memlego_sender *tx, __u32 session)
{
	ring_store(&tx->ring.out->head, tx->head);
	ring_store(&tx->ring.out->session, session);
	/* A receiver that is reading must learn of this before its chunk is used again. */
	ring_fence();
	tx->session = session;
	tx->tail = tx->head;
	sender_retire_all(tx);
}

static inline bool memlego_sender_is_heard(const struct memlego_sender *tx)
{
	return ring_load(&tx->ring.in->session) == tx->session;
}

/* Take back the chunks that have been read. Returns the bytes that have not. */
static inline __u32 memlego_sender_unread(struct memlego_sender *tx)
{
	__u32 tail = ring_load(&tx->ring.in->tail);

	if (tx->head - tail <= tx->head - tx->tail)
		tx->tail = tail;
	while (tx->first != tx->end && tx->tail - tx->first >= ring_chunk_bytes(&tx->ring))
		sender_retire_chunk(tx);
	return tx->head - tx->tail;
}

static inline __u32 memlego_sender_chunks(const struct memlego_sender *tx)
{
	return ((tx->end - tx->first) >> tx->ring.shift) + tx->spares;
}

/* Only while it has fewer than MEMLEGO_RING_CHUNKS. */
static inline void memlego_sender_grow(struct memlego_sender *tx, __u16 chunk)
{
	tx->spare[tx->spares++] = chunk;
}

/* Returns a chunk that it has given up, or -1. Never between a reserve and its commit. */
static inline int memlego_sender_shrink(struct memlego_sender *tx)
{
	if (!memlego_sender_unread(tx) && !tx->spares)
		sender_retire_all(tx);
	return tx->spares ? tx->spare[--tx->spares] : -1;
}

/*
 * Room for a record of up to memlego_ring_longest(). NULL if it needs one more
 * chunk, from its owner or from the receiver, which may then be owed a doorbell.
 */
static inline void *memlego_sender_reserve(struct memlego_sender *tx, __u32 length)
{
	const struct memlego_ring *ring = &tx->ring;

	while ((__s32)(tx->end - tx->head) < (__s32)ring_record_bytes(length)) {
		__u32 index = ring_index(ring, tx->end);

		if ((__s32)(tx->end - tx->head) > 0) {
			ring_store(sender_record(tx), MEMLEGO_RECORD_SKIP);
			tx->head = tx->end;
			ring_store(&ring->out->head, tx->head);
		}
		memlego_sender_unread(tx);
		if (!tx->spares)
			return NULL;
		/* The latest, as it is the likeliest to be in a cache. */
		tx->table[index] = tx->spare[--tx->spares];
		ring_store(&ring->out->table[index], tx->table[index]);
		tx->end += ring_chunk_bytes(ring);
	}
	return (__u8 *)sender_record(tx) + MEMLEGO_RECORD_HEAD;
}

/* @length is at most what was reserved. */
static inline void memlego_sender_commit(struct memlego_sender *tx, __u32 length)
{
	ring_store(sender_record(tx), length);
	tx->head += ring_record_bytes(length);
	ring_store(&tx->ring.out->head, tx->head);
}

/* True once for each time that the receiver has gone to sleep. */
static inline bool memlego_sender_owes_doorbell(struct memlego_sender *tx)
{
	__u32 heard = tx->sleeps_heard;

	ring_fence();
	if (ring_load(&tx->ring.in->watching))
		return false;
	tx->sleeps_heard = ring_load(&tx->ring.in->sleeps);
	return tx->sleeps_heard != heard;
}

/* Ask for a doorbell when a chunk has been read. Reserve once more before waiting for it. */
static inline void memlego_sender_stall(struct memlego_sender *tx)
{
	ring_store(&tx->ring.out->stalls, ++tx->stalls);
	ring_fence();
}

/* The receiver's side. Likewise. */

static inline void receiver_join(struct memlego_receiver *rx, __u32 session, __u32 at)
{
	rx->session = session;
	rx->head = rx->tail = at;
	rx->passed_chunk = true;
	ring_store(&rx->ring.in->tail, at);
	ring_store(&rx->ring.in->session, session);
}

/* Join the sender's session, if it has a new one. Returns whether there is any. */
static inline bool memlego_receiver_follow(struct memlego_receiver *rx)
{
	__u32 session = ring_load(&rx->ring.out->session);

	if (session != rx->session || ring_load(&rx->ring.in->session) != session)
		receiver_join(rx, session, ring_load(&rx->ring.out->head));
	return session;
}

/* Join a session that is known to begin at zero, whose sender need not wait for that. */
static inline void memlego_receiver_begin(struct memlego_receiver *rx, __u32 session)
{
	receiver_join(rx, session, 0);
}

static inline void memlego_receiver_leave(struct memlego_receiver *rx)
{
	receiver_join(rx, 0, rx->tail);
}

static inline void receiver_advance(struct memlego_receiver *rx, __u32 bytes)
{
	rx->tail += bytes;
	rx->passed_chunk |= !ring_offset(&rx->ring, rx->tail);
	ring_store(&rx->ring.in->tail, rx->tail);
}

/* The next record, or NULL. At one that makes no sense it leaves the session. */
static inline const void *memlego_receiver_peek(struct memlego_receiver *rx, __u32 *length)
{
	const struct memlego_ring *ring = &rx->ring;

	if (rx->tail == rx->head)
		rx->head = ring_load(&ring->out->head);
	while (rx->session && rx->tail != rx->head) {
		__u32 left = ring_chunk_bytes(ring) - ring_offset(ring, rx->tail);
		__u32 chunk = ring_load(&ring->out->table[ring_index(ring, rx->tail)]);
		__u32 unread = rx->head - rx->tail;
		__u32 *record;

		if (chunk >= ring->chunks || rx->tail % MEMLEGO_RECORD_HEAD ||
		    unread > (__u32)MEMLEGO_RING_CHUNKS << ring->shift)
			goto nonsense;
		record = ring_record(ring, chunk, rx->tail);
		*length = ring_load(record);
		if (*length <= left - MEMLEGO_RECORD_HEAD && ring_record_bytes(*length) <= unread)
			return (__u8 *)record + MEMLEGO_RECORD_HEAD;
		if (*length != MEMLEGO_RECORD_SKIP || left > unread)
			goto nonsense;
		receiver_advance(rx, left);
	}
	return NULL;

nonsense:
	memlego_receiver_leave(rx);
	return NULL;
}

/* Pass the record that was peeked. False if its session has ended, and its bytes are void. */
static inline bool memlego_receiver_consume(struct memlego_receiver *rx, __u32 length)
{
	ring_read_fence();
	if (ring_load(&rx->ring.out->session) != rx->session)
		return false;
	receiver_advance(rx, ring_record_bytes(length));
	return true;
}

/* True once for each stall of the sender that a chunk read since may have ended. */
static inline bool memlego_receiver_owes_doorbell(struct memlego_receiver *rx)
{
	__u32 heard = rx->stalls_heard;

	if (!rx->passed_chunk)
		return false;
	rx->passed_chunk = false;
	ring_fence();
	rx->stalls_heard = ring_load(&rx->ring.out->stalls);
	return rx->stalls_heard != heard;
}

static inline bool memlego_receiver_has_data(const struct memlego_receiver *rx)
{
	return ring_load(&rx->session) && ring_load(&rx->ring.out->head) != ring_load(&rx->tail);
}

/* A receiver that is asleep can do without doorbells while it polls the ring itself. */
static inline void memlego_receiver_watch(const struct memlego_receiver *rx, bool on)
{
	ring_store(&rx->ring.in->watching, on);
	ring_fence();
}

/* Ask for a doorbell at the next record. False if that is here already. */
static inline bool memlego_receiver_sleep(struct memlego_receiver *rx)
{
	ring_store(&rx->ring.in->sleeps, ++rx->sleeps);
	memlego_receiver_watch(rx, false);
	return !memlego_receiver_has_data(rx);
}

#endif
