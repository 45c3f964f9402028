// SPDX-License-Identifier: Apache-2.0
/*
 * The demand brick's side of the daemon: it notices that the guest needs
 * memory, and leaves to the host how much it should have.
 */

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "burst.h"
#include "demand.h"
#include "hurry.h"
#include "prefetch.h"
#include "system.h"
#include "workingset.h"

#define BUSY_POLL_MS	40
#define IDLE_POLL_MS	1000
/* With a trigger for stalls, an idle guest need not watch its watermark closely. */
#define MIN_POLL_MS(demand)	((demand)->stalls < 0 ? 100 : 250)
#define FILL_PAGES_PER_MS	256	/* what a CPU can fault in */
#define ASKING_POLL_MS	250
/* Long enough that the faults of one login do not look like thrashing. */
#define RATE_MS		1000
#define GIVING_MS	1000
#define AHEAD_MS	500
#define ASKING_MS	300
#define BOOST_MS	3000
#define PAGING_KB_S	1024
/* On a slow disk, few faults cost much time. */
#define STALL_PERCENT	10
#define STALL_KB_S	64
#define GROWTH_PAGES	(4 * PAGES_PER_MB)

/* The kernel looks ten times a window. Older ones take no window under 500 ms. */
static int open_trigger(void)
{
	static const char *const triggers[] = { "some 2000 100000", "some 2000 500000" };
	int fd = open("/proc/pressure/memory", O_RDWR | O_NONBLOCK | O_CLOEXEC);

	if (fd < 0)
		return -1;
	for (size_t i = 0; i < sizeof(triggers) / sizeof(*triggers); i++)
		if (write(fd, triggers[i], strlen(triggers[i]) + 1) > 0)
			return fd;
	close(fd);
	return -1;
}

void demand_start(struct demand_brick *demand)
{
	demand->stalls = -1;
	demand->uptime = open("/proc/uptime", O_RDONLY | O_CLOEXEC);
	memstat_open(&demand->memstat);
	boost_workers(false);
}

/* With time to spare, a priority would not speed the balloon, but only delay the programs. */
static bool is_short_of_cpu(const struct demand_brick *demand)
{
	const struct reading *now = &demand->now, *then = &demand->older;

	return (demand->pressure.flags & MEMLEGO_PRESSURE_ASKS) ||
	       (now->idle_ms - then->idle_ms) * 4 < now->at_ms - then->at_ms;
}

void demand_apply(struct demand_brick *demand, const struct memlego_terms *terms)
{
	bool on = terms->flags & MEMLEGO_TERMS_DEMAND;

	if (terms->flags & MEMLEGO_TERMS_BOOST) {
		if (!demand->boosted_until_ms && is_short_of_cpu(demand)) {
			boost_workers(true);
			demand->raised_workers = true;
		}
		/* The agent may die before it says that the hurry is over. */
		demand->boosted_until_ms = now_ms() + BOOST_MS;
	} else if (demand->boosted_until_ms) {
		demand->boosted_until_ms = now_ms();
	}
	if (on && demand->stalls < 0) {
		demand->stalls = open_trigger();
	} else if (!on && demand->stalls >= 0) {
		close(demand->stalls);
		demand->stalls = -1;
	}
	workingset_set_period(on ? terms->scan_ms : 0);
	/* The sizes read so far were of another RAM, or of none. */
	if (terms->ram_mb != demand->terms.ram_mb)
		demand->now.at_ms = 0;
	demand->terms = *terms;
	demand->poll_at_ms = 0;
}

static struct reading take_reading(struct demand_brick *demand)
{
	struct reading now = { .at_ms = now_ms() };

	if (demand->terms.flags & MEMLEGO_TERMS_BURST)
		demand->can_burst = demand->can_burst || burst_prepare();
	now.memory = memstat_read(&demand->memstat);
	now.prefetched = prefetch_count();
	now.idle_ms = idle_read_ms(demand->uptime);
	now.stalled_us = demand->stalls < 0 ? 0 : stalls_read_us(demand->stalls);
	if (demand->can_burst)
		zones_read(&demand->zones);
	now.size = (int64_t)demand->terms.ram_mb * PAGES_PER_MB - now.memory.ballooned +
		   demand->zones.movable;
	return now;
}

/* What the guest's programs hold. Neither the balloon nor swapping changes it. */
static int64_t footprint(const struct reading *reading)
{
	return reading->size - reading->memory.available + reading->memory.swapped;
}

static int64_t refaults(const struct reading *reading)
{
	return reading->memory.swap_ins - reading->prefetched + reading->memory.file_refaults;
}

static uint32_t kb_per_second(const struct demand_brick *demand, int64_t pages)
{
	return MAX(pages, 0) * 4000 / MAX(demand->now.at_ms - demand->older.at_ms, RATE_MS);
}

static uint32_t mb(int64_t pages)
{
	return (MAX(pages, 0) + PAGES_PER_MB / 2) / PAGES_PER_MB;
}

static struct memlego_pressure describe(const struct demand_brick *demand,
					const struct reading *before)
{
	const struct reading *now = &demand->now, *then = &demand->older;
	int64_t grown = footprint(now) - footprint(before);
	struct coldness cold = workingset_coldness(&now->memory);

	return (struct memlego_pressure){
		.flags = (demand->terms.ram_mb ? MEMLEGO_PRESSURE_HAS_TERMS : 0) |
			 (demand->stalls >= 0 ? MEMLEGO_PRESSURE_HAS_PSI : 0) |
			 (cold.known ? MEMLEGO_PRESSURE_SCANNED : 0) |
			 (demand->can_burst ? MEMLEGO_PRESSURE_CAN_BURST : 0),
		.ballooned_mb = mb(now->memory.ballooned),
		.movable_mb = mb(demand->zones.movable),
		.free_mb = mb(now->memory.free),
		.available_mb = mb(now->memory.available),
		.swap_free_mb = mb(now->memory.swap_free),
		.swapped_mb = mb(now->memory.swapped),
		.hot_anon_mb = cold.known ? mb(now->memory.anon - cold.anon) : 0,
		.hot_file_mb = cold.known ? mb(now->memory.file - cold.file) : 0,
		.cold_anon_mb = mb(cold.anon),
		.refault_kb_s = kb_per_second(demand, refaults(now) - refaults(then)),
		.swap_out_kb_s = kb_per_second(demand,
					       now->memory.swap_outs - then->memory.swap_outs),
		.stall_percent = !then->stalled_us ? 0 : MAX(now->stalled_us - then->stalled_us, 0) /
				 10 / MAX(now->at_ms - then->at_ms, RATE_MS),
		.prefetched_mb = mb(now->prefetched),
		.growth_kb_s = grown < GROWTH_PAGES ? 0 :
			       grown * 4000 / MAX(now->at_ms - before->at_ms, BUSY_POLL_MS),
	};
}

static int64_t watermark(const struct demand_brick *demand)
{
	return demand->now.size * demand->terms.low_percent / 100;
}

/* How many more pages the guest can take before it is at the watermark. */
static int64_t headroom(const struct demand_brick *demand)
{
	const struct memory *now = &demand->now.memory;
	int64_t hot_cache = (int64_t)demand->pressure.hot_file_mb * PAGES_PER_MB;

	return MAX(now->available - hot_cache, MIN(now->free, now->available)) - watermark(demand);
}

bool demand_is_faulting(const struct demand_brick *demand)
{
	const struct memlego_pressure *pressure = &demand->pressure;

	return pressure->refault_kb_s >=
	       (pressure->stall_percent >= STALL_PERCENT ? STALL_KB_S : PAGING_KB_S);
}

static bool is_in_need(const struct demand_brick *demand, bool stalled)
{
	const struct reading *now = &demand->now;

	if (now->memory.free < watermark(demand) && demand_is_faulting(demand))
		return true;
	if (headroom(demand) >= 0)
		return headroom(demand) < (int64_t)demand->pressure.growth_kb_s * AHEAD_MS / 4000;
	/* A donor stalls too, in making room for its balloon. */
	return footprint(now) - demand->least_footprint >= GROWTH_PAGES ||
	       (stalled && now->at_ms - demand->shrunk_at_ms > GIVING_MS);
}

static int64_t next_poll_ms(const struct demand_brick *demand, const struct reading *before)
{
	const struct reading *now = &demand->now;

	if (!(demand->terms.flags & MEMLEGO_TERMS_DEMAND))
		return IDLE_POLL_MS;
	if (footprint(now) - footprint(before) >= PAGES_PER_MB ||
	    now->size - before->size >= PAGES_PER_MB)
		return BUSY_POLL_MS;
	if (demand->pressure.flags & MEMLEGO_PRESSURE_ASKS)
		return ASKING_POLL_MS;
	return MIN(MAX(headroom(demand) / FILL_PAGES_PER_MS, MIN_POLL_MS(demand)), IDLE_POLL_MS);
}

void demand_poll(struct demand_brick *demand, bool stalled)
{
	struct reading before = demand->now, now = take_reading(demand);

	if (!before.at_ms) {
		before = demand->older = demand->old = now;
		demand->least_footprint = footprint(&now);
	} else if (now.at_ms - demand->old.at_ms >= RATE_MS) {
		demand->older = demand->old;
		demand->old = now;
	}
	if (now.size < before.size)
		demand->shrunk_at_ms = now.at_ms;
	demand->now = now;
	demand->pressure = describe(demand, &before);

	if ((demand->terms.flags & MEMLEGO_TERMS_DEMAND) && is_in_need(demand, stalled))
		demand->asked_at_ms = now.at_ms;
	if (demand->asked_at_ms == now.at_ms || headroom(demand) >= GROWTH_PAGES ||
	    footprint(&now) < demand->least_footprint)
		demand->least_footprint = footprint(&now);
	if (now.at_ms - demand->asked_at_ms < ASKING_MS)
		demand->pressure.flags |= MEMLEGO_PRESSURE_ASKS;

	if (demand->boosted_until_ms && now.at_ms >= demand->boosted_until_ms) {
		if (demand->raised_workers)
			boost_workers(false);
		demand->raised_workers = false;
		demand->boosted_until_ms = 0;
	}
	demand->poll_at_ms = now.at_ms + next_poll_ms(demand, &before);
}

bool demand_is_news(const struct demand_brick *demand, const struct memlego_pressure *sent)
{
	const struct memlego_pressure *now = &demand->pressure;
	int64_t step_mb = MAX(mb(demand->now.size) / 64, 4);

#define MOVED(size) (llabs((int64_t)now->size - sent->size) >= step_mb)
	if (now->flags != sent->flags || (now->flags & MEMLEGO_PRESSURE_ASKS))
		return true;
	return (demand->terms.flags & MEMLEGO_TERMS_DEMAND) &&
	       (now->growth_kb_s != sent->growth_kb_s ||
		MOVED(available_mb) || MOVED(ballooned_mb) || MOVED(movable_mb) ||
		MOVED(cold_anon_mb) || MOVED(hot_anon_mb) || MOVED(hot_file_mb));
#undef MOVED
}
