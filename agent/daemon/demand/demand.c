// SPDX-License-Identifier: Apache-2.0
/*
 * The demand brick's side of the daemon: it notices that the guest needs
 * memory, and leaves to the host how much it should have.
 */

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "demand.h"

#define BUSY_POLL_MS	40
#define IDLE_POLL_MS	1000
/* As often as an idle daemon speaks, so that it wakes once for both. */
#define REST_POLL_MS	8000
/* With a trigger for stalls, an idle guest need not watch its watermark closely. */
#define MIN_POLL_MS	(demand.stalls < 0 ? 100 : 250)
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
#define REPORT_GAP_MS	30

static struct {
	int stalls;			/* polls urgent on a stall; -1 without PSI */
	bool stalled;			/* it has, since the last poll */
	int64_t poll_at_ms;
	struct memstat memstat;
	struct zones zones;
	int uptime;
	uint32_t ram_mb;		/* that the readings were taken with */
	bool raised_workers;
	struct reading older, old;	/* rates are taken since the older */
	int64_t least_footprint;	/* since it last asked */
	int64_t shrunk_at_ms, asked_at_ms, boosted_until_ms;
} demand = { .stalls = -1 };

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

static void demand_start(void)
{
	demand.uptime = open("/proc/uptime", O_RDONLY | O_CLOEXEC);
	memstat_open(&demand.memstat);
	boost_workers(false);
}

/* With time to spare, a priority would not speed the balloon, but only delay the programs. */
static bool is_short_of_cpu(void)
{
	const struct reading *now = &guest.now, *then = &demand.older;

	return (guest.pressure.flags & MEMLEGO_PRESSURE_ASKS) ||
	       (now->idle_ms - then->idle_ms) * 4 < now->at_ms - then->at_ms;
}

static bool demand_receive(const struct message *message)
{
	const struct memlego_terms *terms = &guest.terms;
	bool on = terms->flags & MEMLEGO_TERMS_DEMAND;

	if (message->type != MEMLEGO_TERMS)
		return false;
	if (terms->flags & MEMLEGO_TERMS_BOOST) {
		if (!demand.boosted_until_ms && is_short_of_cpu()) {
			boost_workers(true);
			demand.raised_workers = true;
		}
		/* The agent may die before it says that the boost is over. */
		demand.boosted_until_ms = now_ms() + BOOST_MS;
	} else if (demand.boosted_until_ms) {
		demand.boosted_until_ms = now_ms();
	}
	if (on && demand.stalls < 0) {
		demand.stalls = open_trigger();
	} else if (!on && demand.stalls >= 0) {
		close(demand.stalls);
		demand.stalls = -1;
	}
	workingset_set_trim(terms->flags & MEMLEGO_TERMS_TRIM, (int64_t)terms->min_mb * PAGES_PER_MB);
	workingset_set_period(on ? terms->scan_ms : 0);
	/* The sizes read so far were of another RAM, or of none. */
	if (terms->ram_mb != demand.ram_mb)
		guest.now.at_ms = 0;
	demand.ram_mb = terms->ram_mb;
	demand.poll_at_ms = 0;
	return true;
}

static int64_t burst(const struct reading *reading)
{
	int64_t in_kernel_zones = MAX(reading->zones.kernel - guest.own_kernel_pages, 0);

	return reading->zones.movable + (guest.own_kernel_pages ? in_kernel_zones : 0);
}

static struct reading take_reading(void)
{
	struct reading now = { .at_ms = now_ms() };

	now.memory = memstat_read(&demand.memstat);
	now.prefetched = guest.prefetched;
	now.idle_ms = idle_read_ms(demand.uptime);
	now.stalled_us = demand.stalls < 0 ? 0 : stalls_read_us(demand.stalls);
	if (guest.can_burst)
		zones_read(&demand.zones);
	now.zones = demand.zones.sizes;
	if (guest.bursts_for_kernel) {
		now.memory.free = MAX(now.memory.free - now.zones.movable_free, 0);
		now.memory.available = MIN(now.memory.available, now.zones.kernel_room);
	}
	now.size = (int64_t)guest.terms.ram_mb * PAGES_PER_MB - now.memory.ballooned + burst(&now);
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

static uint32_t kb_per_second(int64_t pages)
{
	return MAX(pages, 0) * 4000 / MAX(guest.now.at_ms - demand.older.at_ms, RATE_MS);
}

static uint32_t mb(int64_t pages)
{
	return (MAX(pages, 0) + PAGES_PER_MB / 2) / PAGES_PER_MB;
}

static struct memlego_pressure describe(const struct reading *before)
{
	const struct reading *now = &guest.now, *then = &demand.older;
	int64_t grown = footprint(now) - footprint(before);
	struct coldness cold = workingset_coldness(&now->memory);

	return (struct memlego_pressure){
		.flags = (guest.terms.ram_mb ? MEMLEGO_PRESSURE_HAS_TERMS : 0) |
			 (demand.stalls >= 0 ? MEMLEGO_PRESSURE_HAS_PSI : 0) |
			 (cold.known ? MEMLEGO_PRESSURE_SCANNED : 0) |
			 (guest.can_burst ? MEMLEGO_PRESSURE_CAN_BURST : 0),
		.ballooned_mb = mb(now->memory.ballooned),
		.burst_mb = mb(burst(now)),
		.free_mb = mb(now->memory.free),
		.available_mb = mb(now->memory.available),
		.swap_free_mb = mb(now->memory.swap_free),
		.swapped_mb = mb(now->memory.swapped),
		.hot_anon_mb = cold.known ? mb(now->memory.anon - cold.anon) : 0,
		.hot_file_mb = cold.known ? mb(now->memory.file - cold.file) : 0,
		.cold_anon_mb = mb(cold.anon),
		.refault_kb_s = kb_per_second(refaults(now) - refaults(then)),
		.swap_out_kb_s = kb_per_second(now->memory.swap_outs - then->memory.swap_outs),
		.stall_percent = !then->stalled_us ? 0 : MAX(now->stalled_us - then->stalled_us, 0) /
				 10 / MAX(now->at_ms - then->at_ms, RATE_MS),
		.prefetched_mb = mb(now->prefetched),
		.growth_kb_s = grown < GROWTH_PAGES ? 0 :
			       grown * 4000 / MAX(now->at_ms - before->at_ms, BUSY_POLL_MS),
	};
}

static int64_t watermark(void)
{
	return guest.now.size * guest.terms.low_percent / 100;
}

/* How many more pages the guest can take before it is at the watermark. */
static int64_t headroom(void)
{
	const struct memory *now = &guest.now.memory;
	int64_t hot_cache = (int64_t)guest.pressure.hot_file_mb * PAGES_PER_MB;

	return MAX(now->available - hot_cache, MIN(now->free, now->available)) - watermark();
}

static bool is_faulting(void)
{
	const struct memlego_pressure *pressure = &guest.pressure;

	return pressure->refault_kb_s >=
	       (pressure->stall_percent >= STALL_PERCENT ? STALL_KB_S : PAGING_KB_S);
}

static bool is_in_need(void)
{
	const struct reading *now = &guest.now;

	if (now->memory.free < watermark() && guest.is_faulting)
		return true;
	if (headroom() >= 0)
		return headroom() < (int64_t)guest.pressure.growth_kb_s * AHEAD_MS / 4000;
	/* A donor stalls too, in making room for its balloon. */
	return footprint(now) - demand.least_footprint >= GROWTH_PAGES ||
	       (demand.stalled && now->at_ms - demand.shrunk_at_ms > GIVING_MS);
}

static int64_t next_poll_ms(const struct reading *before)
{
	const struct reading *now = &guest.now;

	/* Prefetch goes by the readings too. */
	if (guest.terms.flags & MEMLEGO_TERMS_REST)
		return now->memory.swapped < PAGES_PER_MB ? REST_POLL_MS : IDLE_POLL_MS;
	if (!(guest.terms.flags & MEMLEGO_TERMS_DEMAND))
		return IDLE_POLL_MS;
	if (footprint(now) - footprint(before) >= PAGES_PER_MB ||
	    now->size - before->size >= PAGES_PER_MB)
		return BUSY_POLL_MS;
	if (guest.pressure.flags & MEMLEGO_PRESSURE_ASKS)
		return ASKING_POLL_MS;
	return MIN(MAX(headroom() / FILL_PAGES_PER_MS, MIN_POLL_MS), IDLE_POLL_MS);
}

static void demand_poll(void)
{
	struct reading before = guest.now, now = take_reading();

	if (!before.at_ms) {
		before = demand.older = demand.old = now;
		demand.least_footprint = footprint(&now);
	} else if (now.at_ms - demand.old.at_ms >= RATE_MS) {
		demand.older = demand.old;
		demand.old = now;
	}
	if (now.size < before.size)
		demand.shrunk_at_ms = now.at_ms;
	guest.now = now;
	guest.pressure = describe(&before);
	guest.is_faulting = is_faulting();
	guest.readings++;

	if ((guest.terms.flags & MEMLEGO_TERMS_DEMAND) && is_in_need())
		demand.asked_at_ms = now.at_ms;
	if (demand.asked_at_ms == now.at_ms || headroom() >= GROWTH_PAGES ||
	    footprint(&now) < demand.least_footprint)
		demand.least_footprint = footprint(&now);
	if (now.at_ms - demand.asked_at_ms < ASKING_MS)
		guest.pressure.flags |= MEMLEGO_PRESSURE_ASKS;

	if (demand.boosted_until_ms && now.at_ms >= demand.boosted_until_ms) {
		if (demand.raised_workers)
			boost_workers(false);
		demand.raised_workers = false;
		demand.boosted_until_ms = 0;
	}
	demand.poll_at_ms = now.at_ms + next_poll_ms(&before);
}

/* Whether the host should hear of the pressure now, when it was last @sent that. */
static bool has_changed(const struct memlego_pressure *sent)
{
	const struct memlego_pressure *now = &guest.pressure;
	int64_t step_mb = MAX(mb(guest.now.size) / 64, 4);

#define MOVED(size) (llabs((int64_t)now->size - sent->size) >= step_mb)
	if (now->flags != sent->flags || (now->flags & MEMLEGO_PRESSURE_ASKS))
		return true;
	return (guest.terms.flags & MEMLEGO_TERMS_DEMAND) &&
	       (now->growth_kb_s != sent->growth_kb_s ||
		MOVED(available_mb) || MOVED(ballooned_mb) || MOVED(burst_mb) ||
		MOVED(cold_anon_mb) || MOVED(hot_anon_mb) || MOVED(hot_file_mb));
#undef MOVED
}

static bool has_stalled(void)
{
	struct pollfd trigger = { .fd = demand.stalls, .events = POLLPRI };

	return demand.stalled || poll(&trigger, 1, 0) > 0;
}

static void demand_run(void)
{
	static struct report_timer timer = { .gap_ms = REPORT_GAP_MS };
	static struct memlego_pressure sent;
	bool is_polling = demand.stalled || now_ms() >= demand.poll_at_ms;

	if (is_polling) {
		demand.stalled = has_stalled();
		demand_poll();
	}
	demand.stalled = false;
	if (report_is_due(&timer, is_polling && has_changed(&sent))) {
		sent = guest.pressure;
		channel_send(MEMLEGO_PRESSURE, &sent, sizeof(sent));
	}
	wake_at(demand.poll_at_ms);
	/* A stall is no news while the guest asks, and its programs need the CPU. */
	if (!(guest.terms.flags & MEMLEGO_TERMS_REST) && !(guest.pressure.flags & MEMLEGO_PRESSURE_ASKS))
		wake_on(demand.stalls, POLLPRI, &demand.stalled);
}

static struct brick_status demand_status(struct status *status)
{
	(void)status;
	return (struct brick_status){ guest.terms.flags & MEMLEGO_TERMS_DEMAND, NULL };
}

const struct brick demand_brick = {
	.name = "demand",
	.start = demand_start,
	.receive = demand_receive,
	.run = demand_run,
	.status = demand_status,
};
