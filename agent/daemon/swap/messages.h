/* SPDX-License-Identifier: Apache-2.0 */
#ifndef GUESTD_SWAP_MESSAGES_H
#define GUESTD_SWAP_MESSAGES_H

#include "core/frame.h"

struct offer {
	struct memlego_offer fields;
	uint8_t grant[MEMLEGO_MAP_BYTES];
};

struct swap_report {
	struct memlego_report fields;
	uint8_t held[MEMLEGO_MAP_BYTES];
};

static inline bool parse_offer(const struct message *message, struct offer *offer)
{
	if (message->type != MEMLEGO_OFFER || message->length < sizeof(offer->fields) ||
	    message->length > sizeof(*offer))
		return false;

	memset(offer, 0, sizeof(*offer));
	memcpy(offer, message->payload, message->length);
	return true;
}

/* The zeros at the end of the map are not sent. */
static inline size_t swap_report_length(const struct swap_report *report)
{
	size_t map_bytes = sizeof(report->held);

	while (map_bytes && !report->held[map_bytes - 1])
		map_bytes--;
	return sizeof(report->fields) + map_bytes;
}

#endif
