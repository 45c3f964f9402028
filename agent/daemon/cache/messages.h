/* SPDX-License-Identifier: Apache-2.0 */
#ifndef GUESTD_CACHE_MESSAGES_H
#define GUESTD_CACHE_MESSAGES_H

#include "core/frame.h"

struct cache_offer {
	struct memlego_cache_offer fields;
	uint32_t count;
	struct memlego_addressed_disk disks[MEMLEGO_MAX_DISKS];
};

struct remote_report {
	struct memlego_remote_report fields;
	struct memlego_remote_state state;
};

struct cache_report {
	struct memlego_cache_report fields;
	struct memlego_cache_state state;
	struct remote_report remote;
};

static inline bool parse_remote(const struct message *message, struct memlego_remote_offer *offer)
{
	if (message->type != MEMLEGO_REMOTE || message->length < sizeof(*offer))
		return false;
	memcpy(offer, message->payload, sizeof(*offer));
	return true;
}

/* Either form. The shorter form of an entry is the start of the longer. */
static inline bool parse_cache(const struct message *message, struct cache_offer *offer)
{
	bool by_address = message->type == MEMLEGO_CACHE_BY_ADDRESS;
	size_t entry_bytes = by_address ? sizeof(*offer->disks) : sizeof(struct memlego_offered_disk);
	struct memlego_cache_offer fields;

	if ((!by_address && message->type != MEMLEGO_CACHE) || message->length < sizeof(fields) ||
	    message->length > sizeof(fields) + MEMLEGO_MAX_DISKS * entry_bytes)
		return false;
	memcpy(&fields, message->payload, sizeof(fields));
	if (!by_address && fields.disk_seq)
		return false;

	memset(offer, 0, sizeof(*offer));
	offer->fields = fields;
	offer->count = (message->length - sizeof(fields)) / entry_bytes;
	for (uint32_t i = 0; i < offer->count; i++) {
		struct memlego_addressed_disk *disk = &offer->disks[i];

		memcpy(disk, message->payload + sizeof(fields) + i * entry_bytes, entry_bytes);
		if (!disk->label[0])
			memcpy(disk->label, disk->serial, sizeof(disk->label));
	}
	return true;
}

#endif
