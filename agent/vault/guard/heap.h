/* SPDX-License-Identifier: Apache-2.0 */
#ifndef LIBMEMLEGO_GUARD_HEAP_H
#define LIBMEMLEGO_GUARD_HEAP_H

#include <stdbool.h>
#include <stddef.h>

#define HEAP_ALIGNMENT 16

/* The alignment is a power of two. The caller is for reports. */
void *heap_allocate(size_t size, size_t alignment, bool zeroed, const void *caller);
/* These report and abort if it is no allocation, or its canary has changed. */
void heap_free(void *address);
size_t heap_size(void *address);
/* False if it would have to move. */
bool heap_resize(void *address, size_t size);

/* Reports and aborts if the address is in a guard page. */
void heap_check_fault(const void *address, const void *context);

#endif
