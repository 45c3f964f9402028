/* SPDX-License-Identifier: Apache-2.0 */
#ifndef GUESTD_STATUS_H
#define GUESTD_STATUS_H

#include "cache.h"
#include "demand.h"
#include "pipe.h"
#include "swap.h"

#define STATUS_PATH	"/run/memlego-guestd.sock"
#define STATUS_VERSION	1

/* What the daemon sends to whoever connects there. */
struct status {
	uint32_t version;
	uint32_t held_chunks;
	uint32_t is_offered_swap, is_offered_cache, is_member;
	struct memlego_terms terms;
	struct memlego_pressure pressure;
	struct memlego_report swap;
	struct pipe_report pipes;
	struct cache_report cache;
	struct memlego_cache_disks cached;
};

struct status_server {
	int fd;			/* -1 if there is none */
	int64_t rest_until_ms;	/* any user may ask, and the daemon has other work */
};

/* status_server.c */
void status_listen(struct status_server *server);
void status_answer(struct status_server *server, const struct demand_brick *demand,
		   struct swap_brick *swap, const struct pipe_brick *pipe,
		   const struct cache_brick *cache);

/* status_command.c. Returns the exit status. */
int status_show(bool as_json);

#endif
