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

#include "guard/segments.h"
#include "memlego.h"
#include "segment.h"

_Static_assert(MEMLEGO_NAME_MAX + 1 == MEMLEGO_NAME_BYTES, "the header and the module agree");

struct owned {
	struct owned *next;
	struct segment segment;
};

static pthread_mutex_t owned_lock = PTHREAD_MUTEX_INITIALIZER;
static struct owned *all_owned;

bool segment_open(struct segment *segment, const char *name, size_t size)
{
	struct memlego_shm_open request = { .size = size };

	if (!name || strlen(name) > MEMLEGO_NAME_MAX) {
		errno = name ? ENAMETOOLONG : EINVAL;
		return false;
	}
	strcpy(request.name, name);
	segment->base = MAP_FAILED;
	segment->fd = open("/dev/" MEMLEGO_SHM_NAME, O_RDWR | O_CLOEXEC);
	if (segment->fd < 0) {
		/* ENOENT is for a segment that does not exist. */
		errno = errno == ENOENT ? ENOTCONN : errno;
		return false;
	}
	if (!ioctl(segment->fd, MEMLEGO_SHM_OPEN, &request))
		segment->base = guard_map_segment(segment->fd, request.size, name);
	segment->size = request.size;
	if (segment->base == MAP_FAILED)
		segment_close(segment);
	return segment->base != MAP_FAILED;
}

void segment_close(struct segment *segment)
{
	int error = errno;

	if (segment->base != MAP_FAILED)
		guard_unmap_segment(segment->base, segment->size);
	close(segment->fd);
	errno = error;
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

	if (!segment)
		return 0;
	owned = find(segment, true);
	if (!owned)
		return -1;
	segment_close(&owned->segment);
	free(owned);
	return 0;
}

size_t memlego_shm_size(const void *segment)
{
	const struct owned *owned = find(segment, false);

	return owned ? owned->segment.size : 0;
}

int memlego_shm_owners(const void *segment)
{
	const struct owned *owned = find(segment, false);

	return owned ? ioctl(owned->segment.fd, MEMLEGO_SHM_OWNERS) : -1;
}
