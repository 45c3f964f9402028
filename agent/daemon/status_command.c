// SPDX-License-Identifier: Apache-2.0
/* memlego-guestd status: asks the daemon that is running, and prints its answer. */

#include <err.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/un.h>
#include <unistd.h>

#include "status.h"

#define EXIT_UNAVAILABLE	4
#define TIMEOUT_S		10
#define BRICKS			6

struct brick {
	const char *name;
	bool is_offered;
	const char *inactive_reason;	/* NULL if it works */
};

static struct status ask(void)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX, .sun_path = STATUS_PATH };
	int fd = socket(AF_UNIX, SOCK_SEQPACKET, 0);
	struct timeval timeout = { .tv_sec = TIMEOUT_S };
	struct status status;
	ssize_t length;

	if (fd < 0)
		err(1, "socket");
	setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout));
	setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout));
	if (connect(fd, (struct sockaddr *)&address, sizeof(address)))
		errx(EXIT_UNAVAILABLE, "the daemon is not running: run 'memlego-guest start'");
	length = recv(fd, &status, sizeof(status), 0);
	close(fd);
	if (length != sizeof(status) || status.version != STATUS_VERSION)
		errx(EXIT_UNAVAILABLE, "the daemon does not answer: run 'memlego-guest start'");
	if (!(status.pressure.flags & MEMLEGO_PRESSURE_HAS_TERMS))
		errx(EXIT_UNAVAILABLE, "no word from the host: if that lasts, ask its operator");
	return status;
}

static const char *swap_inactive_reason(const struct status *status)
{
	switch (status->swap.status) {
	case MEMLEGO_SWAP_ON:
		return NULL;
	case MEMLEGO_SWAP_STARTING:
		return "it is starting";
	case MEMLEGO_SWAP_NO_MODULE:
		return "memlego.ko is not loaded: see 'journalctl -u memlego-module'";
	case MEMLEGO_SWAP_NO_DISK:
		return "no swap disk or partition is on: see 'swapon --show'";
	case MEMLEGO_SWAP_DISK_IN_USE:
		return "swap is too full to take over: free some memory";
	default:
		return "it could not start: see 'journalctl -u memlego-guestd'";
	}
}

static const char *pipe_inactive_reason(const struct status *status)
{
	if (status->pipes.fields.status != MEMLEGO_PIPE_READY)
		return "memlego.ko is not loaded, or too old: see 'journalctl -u memlego-module'";
	return status->pipes.traffic.region_mb ? NULL : "the host has not given it a region yet";
}

static const char *cache_inactive_reason(const struct status *status)
{
	switch (status->cache.fields.status) {
	case MEMLEGO_CACHE_READY:
		return NULL;
	case MEMLEGO_CACHE_OFF:
		if (status->cache.fields.error == EAGAIN)
			return "the host has yet to check a new disk: if that lasts, ask its operator";
		return "it is starting";
	case MEMLEGO_CACHE_NO_DISK:
		return "a disk that was named is missing, or of a kind that cannot be cached";
	case MEMLEGO_CACHE_NO_WINDOW:
		return "it has no room in the window: stop and start the instance";
	default:
		return "memlego.ko is not loaded, or too old: see 'journalctl -u memlego-module'";
	}
}

static void print_cached(const struct status *status, const char *quote)
{
	for (uint32_t i = 0; i < MIN(status->cached.count, MEMLEGO_MAX_DISKS); i++) {
		const struct memlego_device *device = &status->cached.devices[i];
		char path[64], target[PATH_MAX] = "";

		snprintf(path, sizeof(path), "/sys/dev/block/%u:%u", device->major, device->minor);
		if (readlink(path, target, sizeof(target) - 1) < 0)
			strcpy(target, "gone");
		printf("%s%s%s%s", i ? ", " : "", quote, basename(target), quote);
	}
}

static void print_working(const struct brick bricks[BRICKS], const char *quote)
{
	const char *comma = "";

	for (int i = 0; i < BRICKS; i++) {
		if (bricks[i].is_offered && !bricks[i].inactive_reason) {
			printf("%s%s%s%s", comma, quote, bricks[i].name, quote);
			comma = ", ";
		}
	}
}

static uint32_t current_mb(const struct status *status)
{
	return status->terms.ram_mb - status->pressure.ballooned_mb;
}

static uint32_t cache_mb(const struct status *status)
{
	return status->cache.state.chunks << (MEMLEGO_CHUNK_SHIFT - 20);
}

static uint32_t swap_mb(const struct status *status)
{
	uint32_t held_mb = status->held_chunks << (MEMLEGO_CHUNK_SHIFT - 20);

	return held_mb - MIN(held_mb, cache_mb(status));
}

static void print_json(const struct status *status, const struct brick bricks[BRICKS])
{
	const char *comma = "";

	printf("{\"version\": %d, \"ram_mb\": %u, ", STATUS_VERSION, status->terms.ram_mb);
	if (status->terms.min_mb)
		printf("\"min_mb\": %u, ", status->terms.min_mb);
	else
		printf("\"min_mb\": null, ");
	printf("\"current_mb\": %u, \"burst_mb\": %u, \"swap_mb\": %u, \"cache_mb\": %u, ",
	       current_mb(status), status->pressure.movable_mb, swap_mb(status), cache_mb(status));
	printf("\"cache_hits\": %llu, \"cache_misses\": %llu, \"cached_disks\": [",
	       status->cache.state.hits, status->cache.state.misses);
	print_cached(status, "\"");
	printf("], \"bricks\": [");
	print_working(bricks, "\"");
	printf("], \"missing_bricks\": {");
	for (int i = 0; i < BRICKS; i++) {
		if (bricks[i].is_offered && bricks[i].inactive_reason) {
			printf("%s\"%s\": \"%s\"", comma, bricks[i].name, bricks[i].inactive_reason);
			comma = ", ";
		}
	}
	printf("}}\n");
}

static void print_text(const struct status *status, const struct brick bricks[BRICKS])
{
	printf("RAM     %u MiB now, of %u\n", current_mb(status), status->terms.ram_mb);
	if (status->terms.min_mb)
		printf("floor   %u MiB, which is never taken away\n", status->terms.min_mb);
	else
		printf("floor   not told by this host\n");
	printf("burst   %u MiB beyond that\n", status->pressure.movable_mb);
	printf("swap    %u MiB of the host's pool\n", swap_mb(status));
	if (status->cached.count) {
		printf("cache   %u MiB of it, with %llu hits and %llu misses, for ", cache_mb(status),
		       status->cache.state.hits, status->cache.state.misses);
		print_cached(status, "");
		printf("\n");
	} else if (status->is_offered_cache) {
		printf("cache   unused: name a disk with 'memlego-guest cache add DISK'\n");
	}
	printf("bricks  ");
	print_working(bricks, "");
	printf("\n");
	for (int i = 0; i < BRICKS; i++)
		if (bricks[i].is_offered && bricks[i].inactive_reason)
			printf("no %s, as %s\n", bricks[i].name, bricks[i].inactive_reason);
}

int status_show(bool as_json)
{
	const struct status status = ask();
	const bool has_balloon = !access("/sys/bus/virtio/drivers/virtio_balloon", F_OK);
	const bool can_burst = status.pressure.flags & MEMLEGO_PRESSURE_CAN_BURST;
	const struct brick bricks[BRICKS] = {
		{ "balloon", true, has_balloon ? NULL : "virtio_balloon is not loaded" },
		{ "demand", status.terms.flags & MEMLEGO_TERMS_DEMAND, NULL },
		{ "burst", status.terms.flags & MEMLEGO_TERMS_BURST,
		  can_burst ? NULL : "virtio_mem is not loaded, or memory cannot be hot-plugged" },
		{ "swap", status.is_offered_swap, swap_inactive_reason(&status) },
		{ "cache", status.is_offered_cache, cache_inactive_reason(&status) },
		{ "pipe", status.is_member, pipe_inactive_reason(&status) },
	};

	(as_json ? print_json : print_text)(&status, bricks);
	return 0;
}
