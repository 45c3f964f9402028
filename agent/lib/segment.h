/* SPDX-License-Identifier: Apache-2.0 */
#ifndef LIBMEMLEGO_SEGMENT_H
#define LIBMEMLEGO_SEGMENT_H

#include <stdbool.h>
#include <stddef.h>
#include <memlego/ioctl.h>

#pragma GCC visibility push(hidden)

struct segment {
	void *base;
	size_t size;
	int fd;
	const volatile __u32 *status;	/* the module's page: not zero once this is a private copy */
	bool is_told;			/* of that, by a call that has failed */
	char name[MEMLEGO_NAME_BYTES];
};

bool segment_open(struct segment *segment, const char *name, size_t size);
/* Leaves errno as it is. */
void segment_close(struct segment *segment);

/* Sets errno. The first time, it also writes a line to standard error and returns true. */
__attribute__((cold)) bool segment_tell_cut_off(struct segment *segment);

static inline bool segment_is_cut_off(const struct segment *segment)
{
	return __builtin_expect(*segment->status, 0);
}

#pragma GCC visibility pop

#endif
