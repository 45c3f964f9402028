// SPDX-License-Identifier: Apache-2.0
/* The cache brick's side of the daemon. The cache goes on working without it. */

#include <err.h>
#include <fcntl.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cache.h"
#include "module.h"
#include "system.h"

#define FILLING_POLL_MS	200
#define STEADY_POLL_MS	1000
#define OFF_POLL_MS	60000
#define CHECK_WAIT_MS	3000
#define CHUNK_BLOCKS	512
#define STEP_CHUNKS	8

static void sync_soon(struct cache_brick *cache)
{
	cache->is_synced = false;
	cache->syncing.retry_at_ms = cache->poll_at_ms = 0;
}

void cache_apply(struct cache_brick *cache, const struct cache_offer *offer)
{
	struct memlego_cache_size size = { offer->fields.chunks, offer->fields.most_chunks };
	int control = open(CONTROL_PATH, O_RDWR | O_CLOEXEC);

	/* Now or never: chunks that are not taken are missing from the report, and so returned. */
	if (control >= 0) {
		if (ioctl(control, MEMLEGO_CACHE_RESIZE, &size) && size.chunks)
			warn("resizing the cache");
		close(control);
	}
	if (!cache->has_message || !offer->fields.most_chunks != !cache->offer.fields.most_chunks ||
	    memcmp(offer->disks, cache->offer.disks, sizeof(offer->disks)))
		sync_soon(cache);
	cache->has_message = true;
	cache->offer = *offer;
	cache->poll_at_ms = 0;
}

void cache_refresh(struct cache_brick *cache)
{
	struct stat file = { 0 };

	if (!cache->has_message)
		return;
	stat(CHOICES_PATH, &file);
	if (memcmp(&file.st_ctim, &cache->choices_changed, sizeof(file.st_ctim)))
		sync_soon(cache);
	cache->choices_changed = file.st_ctim;
}

/* A quarter more than it has filled, and never less than it has. */
static uint32_t want(const struct memlego_cache_state *state, uint32_t most_chunks)
{
	uint32_t used = state->stored_blocks / CHUNK_BLOCKS;
	uint32_t ahead = roundup(used + MAX(used / 4, STEP_CHUNKS), STEP_CHUNKS);

	return state->disks ? MIN(MAX(ahead, state->chunks), MIN(most_chunks, state->room_chunks)) : 0;
}

static void read_state(struct cache_brick *cache)
{
	/* Not kept open, which would stand in the way of rmmod. */
	int control = open(CONTROL_PATH, O_RDWR | O_CLOEXEC);
	struct memlego_cache_answer answer = { 0 };

	if (control < 0 || ioctl(control, MEMLEGO_GET_CACHE, &answer))
		answer = (struct memlego_cache_answer){ 0 };
	if (control >= 0)
		close(control);
	/* Whoever has removed the module can stop us before it is back. */
	if (cache->is_synced && answer.state.disks < cache->report.state.disks) {
		cache->is_synced = false;
		cache->syncing.retry_at_ms = now_ms() + 2 * STEADY_POLL_MS;
	}
	cache->report.state = answer.state;
	cache->disks = answer.disks;
}

/*
 * A new disk may have the address of one that has gone, or be a second path to one that
 * is cached. Only the host can tell, so it is asked. If it is silent, nothing is cached.
 */
static void check_new_disks(struct cache_brick *cache)
{
	uint32_t newest = disks_newest_seq(), answered = cache->offer.fields.disk_seq;
	uint32_t *asked = &cache->report.fields.disk_seq;

	*asked = MAX(*asked, MAX(newest, 1));
	if (cache->checked_seq == *asked)
		return;
	/* A host that sends no disk_seq names disks by serial alone. */
	if (answered == *asked || !answered) {
		cache->checked_seq = *asked;
		cache->check_due_ms = 0;
		cache->is_check_overdue = false;
		sync_soon(cache);
	} else if (!cache->check_due_ms) {
		cache->check_due_ms = now_ms() + CHECK_WAIT_MS;
	} else if (!cache->is_check_overdue && now_ms() >= cache->check_due_ms) {
		cache->is_check_overdue = true;
		sync_soon(cache);
	}
}

void cache_maintain(struct cache_brick *cache)
{
	struct memlego_cache_report *fields = &cache->report.fields;
	struct child_job *syncing = &cache->syncing;
	uint64_t misses = cache->report.state.misses;

	if (child_job_collect(syncing, MEMLEGO_CACHE_NO_DISK)) {
		bool failed = syncing->outcome.status > MEMLEGO_CACHE_READY;

		/* What has changed meanwhile may be a disk to drop, and that cannot wait. */
		child_job_back_off(syncing, failed && cache->is_synced);
		cache->is_synced &= !failed;
		fields->status = syncing->outcome.status;
		fields->error = syncing->outcome.error;
		cache->report.state.disks = 0;
	} else if (now_ms() < cache->poll_at_ms) {
		return;
	}
	read_state(cache);
	if (cache->has_message)
		check_new_disks(cache);
	if (cache->has_message && !cache->is_synced && child_job_may_start(syncing)) {
		child_job_start(syncing, disks_sync, cache);
		cache->is_synced = syncing->fd >= 0;
	}
	fields->want = cache->has_message ? want(&cache->report.state, cache->offer.fields.most_chunks) :
				      cache->report.state.chunks;
	cache->poll_at_ms = now_ms() + (!cache->offer.fields.most_chunks ? OFF_POLL_MS :
					misses != cache->report.state.misses ? FILLING_POLL_MS :
					STEADY_POLL_MS);
}

bool cache_is_news(const struct cache_brick *cache, const struct cache_report *sent)
{
	const struct cache_report *now = &cache->report;

	return memcmp(&now->fields, &sent->fields, sizeof(sent->fields)) ||
	       now->state.disks != sent->state.disks || now->state.chunks != sent->state.chunks;
}
