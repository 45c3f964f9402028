// SPDX-License-Identifier: Apache-2.0
/*
 * The burst brick's side of the daemon. The stock virtio-mem driver plugs the memory, and
 * this chooses its zone. That is the movable one, as a single kernel allocation can keep a
 * block from going back, unless it is the kernel itself that runs short.
 */

#include <errno.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "core/core.h"

#define MEMORY		"/sys/devices/system/memory"
#define OVERCOMMIT	"/proc/sys/vm/overcommit_memory"
/* A new daemon could not tell the guest's own RAM from burst in the same zone. */
#define OWN_PAGES_PATH	"/run/memlego-kernel-pages"
#define GROWTH_PAGES	(8 * PAGES_PER_MB)
/* Page tables and struct pages take less than this part of any burst. */
#define UPKEEP_PART	32
#define OFFLINE_S	5

static struct {
	uint64_t readings;
	int64_t last_held, held_without_burst;
	struct child_job converting;
} burst = { .converting.fd = -1 };

static void burst_start(void)
{
	char text[24];

	if (read_setting(text, sizeof(text), OWN_PAGES_PATH))
		guest.own_kernel_pages = atoll(text);
}

static bool choose_zone(bool is_for_kernel)
{
	guest.bursts_for_kernel = is_for_kernel;
	return write_setting(MEMORY "/auto_online_blocks",
			     is_for_kernel ? "online_kernel" : "online_movable");
}

/* The driver may be loaded at any time, so this is tried until it works. */
static void burst_prepare(void)
{
	glob_t devices;

	if (guest.can_burst || !(guest.terms.flags & MEMLEGO_TERMS_BURST) ||
	    glob("/sys/bus/virtio/drivers/virtio_mem/virtio*", GLOB_NOSORT, NULL, &devices))
		return;
	globfree(&devices);
	guest.can_burst = choose_zone(false);
}

/* The highest movable block, as the driver fills that next. Its pages must move out first. */
static struct outcome convert_block(const void *unused)
{
	int error = ENOENT;
	glob_t blocks;

	(void)unused;
	if (glob(MEMORY "/memory[0-9]*", 0, NULL, &blocks))
		return (struct outcome){ .error = error };
	for (size_t i = blocks.gl_pathc; i-- && error == ENOENT;) {
		char text[32], state[PATH_MAX];

		if (!read_setting(text, sizeof(text), "%s/valid_zones", blocks.gl_pathv[i]) ||
		    strcmp(text, "Movable\n"))
			continue;
		snprintf(state, sizeof(state), "%s/state", blocks.gl_pathv[i]);
		alarm(OFFLINE_S);
		error = write_setting(state, "offline") ? 0 : errno;
		alarm(0);
		if (!error && !write_setting(state, "online_kernel"))
			error = errno;
	}
	globfree(&blocks);
	return (struct outcome){ .error = error };
}

/* Until that block is back, programs would have neither its free pages nor the kernel's. */
static bool can_empty_highest_block(const struct zone_sizes *zones)
{
	char text[24];
	int64_t block_pages;

	if (!zones->movable || !read_setting(text, sizeof(text), MEMORY "/block_size_bytes"))
		return false;
	block_pages = strtoll(text, NULL, 16) / sysconf(_SC_PAGESIZE);
	return zones->movable_free > (zones->movable - 1) % block_pages;
}

static void note_own_pages(void)
{
	FILE *note;

	if (guest.own_kernel_pages)
		return;
	guest.own_kernel_pages = guest.now.zones.kernel;
	note = fopen(OWN_PAGES_PATH, "we");
	if (note) {
		fprintf(note, "%lld\n", (long long)guest.own_kernel_pages);
		fclose(note);
	}
}

/* Pages that are being reported as free, or reclaimed, look like the kernel's for a moment. */
static int64_t lasting_held(const struct zone_sizes *zones)
{
	int64_t before = burst.last_held;

	burst.last_held = zones->kernel_held - zones->movable / UPKEEP_PART;
	return before ? MIN(before, burst.last_held) : burst.last_held;
}

static void follow_kernel(const struct reading *now)
{
	const struct zone_sizes *zones = &now->zones;
	int64_t held = lasting_held(zones);
	bool is_cramped = zones->kernel_room < zones->kernel / 8, is_growing, is_for_kernel;

	if (!guest.pressure.burst_mb || !burst.held_without_burst)
		burst.held_without_burst = held;
	is_growing = held > burst.held_without_burst + GROWTH_PAGES;
	/* An inflated balloon looks like the kernel's, and comes before any burst. */
	is_for_kernel = now->memory.ballooned < zones->kernel / 8 &&
			(held > zones->kernel / 2 ||
			 (is_growing && (is_cramped || guest.bursts_for_kernel)));
	if (is_for_kernel)
		note_own_pages();
	if (is_for_kernel != guest.bursts_for_kernel)
		choose_zone(is_for_kernel);
	if (is_for_kernel && is_cramped && child_job_may_start(&burst.converting) &&
	    can_empty_highest_block(zones))
		child_job_start(&burst.converting, convert_block, NULL);
}

static void burst_run(void)
{
	burst_prepare();
	if (child_job_collect(&burst.converting, 0))
		child_job_back_off(&burst.converting, burst.converting.outcome.error);
	else if (guest.now.zones.kernel && burst.readings != guest.readings)
		follow_kernel(&guest.now);
	burst.readings = guest.readings;
	wake_on(burst.converting.fd, POLLIN, NULL);
}

/* At once, so that the first answer to the terms has the outcome. */
static bool burst_receive(const struct message *message)
{
	if (message->type == MEMLEGO_TERMS)
		burst_prepare();
	return message->type == MEMLEGO_TERMS;
}

static struct brick_status burst_status(struct status *status)
{
	char mode[4];

	status_add(status->text, "burst   %u MiB beyond that", guest.pressure.burst_mb);
	status_add(status->json, "\"burst_mb\": %u, ", guest.pressure.burst_mb);
	status_add_ceiling(status, "burst", guest.terms.burst_mb);
	status_add(status->text, "\n");
	if (guest.terms.burst_mb && read_setting(mode, sizeof(mode), OVERCOMMIT) && *mode != '1')
		status_add(status->text, "        one allocation can count on it only with "
			   "'sysctl vm.overcommit_memory=1'\n");
	return (struct brick_status){
		guest.terms.flags & MEMLEGO_TERMS_BURST,
		guest.can_burst ? NULL : "virtio_mem is not loaded, or memory cannot be hot-plugged",
	};
}

const struct brick burst_brick = {
	.name = "burst",
	.start = burst_start,
	.receive = burst_receive,
	.run = burst_run,
	.status = burst_status,
};
