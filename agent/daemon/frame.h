/* SPDX-License-Identifier: Apache-2.0 */
#ifndef GUESTD_FRAME_H
#define GUESTD_FRAME_H

#include <stdbool.h>
#include <stddef.h>
#include <memlego/ioctl.h>
#include <memlego/wire.h>

#define FRAME_MAX (sizeof(struct memlego_header) + MEMLEGO_MAX_PAYLOAD)

struct frame_reader {
	size_t length;
	uint8_t bytes[FRAME_MAX];
};

struct offer {
	struct memlego_offer fields;
	uint8_t grant[MEMLEGO_MAP_BYTES];
};

struct group {
	uint32_t window_mb;
	struct memlego_peer_table peer_table;
};

struct pipe_report {
	struct memlego_pipe_report fields;
	struct memlego_traffic traffic;
};

struct cache_offer {
	struct memlego_cache_offer fields;
	uint32_t count;
	struct memlego_addressed_disk disks[MEMLEGO_MAX_DISKS];
};

struct cache_report {
	struct memlego_cache_report fields;
	struct memlego_cache_state state;
};

struct message {
	enum memlego_type type;		/* MEMLEGO_CACHE for either form of that */
	union {
		struct offer offer;
		struct memlego_terms terms;
		struct group group;
		struct cache_offer cache;
	};
};

/*
 * Take the next whole message out of the reader, skipping whatever else comes
 * before it. When there is none, the reader is left with room for more bytes.
 */
bool frame_take(struct frame_reader *reader, struct message *message);

/* Each returns the length of the frame written to out. */
size_t frame_put_pressure(uint8_t out[FRAME_MAX], const struct memlego_pressure *pressure);
size_t frame_put_pipes(uint8_t out[FRAME_MAX], const struct pipe_report *report);
size_t frame_put_cache(uint8_t out[FRAME_MAX], const struct cache_report *report);
size_t frame_put_report(uint8_t out[FRAME_MAX], const struct memlego_report *report,
			const uint8_t held[MEMLEGO_MAP_BYTES]);

#endif
