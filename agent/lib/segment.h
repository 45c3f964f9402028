/* SPDX-License-Identifier: Apache-2.0 */
#ifndef LIBMEMLEGO_SEGMENT_H
#define LIBMEMLEGO_SEGMENT_H

#include <stdbool.h>
#include <stddef.h>
#include <memlego/ioctl.h>

struct segment {
	void *base;
	size_t size;
	int fd;
	const volatile __u32 *status;	/* the module's page: not zero once this is a private copy */
	bool is_reported;		/* that, by a call that has failed */
	char name[MEMLEGO_NAME_BYTES];
};

/* In the package memlego-vault: mmap() and munmap(), with a guard if $MEMLEGO_GUARD is set. */
#pragma GCC visibility push(default)
void *__memlego_guard_map(int fd, size_t size, const char *name);
int __memlego_guard_unmap(void *base, size_t size);
#pragma GCC visibility pop

bool segment_open(struct segment *segment, const char *name, size_t size);
/* Leaves errno as it is. */
void segment_close(struct segment *segment);

/* Sets errno. The first time, it also writes a line to standard error and returns true. */
__attribute__((cold)) bool segment_report_private(struct segment *segment);

static inline bool segment_is_private(const struct segment *segment)
{
	return __builtin_expect(*segment->status, 0);
}

#endif
