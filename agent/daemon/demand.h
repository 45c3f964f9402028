/* SPDX-License-Identifier: Apache-2.0 */
#ifndef GUESTD_DEMAND_H
#define GUESTD_DEMAND_H

#include <memlego/wire.h>

#include "gauge.h"


struct reading {
	int64_t at_ms;
	struct memory memory;
	int64_t size;			/* pages of RAM, less the balloon, plus burst */
	int64_t prefetched;
	int64_t stalled_us, idle_ms;
};

struct demand_brick {
	int stalls;			/* polls urgent on a stall; -1 without PSI */
	int64_t poll_at_ms;		/* when demand_poll() is due */
	struct memlego_terms terms;	/* zero until the host has sent some */
	struct memlego_pressure pressure;
	struct reading now;		/* that the pressure was made from */

	struct memstat memstat;
	struct zones zones;
	int uptime;
	bool can_burst, raised_workers;
	struct reading older, old;	/* rates are taken since the older */
	int64_t least_footprint;	/* since it last asked */
	int64_t shrunk_at_ms, asked_at_ms, boosted_until_ms;
};

void demand_start(struct demand_brick *demand);
void demand_apply(struct demand_brick *demand, const struct memlego_terms *terms);
/* Bring demand->pressure up to date. @stalled is whether the trigger has fired. */
void demand_poll(struct demand_brick *demand, bool stalled);
/* Whether its programs wait for pages in earnest. */
bool demand_is_faulting(const struct demand_brick *demand);
/* Whether the host should hear of the pressure now, when it was last @sent that. */
bool demand_is_news(const struct demand_brick *demand, const struct memlego_pressure *sent);

#endif
