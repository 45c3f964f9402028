/* SPDX-License-Identifier: Apache-2.0 */
#ifndef LIBMEMLEGO_SEGMENT_H
#define LIBMEMLEGO_SEGMENT_H

#include <stdbool.h>
#include <stddef.h>

#pragma GCC visibility push(hidden)

struct segment {
	void *base;
	size_t size;
	int fd;
};

bool segment_open(struct segment *segment, const char *name, size_t size);
/* Leaves errno as it is. */
void segment_close(struct segment *segment);

#pragma GCC visibility pop

#endif
