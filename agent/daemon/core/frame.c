// SPDX-License-Identifier: Apache-2.0
/* Messages to and from bytes. No I/O. */

#include <sys/param.h>

#include "frame.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
	       "the wire structures are copied as they are");

#define HEADER sizeof(struct memlego_header)

/* zlib's CRC-32, over the part of a frame that follows the crc field. */
static uint32_t frame_crc(const uint8_t *frame, size_t length)
{
	uint32_t crc = ~0u;

	for (size_t i = offsetof(struct memlego_header, version); i < length; i++) {
		crc ^= frame[i];
		for (int bit = 0; bit < 8; bit++)
			crc = (crc >> 1) ^ (crc & 1 ? 0xEDB88320u : 0);
	}
	return ~crc;
}

bool frame_take(struct frame_reader *reader, struct message *message)
{
	bool found = false;
	size_t at = 0;

	while (!found && reader->length - at >= HEADER) {
		const uint8_t *frame = reader->bytes + at;
		struct memlego_header header;

		memcpy(&header, frame, HEADER);
		if (memcmp(header.magic, MEMLEGO_WIRE_MAGIC, sizeof(header.magic)) ||
		    header.length > MEMLEGO_MAX_PAYLOAD) {
			at++;
		} else if (reader->length - at < HEADER + header.length) {
			break;
		} else if (frame_crc(frame, HEADER + header.length) != header.crc) {
			at++;
		} else {
			found = header.version == MEMLEGO_WIRE_VERSION;
			message->type = header.type;
			message->length = header.length;
			memcpy(message->payload, frame + HEADER, header.length);
			at += HEADER + header.length;
		}
	}
	reader->length -= at;
	memmove(reader->bytes, reader->bytes + at, reader->length);
	return found;
}

size_t frame_put(uint8_t out[FRAME_MAX], enum memlego_type type, const void *payload, size_t length)
{
	struct memlego_header header = {
		.version = MEMLEGO_WIRE_VERSION,
		.type = type,
		.length = length,
	};

	memcpy(header.magic, MEMLEGO_WIRE_MAGIC, sizeof(header.magic));
	memcpy(out, &header, HEADER);
	memcpy(out + HEADER, payload, length);
	header.crc = frame_crc(out, HEADER + length);
	memcpy(out, &header, HEADER);
	return HEADER + length;
}

bool parse_terms(const struct message *message, struct memlego_terms *terms)
{
	if (message->type != MEMLEGO_TERMS || message->length < offsetof(struct memlego_terms, min_mb))
		return false;

	memset(terms, 0, sizeof(*terms));
	memcpy(terms, message->payload, MIN(message->length, sizeof(*terms)));
	return true;
}
