// SPDX-License-Identifier: Apache-2.0
/* The pages that a process has written, by whichever method applies. */

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "internal.h"
#include "message.h"
#include "page.h"

#define METHODS (MEMLEGO_DIRTY_SCAN | MEMLEGO_DIRTY_SOFT)
#define START_TIME_FIELD 22

double dirty_now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_BOOTTIME, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

static int read_start_time(struct memlego_dirty *dirty)
{
	int fd = openat(dirty->directory, "stat", O_RDONLY | O_CLOEXEC);
	ssize_t got = fd < 0 ? -1 : read(fd, dirty->text, sizeof(dirty->text) - 1);
	char *field;

	if (fd >= 0)
		close(fd);
	dirty->text[got > 0 ? got : 0] = '\0';
	/* The second field is its name, which may have anything in it. */
	field = strrchr(dirty->text, ')');
	for (int i = 2; field && i < START_TIME_FIELD; i++)
		field = strchr(field + 1, ' ');
	if (!field)
		return ESRCH;
	dirty->since = (double)strtoull(field, &field, 10) / sysconf(_SC_CLK_TCK);
	/* Its size comes next, and is zero for a zombie or a kernel thread. */
	return strtoull(field, NULL, 10) ? 0 : ESRCH;
}

static int attach(struct memlego_dirty *dirty)
{
	snprintf(dirty->text, sizeof(dirty->text), "/proc/%d", dirty->pid);
	dirty->directory = open(dirty->text, O_PATH | O_DIRECTORY | O_CLOEXEC);
	if (dirty->directory >= 0)
		dirty->clear_refs = openat(dirty->directory, "clear_refs", O_WRONLY | O_CLOEXEC);
	if (dirty->clear_refs < 0)
		return errno;
	if (flock(dirty->clear_refs, LOCK_EX | LOCK_NB))
		return errno == EWOULDBLOCK ? EBUSY : errno;
	return read_start_time(dirty);
}

static int choose_method(struct memlego_dirty *dirty, unsigned int allowed)
{
	int error = ENOTSUP;

	/* Only a process itself can have a userfaultfd. */
	if (allowed & MEMLEGO_DIRTY_SCAN && dirty->pid == dirty->opener)
		error = dirty_scan_start(dirty);
	return error == ENOTSUP && allowed & MEMLEGO_DIRTY_SOFT ? dirty_soft_start() : error;
}

/* From an error about a file in /proc to one about the process. */
static int translate(int error)
{
	return error == ENOENT ? ESRCH : error == EACCES ? EPERM : error;
}

struct memlego_dirty *memlego_dirty_open(pid_t pid, unsigned int flags)
{
	struct memlego_dirty_pages pages;
	struct memlego_dirty *dirty;
	int error;

	if (pid < 0 || flags & ~(METHODS | MEMLEGO_DIRTY_BACKLOG))
		return fail(EINVAL, NULL);
	dirty = mmap(NULL, sizeof(*dirty), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1,
		     0);
	if (dirty == MAP_FAILED)
		return NULL;
	dirty->opener = getpid();
	dirty->pid = pid ?: dirty->opener;
	dirty->directory = dirty->clear_refs = dirty->userfaultfd = -1;
	error = attach(dirty) ?: choose_method(dirty, flags & METHODS ?: METHODS);
	if (!error && !(flags & MEMLEGO_DIRTY_BACKLOG) && memlego_dirty_collect(dirty, &pages))
		error = errno;
	if (!error)
		return dirty;
	memlego_dirty_close(dirty);
	return fail(translate(error), NULL);
}

int memlego_dirty_collect(struct memlego_dirty *dirty, struct memlego_dirty_pages *pages)
{
	bool scans;
	double began = dirty_now();
	int error;

	if (!dirty || !pages || dirty->opener != getpid())
		return fail(EINVAL, -1);
	scans = dirty->userfaultfd >= 0;
	dirty->ranges.count = 0;
	error = scans ? dirty_scan(dirty) : dirty_soft_frozen(dirty);
	if (error)
		return fail(translate(error), -1);
	*pages = (struct memlego_dirty_pages){
		.ranges = dirty->ranges.items,
		.count = dirty->ranges.count,
		.seconds = began - dirty->since,
		.method = scans ? MEMLEGO_DIRTY_SCAN : MEMLEGO_DIRTY_SOFT,
	};
	for (size_t i = 0; i < pages->count; i++) {
		const struct memlego_dirty_range *range = &pages->ranges[i];

		*(range->is_assumed ? &pages->assumed : &pages->written) +=
			(range->end - range->start) / PAGE;
	}
	pages->per_second = pages->seconds > 0 ? pages->written / pages->seconds : 0;
	dirty->since = began;
	return 0;
}

void memlego_dirty_close(struct memlego_dirty *dirty)
{
	if (!dirty)
		return;
	/* A child of fork() may still have the descriptor. */
	if (dirty->opener == getpid())
		flock(dirty->clear_refs, LOCK_UN);
	/* Any of them may be -1. */
	close(dirty->userfaultfd);
	close(dirty->clear_refs);
	close(dirty->directory);
	if (dirty->ranges.room)
		munmap(dirty->ranges.items, dirty->ranges.room * sizeof(*dirty->ranges.items));
	munmap(dirty, sizeof(*dirty));
}
