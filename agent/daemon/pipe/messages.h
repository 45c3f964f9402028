/* SPDX-License-Identifier: Apache-2.0 */
#ifndef GUESTD_PIPE_MESSAGES_H
#define GUESTD_PIPE_MESSAGES_H

#include "core/frame.h"

struct group {
	uint32_t window_mb;
	struct memlego_peer_table peer_table;
};

struct pipe_report {
	struct memlego_pipe_report fields;
	struct memlego_traffic traffic;
};

static inline bool parse_group(const struct message *message, struct group *group)
{
	struct memlego_group fields;
	size_t link_bytes = message->length - sizeof(fields);

	if (message->type != MEMLEGO_GROUP || message->length < sizeof(fields) ||
	    link_bytes > sizeof(group->peer_table.links))
		return false;

	memcpy(&fields, message->payload, sizeof(fields));
	*group = (struct group){
		.window_mb = fields.window_mb,
		.peer_table.token = fields.token,
		.peer_table.membership = fields.membership,
		.peer_table.count = link_bytes / sizeof(struct memlego_link),
	};
	memcpy(group->peer_table.links, message->payload + sizeof(fields), link_bytes);
	return true;
}

#endif
