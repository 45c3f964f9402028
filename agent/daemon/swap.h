/* SPDX-License-Identifier: Apache-2.0 */
#ifndef GUESTD_SWAP_H
#define GUESTD_SWAP_H

#include "frame.h"
#include "swaps.h"
#include "takeover.h"

struct swap_brick {
	int control;			/* /dev/memlego, or -1 */
	struct child_job takeover;
	struct memlego_offer offer;	/* the last one applied */
	struct memlego_state state;	/* as of the last swap_report() */
	struct swaps swaps;
	int64_t resume_device_at_ms;	/* when that is next checked */
	bool draining;			/* ask for no chunks, until all are empty */
};

void swap_apply(struct swap_brick *swap, const struct offer *offer);
/*
 * Whether the guest has hibernated, or tried to, since the last call. If so, all that has been
 * read from the host must be discarded, as the module takes grants again from now on.
 */
bool swap_resume(struct swap_brick *swap);
/* Call when the kernel's list of swap areas may have changed. */
void swap_refresh(struct swap_brick *swap);
/* Collect a takeover that has ended, and start one if one is due. */
void swap_maintain(struct swap_brick *swap);
/* The chunks that go with the report are in swap->state.held. */
struct memlego_report swap_report(struct swap_brick *swap);

#endif
