// SPDX-License-Identifier: Apache-2.0
/* Named segments, through /dev/memlego-shm. */

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>
#include <memlego/ioctl.h>

#include "memlego.h"
#include "message.h"
#include "page.h"
#include "segment.h"

#pragma weak __memlego_guard_map
#pragma weak __memlego_guard_unmap

_Static_assert(MEMLEGO_NAME_MAX + 1 == MEMLEGO_NAME_BYTES, "the header and the module agree");

struct owned {
	struct owned *next;
	struct segment segment;
};

static pthread_mutex_t owned_lock = PTHREAD_MUTEX_INITIALIZER;
static struct owned *all_owned;

/* A module without status pages stays loaded from an upgrade until the next boot. */
static const __u32 no_status;

static bool map_status(struct segment *segment)
{
	int number = ioctl(segment->fd, MEMLEGO_SHM_STATUS_PAGE);
	void *page;

	if (number < 0)
		return errno == ENOTTY;
	page = mmap(NULL, PAGE, PROT_READ, MAP_SHARED, segment->fd, (off_t)number * PAGE);
	if (page != MAP_FAILED)
		segment->status = page;
	return page != MAP_FAILED;
}

static void *map(int fd, size_t size, const char *name)
{
	static bool has_warned;

	if (__memlego_guard_map)
		return __memlego_guard_map(fd, size, name);
	if (secure_getenv("MEMLEGO_GUARD") && !__atomic_test_and_set(&has_warned, __ATOMIC_RELAXED))
		memlego_warn("MEMLEGO_GUARD is set, but segments have no guards without the "
			     "package memlego-vault: run 'sudo memlego-guest vault install'");
	return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
}

bool segment_open(struct segment *segment, const char *name, size_t size)
{
	struct memlego_shm_open request = { .size = size };

	if (!name || strlen(name) > MEMLEGO_NAME_MAX)
		return fail(name ? ENAMETOOLONG : EINVAL, false);
	strcpy(request.name, name);
	*segment = (struct segment){ .base = MAP_FAILED, .status = &no_status };
	strcpy(segment->name, name);
	segment->fd = open("/dev/" MEMLEGO_SHM_NAME, O_RDWR | O_CLOEXEC);
	/* ENOENT is for a segment that does not exist. */
	if (segment->fd < 0)
		return fail(errno == ENOENT ? ENOTCONN : errno, false);
	if (!ioctl(segment->fd, MEMLEGO_SHM_OPEN, &request) && map_status(segment))
		segment->base = map(segment->fd, request.size, name);
	segment->size = request.size;
	if (segment->base == MAP_FAILED)
		segment_close(segment);
	return segment->base != MAP_FAILED;
}

void segment_close(struct segment *segment)
{
	int error = errno;

	if (segment->base != MAP_FAILED)
		(__memlego_guard_unmap ?: munmap)(segment->base, segment->size);
	if (segment->status != &no_status)
		munmap((void *)segment->status, PAGE);
	close(segment->fd);
	errno = error;
}

bool segment_report_private(struct segment *segment)
{
	errno = ENOTCONN;
	if (__atomic_exchange_n(&segment->is_reported, true, __ATOMIC_RELAXED))
		return false;
	memlego_warn("'%s' is no longer shared, as this guest has lost its trust group's region: "
		    "to share again, free or close it and open it anew", segment->name);
	return true;
}

/* For the calls that a private copy still needs, which fail only to report it. */
static bool fails_once(struct segment *segment)
{
	return segment_is_private(segment) && segment_report_private(segment);
}

void *memlego_shm_malloc(const char *name, size_t size)
{
	struct owned *owned = malloc(sizeof(*owned));
	void *base;

	if (!owned || !segment_open(&owned->segment, name, size)) {
		free(owned);
		return NULL;
	}
	base = owned->segment.base;
	pthread_mutex_lock(&owned_lock);
	owned->next = all_owned;
	all_owned = owned;
	pthread_mutex_unlock(&owned_lock);
	return base;
}

static struct owned *find(const void *base, bool unlink)
{
	struct owned **at = &all_owned, *owned;

	pthread_mutex_lock(&owned_lock);
	while (*at && (*at)->segment.base != base)
		at = &(*at)->next;
	owned = *at;
	if (owned && unlink)
		*at = owned->next;
	pthread_mutex_unlock(&owned_lock);
	if (!owned)
		errno = EINVAL;
	return owned;
}

int memlego_shm_free(void *segment)
{
	struct owned *owned;
	bool fails;

	if (!segment)
		return 0;
	owned = find(segment, true);
	if (!owned)
		return -1;
	fails = fails_once(&owned->segment);
	segment_close(&owned->segment);
	free(owned);
	return fails ? -1 : 0;
}

size_t memlego_shm_size(const void *segment)
{
	struct owned *owned = find(segment, false);

	return owned && !fails_once(&owned->segment) ? owned->segment.size : 0;
}

int memlego_shm_owners(const void *segment)
{
	struct owned *owned = find(segment, false);
	int owners = owned ? ioctl(owned->segment.fd, MEMLEGO_SHM_OWNERS) : -1;

	if (owned && owners < 0 && errno == ENOTCONN)
		segment_report_private(&owned->segment);
	return owners;
}
