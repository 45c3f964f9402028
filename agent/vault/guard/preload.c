// SPDX-License-Identifier: Apache-2.0
/* The functions of the C library that libmemlego-guard.so replaces. */

#include <errno.h>
#include <malloc.h>
#include <stdlib.h>
#include <string.h>

#include "guard.h"
#include "heap.h"
#include "message.h"
#include "page.h"

#pragma GCC visibility push(default)

#define CALLER __builtin_return_address(0)

/* glibc's own, under its other name. */
int __sigaction(int number, const struct sigaction *action, struct sigaction *old);

/* What the program believes SIGSEGV to do. */
static struct sigaction theirs;

void *malloc(size_t size)
{
	return heap_allocate(size, HEAP_ALIGNMENT, false, CALLER);
}

void *calloc(size_t count, size_t each)
{
	size_t size;

	if (__builtin_mul_overflow(count, each, &size))
		size = SIZE_MAX;
	return heap_allocate(size, HEAP_ALIGNMENT, true, CALLER);
}

void free(void *address)
{
	if (address)
		heap_free(address);
}

void *realloc(void *address, size_t size)
{
	size_t old;
	void *moved;

	if (address && !size) {
		heap_free(address);
		return NULL;
	}
	if (address && heap_resize(address, size))
		return address;
	moved = heap_allocate(size, HEAP_ALIGNMENT, false, CALLER);
	if (moved && address) {
		old = heap_size(address);
		memcpy(moved, address, old < size ? old : size);
		heap_free(address);
	}
	return moved;
}

size_t malloc_usable_size(void *address)
{
	return address ? heap_size(address) : 0;
}

static void *allocate_aligned(size_t alignment, size_t size, const void *caller)
{
	if (alignment & (alignment - 1))
		return fail(EINVAL, NULL);
	return heap_allocate(size, alignment > HEAP_ALIGNMENT ? alignment : HEAP_ALIGNMENT, false,
			     caller);
}

void *aligned_alloc(size_t alignment, size_t size)
{
	return allocate_aligned(alignment, size, CALLER);
}

__attribute__((alias("aligned_alloc"), copy(aligned_alloc))) void *memalign(size_t, size_t);

int posix_memalign(void **result, size_t alignment, size_t size)
{
	void *address;

	if (alignment < sizeof(void *))
		return EINVAL;
	address = allocate_aligned(alignment, size, CALLER);
	if (!address)
		return errno;
	*result = address;
	return 0;
}

void *valloc(size_t size)
{
	return allocate_aligned(PAGE, size, CALLER);
}

void *pvalloc(size_t size)
{
	return allocate_aligned(PAGE, page_up(size) < size ? SIZE_MAX : page_up(size), CALLER);
}

static void on_fault(int number, siginfo_t *info, void *context)
{
	struct sigaction action = theirs;

	if (number == SIGSEGV && info->si_code > 0)
		heap_check_fault(info->si_addr, context);
	if (action.sa_flags & SA_RESETHAND)
		theirs.sa_handler = SIG_DFL;
	guard_pass_on(&action, info, context);
}

__attribute__((constructor)) static void watch_faults(void)
{
	struct sigaction ours = theirs;

	ours.sa_sigaction = on_fault;
	ours.sa_flags = (ours.sa_flags | SA_SIGINFO) & ~SA_RESETHAND;
	__sigaction(SIGSEGV, &ours, NULL);
}

/* Servers have handlers of their own, which would otherwise replace ours. */
int sigaction(int number, const struct sigaction *action, struct sigaction *old)
{
	struct sigaction before = theirs;

	if (number != SIGSEGV)
		return __sigaction(number, action, old);
	if (action) {
		theirs = *action;
		watch_faults();
	}
	if (old)
		*old = before;
	return 0;
}

sighandler_t signal(int number, sighandler_t handler)
{
	struct sigaction action = { .sa_handler = handler, .sa_flags = SA_RESTART }, old;

	if (number != SIGSEGV)
		return ssignal(number, handler);
	sigaction(number, &action, &old);
	return old.sa_handler;
}
