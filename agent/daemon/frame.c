// SPDX-License-Identifier: Apache-2.0
/* Messages to and from bytes. No I/O. */

#include <string.h>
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

static bool parse_offer(const uint8_t *payload, size_t length, struct offer *offer)
{
	if (length < sizeof(offer->fields) ||
	    length > sizeof(offer->fields) + sizeof(offer->grant))
		return false;

	memset(offer, 0, sizeof(*offer));
	memcpy(&offer->fields, payload, sizeof(offer->fields));
	memcpy(offer->grant, payload + sizeof(offer->fields), length - sizeof(offer->fields));
	return true;
}

static bool parse_group(const uint8_t *payload, size_t length, struct group *group)
{
	struct memlego_group fields;

	if (length < sizeof(fields) || length > sizeof(fields) + sizeof(group->peer_table.links))
		return false;

	memcpy(&fields, payload, sizeof(fields));
	length -= sizeof(fields);
	*group = (struct group){
		.window_mb = fields.window_mb,
		.peer_table.token = fields.token,
		.peer_table.membership = fields.membership,
		.peer_table.count = length / sizeof(struct memlego_link),
	};
	memcpy(group->peer_table.links, payload + sizeof(fields), length);
	return true;
}

/* The shorter form of an entry is the start of the longer. */
static bool parse_cache(const uint8_t *payload, size_t length, size_t entry_bytes,
			struct cache_offer *offer)
{
	if (length < sizeof(offer->fields) ||
	    length > sizeof(offer->fields) + MEMLEGO_MAX_DISKS * entry_bytes)
		return false;

	memset(offer, 0, sizeof(*offer));
	memcpy(&offer->fields, payload, sizeof(offer->fields));
	offer->count = (length - sizeof(offer->fields)) / entry_bytes;
	for (uint32_t i = 0; i < offer->count; i++) {
		struct memlego_addressed_disk *disk = &offer->disks[i];

		memcpy(disk, payload + sizeof(offer->fields) + i * entry_bytes, entry_bytes);
		if (!disk->label[0])
			memcpy(disk->label, disk->serial, sizeof(disk->label));
	}
	return true;
}

static bool parse_terms(const uint8_t *payload, size_t length, struct memlego_terms *terms)
{
	if (length < offsetof(struct memlego_terms, min_mb))
		return false;

	memset(terms, 0, sizeof(*terms));
	memcpy(terms, payload, MIN(length, sizeof(*terms)));
	return true;
}

static bool parse(const struct memlego_header *header, const uint8_t *payload,
		  struct message *message)
{
	if (header->version != MEMLEGO_WIRE_VERSION)
		return false;
	message->type = header->type;
	if (header->type == MEMLEGO_OFFER)
		return parse_offer(payload, header->length, &message->offer);
	if (header->type == MEMLEGO_GROUP)
		return parse_group(payload, header->length, &message->group);
	if (header->type == MEMLEGO_CACHE_BY_ADDRESS) {
		message->type = MEMLEGO_CACHE;
		return parse_cache(payload, header->length, sizeof(struct memlego_addressed_disk),
				   &message->cache);
	}
	if (header->type == MEMLEGO_CACHE)
		return parse_cache(payload, header->length, sizeof(struct memlego_offered_disk),
				   &message->cache) && !message->cache.fields.disk_seq;
	return header->type == MEMLEGO_TERMS && parse_terms(payload, header->length, &message->terms);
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
			found = parse(&header, frame + HEADER, message);
			at += HEADER + header.length;
		}
	}
	reader->length -= at;
	memmove(reader->bytes, reader->bytes + at, reader->length);
	return found;
}

/* Put a header before the payload that is in place. */
static size_t seal(uint8_t out[FRAME_MAX], enum memlego_type type, size_t length)
{
	struct memlego_header header = {
		.version = MEMLEGO_WIRE_VERSION,
		.type = type,
		.length = length,
	};

	memcpy(header.magic, MEMLEGO_WIRE_MAGIC, sizeof(header.magic));
	memcpy(out, &header, HEADER);
	header.crc = frame_crc(out, HEADER + length);
	memcpy(out, &header, HEADER);
	return HEADER + length;
}

size_t frame_put_pressure(uint8_t out[FRAME_MAX], const struct memlego_pressure *pressure)
{
	memcpy(out + HEADER, pressure, sizeof(*pressure));
	return seal(out, MEMLEGO_PRESSURE, sizeof(*pressure));
}

size_t frame_put_pipes(uint8_t out[FRAME_MAX], const struct pipe_report *report)
{
	memcpy(out + HEADER, report, sizeof(*report));
	return seal(out, MEMLEGO_PIPES, sizeof(*report));
}

size_t frame_put_cache(uint8_t out[FRAME_MAX], const struct cache_report *report)
{
	memcpy(out + HEADER, report, sizeof(*report));
	return seal(out, MEMLEGO_CACHING, sizeof(*report));
}

size_t frame_put_report(uint8_t out[FRAME_MAX], const struct memlego_report *report,
			const uint8_t held[MEMLEGO_MAP_BYTES])
{
	size_t map_bytes = MEMLEGO_MAP_BYTES;

	while (map_bytes && !held[map_bytes - 1])
		map_bytes--;
	memcpy(out + HEADER, report, sizeof(*report));
	memcpy(out + HEADER + sizeof(*report), held, map_bytes);
	return seal(out, MEMLEGO_REPORT, sizeof(*report) + map_bytes);
}
