// SPDX-License-Identifier: Apache-2.0
/*
 * When swapped pages are called home: after the guest has regained RAM, and
 * not when it has merely freed some, as it may have paged out on purpose.
 */

#include "prefetch.h"
#include "recall.h"

#define WORTHWHILE_PAGES	(8 * PAGES_PER_MB)
#define RETRY_MS		100
#define MAX_TRIES		6

void recall_maintain(struct recall *recall, const struct demand_brick *demand,
		     struct swap_brick *swap)
{
	const struct reading *now = &demand->now;
	int64_t spare = now->size * demand->terms.spare_percent / 100;
	enum prefetch_state state = prefetch_poll();

	if (!(demand->terms.flags & MEMLEGO_TERMS_PREFETCH)) {
		swap->draining = false;
		return;
	}
	if (!recall->least_size || now->size < recall->least_size)
		recall->least_size = now->size;
	if (now->size - recall->least_size >= WORTHWHILE_PAGES) {
		recall->least_size = now->size;
		recall->owed = true;
		recall->tries = 0;
	}

	/* The pool still has copies of what was cached or shared. Demotion frees their chunks. */
	if (state == PREFETCH_DONE)
		swap->draining = true;
	if (now->memory.free < spare || (demand->pressure.flags & MEMLEGO_PRESSURE_ASKS))
		swap->draining = false;

	/* Reclaim may merely not have ended yet. */
	if (state == PREFETCH_FULL || (state == PREFETCH_PARTLY && ++recall->tries < MAX_TRIES)) {
		recall->owed = true;
		recall->not_before_ms = now->at_ms + (RETRY_MS << recall->tries);
	} else if (state != PREFETCH_RUNNING && now->memory.swapped < PAGES_PER_MB) {
		swap->draining |= recall->owed || state == PREFETCH_PARTLY;
		recall->owed = false;
	} else if (state != PREFETCH_RUNNING && recall->owed && now->at_ms >= recall->not_before_ms &&
		   now->memory.free >= spare + WORTHWHILE_PAGES) {
		recall->owed = false;
		prefetch_start(spare, swap->state.stored_pages, demand_is_faulting(demand));
	}
}
