// SPDX-License-Identifier: Apache-2.0
/*
 * userfaultfd protects pages, and the kernel itself lifts that at a write. PAGEMAP_SCAN finds
 * such pages and protects them again in one step, so no thread need stop.
 */

#include <errno.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "internal.h"

/* Linux 6.7's interface, for older headers. */
#ifndef PAGEMAP_SCAN
struct page_region {
	__u64 start, end, categories;
};

struct pm_scan_arg {
	__u64 size, flags, start, end, walk_end, vec, vec_len, max_pages;
	__u64 category_inverted, category_mask, category_anyof_mask, return_mask;
};

#define PAGEMAP_SCAN		_IOWR('f', 16, struct pm_scan_arg)
#define PM_SCAN_WP_MATCHING	(1 << 0)
#define PM_SCAN_CHECK_WPASYNC	(1 << 1)
#define PAGE_IS_WRITTEN		(1 << 1)
#define PAGE_IS_FILE		(1 << 2)
#define PAGE_IS_PRESENT		(1 << 3)
#define PAGE_IS_SWAPPED		(1 << 4)
#define PAGE_IS_PFNZERO		(1 << 5)
#define UFFD_FEATURE_WP_ASYNC	(1 << 15)
#endif

int dirty_scan_start(struct memlego_dirty *dirty)
{
	struct uffdio_api api = { .api = UFFD_API, .features = UFFD_FEATURE_WP_ASYNC };
	/* That needs no privilege, and the kernel's writes are noted all the same. */
	int fd = syscall(SYS_userfaultfd, O_CLOEXEC | UFFD_USER_MODE_ONLY);

	if (fd < 0)
		return errno == EMFILE || errno == ENOMEM ? errno : ENOTSUP;
	if (ioctl(fd, UFFDIO_API, &api)) {
		close(fd);
		return ENOTSUP;
	}
	dirty->userfaultfd = fd;
	return 0;
}

/* The process's own pages that have those categories, from *start on. Holes are left alone. */
static int scan(struct memlego_dirty *dirty, int pagemap, uintptr_t *start, uintptr_t end,
		__u64 categories)
{
	const struct page_region *regions = (void *)dirty->entries;
	struct pm_scan_arg request = {
		.size = sizeof(request),
		.flags = PM_SCAN_WP_MATCHING | PM_SCAN_CHECK_WPASYNC,
		.end = end,
		.vec = (uintptr_t)regions,
		.vec_len = sizeof(dirty->entries) / (sizeof(*regions)),
		.category_inverted = PAGE_IS_FILE | PAGE_IS_PFNZERO,
		.category_mask = PAGE_IS_FILE | PAGE_IS_PFNZERO | categories,
		.category_anyof_mask = PAGE_IS_PRESENT | PAGE_IS_SWAPPED,
	};

	for (; *start < end; *start = request.walk_end) {
		int count, error = 0;

		request.start = *start;
		count = ioctl(pagemap, PAGEMAP_SCAN, &request);
		if (count < 0)
			return errno;
		for (int i = 0; i < count && !error; i++)
			error = dirty_add(&dirty->ranges, regions[i].start, regions[i].end, false);
		if (error)
			return error;
	}
	return 0;
}

static int visit(struct memlego_dirty *dirty, const struct mapping *mapping, int pagemap)
{
	struct uffdio_register watch = {
		.range = { mapping->start, mapping->end - mapping->start },
		.mode = UFFDIO_REGISTER_MODE_WP,
	};
	uintptr_t start = mapping->start;
	int error = EPERM;

	if (!mapping->is_shared) {
		error = scan(dirty, pagemap, &start, mapping->end, PAGE_IS_WRITTEN);
		/* It is new or has moved, so its pages count whatever their bits say. */
		if (error == EPERM && !ioctl(dirty->userfaultfd, UFFDIO_REGISTER, &watch))
			error = scan(dirty, pagemap, &start, mapping->end, 0);
	}
	if (!error || error == ENOMEM || error == EINTR)
		return error;
	/* Shared, or under the program's own userfaultfd, or it has just changed. */
	return mapping->is_writable ? dirty_add(&dirty->ranges, start, mapping->end, true) : 0;
}

int dirty_scan(struct memlego_dirty *dirty)
{
	return dirty_visit(dirty, "maps", visit);
}
