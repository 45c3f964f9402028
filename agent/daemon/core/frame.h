/* SPDX-License-Identifier: Apache-2.0 */
#ifndef GUESTD_FRAME_H
#define GUESTD_FRAME_H

#include <stdbool.h>
#include <stddef.h>
#include <string.h>
#include <memlego/ioctl.h>
#include <memlego/wire.h>

#define FRAME_MAX (sizeof(struct memlego_header) + MEMLEGO_MAX_PAYLOAD)

struct frame_reader {
	size_t length;
	uint8_t bytes[FRAME_MAX];
};

struct message {
	enum memlego_type type;
	size_t length;
	uint8_t payload[MEMLEGO_MAX_PAYLOAD];
};

/*
 * Take the next whole message out of the reader, skipping whatever else comes
 * before it. When there is none, the reader is left with room for more bytes.
 */
bool frame_take(struct frame_reader *reader, struct message *message);
/* Returns the length of the frame written to out. */
size_t frame_put(uint8_t out[FRAME_MAX], enum memlego_type type, const void *payload, size_t length);
/* This and each brick's parser return false, and change nothing, for any other message. */
bool parse_terms(const struct message *message, struct memlego_terms *terms);

#endif
