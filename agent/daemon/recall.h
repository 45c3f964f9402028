/* SPDX-License-Identifier: Apache-2.0 */
#ifndef GUESTD_RECALL_H
#define GUESTD_RECALL_H

#include "demand.h"
#include "swap.h"

struct recall {
	int64_t least_size;	/* since pages were last found to be owed */
	int64_t not_before_ms;
	int tries;		/* that ended partly done */
	bool owed;
};

/* Call after each demand_poll(). */
void recall_maintain(struct recall *recall, const struct demand_brick *demand,
		     struct swap_brick *swap);

#endif
