/* SPDX-License-Identifier: GPL-2.0-only */
/* When a disk's reads are better off without the cache. The caller does the locking. */
#ifndef MEMLEGO_BYPASS_H
#define MEMLEGO_BYPASS_H

#include <linux/minmax.h>
#include <linux/sizes.h>
#include <linux/types.h>

#define MEMLEGO_STREAMS		8
#define MEMLEGO_STREAM_BYTES	SZ_256K
#define MEMLEGO_MAX_VOTES	32

struct memlego_streams {
	struct memlego_stream {
		u64 next_byte, length;
	} all[MEMLEGO_STREAMS];
	unsigned int oldest;
};

/* Whether this read goes on with one that has long been sequential. */
static inline bool memlego_is_stream(struct memlego_streams *streams, u64 byte, u32 length)
{
	struct memlego_stream *stream;

	for (stream = streams->all; stream < streams->all + MEMLEGO_STREAMS; stream++) {
		if (stream->next_byte == byte) {
			stream->next_byte += length;
			stream->length += length;
			return stream->length > MEMLEGO_STREAM_BYTES;
		}
	}
	/* Random reads wear a stream down, and do not take its place at once. */
	stream = &streams->all[streams->oldest++ % MEMLEGO_STREAMS];
	if (stream->length > 2 * MEMLEGO_STREAM_BYTES)
		stream->length = 2 * MEMLEGO_STREAM_BYTES;
	else
		*stream = (struct memlego_stream){ byte + length, length };
	return false;
}

/* Hits vote, and are not averaged: one in which the host took the CPU away would tip that. */
struct memlego_latency {
	u64 disk_ns, last_disk_ns;	/* an average, and the latest */
	int slow_votes;
	bool is_bypassing;
};

static inline void memlego_latency_add_disk(struct memlego_latency *latency, u64 ns)
{
	WRITE_ONCE(latency->disk_ns, latency->disk_ns ? (7 * latency->disk_ns + ns) / 8 : ns);
	WRITE_ONCE(latency->last_disk_ns, ns);
}

static inline void memlego_latency_add_hit(struct memlego_latency *latency, u64 ns)
{
	int vote = latency->disk_ns && ns > latency->disk_ns ? 1 : -1;

	latency->slow_votes = clamp(latency->slow_votes + vote, 0, MEMLEGO_MAX_VOTES);
	if (!latency->slow_votes || latency->slow_votes == MEMLEGO_MAX_VOTES)
		WRITE_ONCE(latency->is_bypassing, latency->slow_votes);
}

#endif
