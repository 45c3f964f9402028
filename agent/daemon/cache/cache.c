// SPDX-License-Identifier: Apache-2.0
/* The cache brick's side of the daemon. The cache goes on working without it. */

#include <err.h>
#include <errno.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cache.h"

#define FILLING_POLL_MS	200
#define STEADY_POLL_MS	1000
#define OFF_POLL_MS	60000
#define CHECK_WAIT_MS	3000
#define CHUNK_BLOCKS	512
#define STEP_CHUNKS	8
#define REPORT_GAP_MS	200

static struct cache cache = { .syncing.fd = -1, .timer.gap_ms = REPORT_GAP_MS };

static void sync_soon(void)
{
	cache.is_synced = false;
	cache.syncing.retry_at_ms = cache.poll_at_ms = 0;
}

static bool cache_receive(const struct message *message)
{
	static struct cache_offer offer;
	struct memlego_cache_size size;

	if (!parse_cache(message, &offer))
		return remote_receive(message);
	size = (struct memlego_cache_size){ offer.fields.chunks, offer.fields.most_chunks };
	/* Now or never: chunks that are not taken are missing from the report, and so returned. */
	if (module_ioctl(MEMLEGO_CACHE_RESIZE, &size) && size.chunks && errno != ENOENT)
		warn("resizing the cache");
	if (!cache.has_message || !offer.fields.most_chunks != !cache.offer.fields.most_chunks ||
	    memcmp(offer.disks, cache.offer.disks, sizeof(offer.disks)))
		sync_soon();
	cache.has_message = cache.timer.has_changed = true;
	cache.offer = offer;
	cache.poll_at_ms = 0;
	return true;
}

static void check_choices(void)
{
	struct stat file = { 0 };

	if (!cache.has_message)
		return;
	stat(CHOICES_PATH, &file);
	if (memcmp(&file.st_ctim, &cache.choices_changed, sizeof(file.st_ctim)))
		sync_soon();
	cache.choices_changed = file.st_ctim;
}

/* A quarter more than it has filled, and never less than it has. */
static uint32_t want(const struct memlego_cache_state *state, uint32_t most_chunks)
{
	uint32_t used = state->stored_blocks / CHUNK_BLOCKS;
	uint32_t ahead = roundup(used + MAX(used / 4, STEP_CHUNKS), STEP_CHUNKS);

	return state->disks ? MIN(MAX(ahead, state->chunks), MIN(most_chunks, state->room_chunks)) : 0;
}

static void read_state(void)
{
	struct memlego_cache_answer answer = { 0 };

	module_ioctl(MEMLEGO_GET_CACHE, &answer);
	/* Whoever has removed the module can stop us before it is back. */
	if (cache.is_synced && answer.state.disks < cache.report.state.disks) {
		cache.is_synced = false;
		cache.syncing.retry_at_ms = now_ms() + 2 * STEADY_POLL_MS;
	}
	cache.report.state = answer.state;
	cache.disks = answer.disks;
	if (cache.report.remote.fields.session)
		module_ioctl(MEMLEGO_GET_REMOTE, &cache.report.remote.state);
}

/*
 * A new disk may have the address of one that has gone, or be a second path to one that
 * is cached. Only the host can tell, so it is asked. If it is silent, nothing is cached.
 */
static void check_new_disks(void)
{
	uint32_t newest = disks_newest_seq(), answered = cache.offer.fields.disk_seq;
	uint32_t *asked = &cache.report.fields.disk_seq;

	*asked = MAX(*asked, MAX(newest, 1));
	if (cache.checked_seq == *asked)
		return;
	/* A host that sends no disk_seq names disks by serial alone. */
	if (answered == *asked || !answered) {
		cache.checked_seq = *asked;
		cache.check_due_ms = 0;
		cache.is_check_overdue = false;
		sync_soon();
	} else if (!cache.check_due_ms) {
		cache.check_due_ms = now_ms() + CHECK_WAIT_MS;
	} else if (!cache.is_check_overdue && now_ms() >= cache.check_due_ms) {
		cache.is_check_overdue = true;
		sync_soon();
	}
}

/* Give the module its disks, loading it if need be, and bring the report up to date. */
static void update_report(void)
{
	struct memlego_cache_report *fields = &cache.report.fields;
	struct child_job *syncing = &cache.syncing;
	uint64_t misses = cache.report.state.misses;

	if (child_job_collect(syncing, MEMLEGO_CACHE_NO_DISK)) {
		bool failed = syncing->outcome.status > MEMLEGO_CACHE_READY;

		/* What has changed meanwhile may be a disk to drop, and that cannot wait. */
		child_job_back_off(syncing, failed && cache.is_synced);
		cache.is_synced &= !failed;
		fields->status = syncing->outcome.status;
		fields->error = syncing->outcome.error;
		cache.report.state.disks = 0;
	} else if (now_ms() < cache.poll_at_ms) {
		return;
	}
	read_state();
	if (cache.has_message)
		check_new_disks();
	if (cache.has_message && !cache.is_synced && child_job_may_start(syncing)) {
		child_job_start(syncing, disks_sync, &cache);
		cache.is_synced = syncing->fd >= 0;
	}
	fields->want = cache.has_message ? want(&cache.report.state, cache.offer.fields.most_chunks) :
					   cache.report.state.chunks;
	cache.poll_at_ms = now_ms() + (!cache.offer.fields.most_chunks ? OFF_POLL_MS :
					misses != cache.report.state.misses ? FILLING_POLL_MS :
					STEADY_POLL_MS);
}

static bool has_changed(const struct cache_report *now, const struct cache_report *sent)
{
	if (now_ms() >= cache.timer.sent_at_ms + COUNTERS_GAP_MS)
		return memcmp(now, sent, sizeof(*sent));
	return memcmp(&now->fields, &sent->fields, sizeof(sent->fields)) ||
	       memcmp(&now->remote.fields, &sent->remote.fields, sizeof(sent->remote.fields)) ||
	       now->state.disks != sent->state.disks || now->state.chunks != sent->state.chunks;
}

static void cache_run(void)
{
	static struct cache_report sent;

	remote_run(&cache.report.remote.fields);
	update_report();
	if (report_is_due(&cache.timer, has_changed(&cache.report, &sent))) {
		sent = cache.report;
		/* Most guests have no cache, and say nothing of it. */
		if (cache.offer.fields.most_chunks || sent.state.chunks || sent.state.disks)
			channel_send(MEMLEGO_CACHING, &sent, sizeof(sent));
	}
	wake_at(cache.poll_at_ms);
	wake_on(cache.syncing.fd, POLLIN, NULL);
}

static const char *inactive_reason(void)
{
	switch (cache.report.fields.status) {
	case MEMLEGO_CACHE_READY:
		return NULL;
	case MEMLEGO_CACHE_OFF:
		if (cache.report.fields.error == EAGAIN)
			return "the host has yet to check a new disk: if that lasts, ask its operator";
		return "it is starting";
	case MEMLEGO_CACHE_NO_DISK:
		return "a disk that was named is missing, or of a kind that cannot be cached";
	case MEMLEGO_CACHE_NO_WINDOW:
		return "it has no room in the window: stop and start the instance";
	default:
		return MODULE_MISSING;
	}
}

static void add_disk_names(char to[STATUS_BYTES], const char *quote)
{
	for (uint32_t i = 0; i < MIN(cache.disks.count, MEMLEGO_MAX_DISKS); i++) {
		const struct memlego_device *device = &cache.disks.devices[i];
		char path[64], target[PATH_MAX] = "";

		snprintf(path, sizeof(path), "/sys/dev/block/%u:%u", device->major, device->minor);
		if (readlink(path, target, sizeof(target) - 1) < 0)
			strcpy(target, "gone");
		status_add(to, "%s%s%s%s", i ? ", " : "", quote, basename(target), quote);
	}
}

static void add_remote_status(struct status *status)
{
	const struct remote_report *remote = &cache.report.remote;
	uint32_t mb = remote->state.stored_blocks / PAGES_PER_MB;

	if (remote->fields.has_ended)
		return;
	status_add(status->text, "remote  %u MiB of cache on another host, with %llu hits\n",
		   mb, remote->state.hits);
	status_add(status->json, "\"remote_cache_mb\": %u, \"remote_cache_hits\": %llu, ",
		   mb, remote->state.hits);
}

static struct brick_status cache_status(struct status *status)
{
	const struct memlego_cache_state *state = &cache.report.state;
	uint32_t mb = state->chunks << (MEMLEGO_CHUNK_SHIFT - 20);
	uint32_t most_mb = cache.offer.fields.most_chunks << (MEMLEGO_CHUNK_SHIFT - 20);

	/* 'memlego-guest cache' asks for the status when it has changed them. */
	check_choices();
	if (cache.disks.count || most_mb)
		status_add(status->text, "cache   %u MiB of it", mb);
	status_add_ceiling(status, "cache", most_mb);
	if (cache.disks.count) {
		status_add(status->text, ", with %llu hits and %llu misses, for ",
			   state->hits, state->misses);
		add_disk_names(status->text, "");
		status_add(status->text, "\n");
	} else if (most_mb) {
		status_add(status->text, ": name a disk with 'memlego-guest cache add DISK'\n");
	}
	status_add(status->json, "\"cache_mb\": %u, \"cache_hits\": %llu, \"cache_misses\": %llu, "
		   "\"cached_disks\": [", mb, state->hits, state->misses);
	add_disk_names(status->json, "\"");
	status_add(status->json, "], ");
	add_remote_status(status);
	return (struct brick_status){ cache.offer.fields.most_chunks, inactive_reason() };
}

const struct brick cache_brick = {
	.name = "cache",
	.receive = cache_receive,
	.run = cache_run,
	.status = cache_status,
};
