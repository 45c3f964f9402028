/* SPDX-License-Identifier: Apache-2.0 */
#ifndef LIBMEMLEGO_GUARD_SEGMENTS_H
#define LIBMEMLEGO_GUARD_SEGMENTS_H

#include <stddef.h>

#pragma GCC visibility push(hidden)

/* As mmap() of a whole segment and munmap(), but with a guard if $MEMLEGO_GUARD is set. */
void *guard_map_segment(int fd, size_t size, const char *name);
void guard_unmap_segment(void *base, size_t size);

#pragma GCC visibility pop

#endif
