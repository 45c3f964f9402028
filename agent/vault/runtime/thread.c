// SPDX-License-Identifier: Apache-2.0
/* A thread's sensitive frames and registered buffers. A signal handler may enter at any point. */

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

#include "internal.h"
#include "message.h"
#include "page.h"

#define ONE_FRAME ((union vault_mark){ .depth = 1, .visible = 1 }.word)
#define NOTHING_TO_WIPE UINTPTR_MAX

__thread struct vault_thread *vault_thread;

static pthread_key_t exit_key;

static void forget(struct vault_buffer *buffer)
{
	uintptr_t start = (uintptr_t)buffer->start, end = start + buffer->size;

	buffer->start = NULL;
	vault_fence();
	vault_thread->buffer_count--;
	/* The pages at its ends may hold another secret too. */
	if (page_up(start) < page_down(end)) {
		munlock((void *)page_up(start), page_down(end) - page_up(start));
		vault_thread->locked_end = 0;
	}
}

/* pthread_exit() and cancellation return from nothing, much as a longjmp() to the start. */
static void at_thread_exit(void *state)
{
	struct vault_thread *thread = state;
	struct vault_buffer *buffer;

	vault_for_each_buffer(buffer, thread)
		forget(buffer);
	__memlego_vault_landed(0);
	vault_thread = NULL;
	vault_fence();
	munmap(thread, sizeof(*thread));
}

static void watch_exits(void)
{
	pthread_key_create(&exit_key, at_thread_exit);
}

struct vault_thread *vault_self(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	struct vault_thread *thread = vault_thread;

	if (thread)
		return thread;
	thread = mmap(NULL, sizeof(*thread), PROT_READ | PROT_WRITE,
		      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
	if (thread == MAP_FAILED)
		return NULL;
	vault_thread = thread;
	pthread_once(&once, watch_exits);
	pthread_setspecific(exit_key, thread);
	return thread;
}

/* So that a frame is not swapped out while it is visible. It stays locked for the next one. */
static void lock_frame(struct vault_thread *thread, uintptr_t bottom, uintptr_t top)
{
	uintptr_t start = page_down(bottom), end = page_up(top);

	if (start >= thread->locked_start && end <= thread->locked_end)
		return;
	/* A stack whose lowest page is locked would grow locked, and only to RLIMIT_MEMLOCK. */
	(void)*(volatile char *)(bottom - VAULT_MARGIN);
	if (mlock((void *)start, end - start))
		memlego_fatal("cannot lock a sensitive frame in RAM (%m): raise 'ulimit -l'");
	if (start <= thread->locked_end && end >= thread->locked_start) {
		start = start < thread->locked_start ? start : thread->locked_start;
		end = end > thread->locked_end ? end : thread->locked_end;
	}
	thread->locked_end = 0;
	vault_fence();
	thread->locked_start = start;
	vault_fence();
	thread->locked_end = end;
}

void vault_lock_again(void)
{
	struct vault_thread *thread = vault_thread;
	struct vault_buffer *buffer;
	struct vault_frame *frame;

	if (!thread)
		return;
	thread->locked_end = 0;
	vault_for_each_visible(frame, thread)
		lock_frame(thread, frame->bottom, vault_top(frame));
	vault_for_each_buffer(buffer, thread)
		if (mlock(buffer->start, buffer->size))
			memlego_fatal(
				"cannot lock a registered buffer in RAM (%m): raise 'ulimit -l'");
}

void __memlego_vault_enter(uintptr_t *return_slot, char *area, const struct vault_layout *layout)
{
	struct vault_thread *thread = vault_self();
	struct vault_frame *frame;

	if (!thread)
		memlego_fatal("the vault has no memory for a new thread");
	if (thread->now.depth == VAULT_MOST_FRAMES)
		memlego_fatal("sensitive functions are nested %d deep, which is the most",
			     VAULT_MOST_FRAMES);
	lock_frame(thread, vault_caller_sp(), (uintptr_t)(return_slot + 1));
	frame = &thread->frames[thread->now.depth];
	thread->now.word += ONE_FRAME;
	vault_fence();
	frame->bottom = vault_caller_sp();
	frame->return_address = *return_slot;
	frame->area = area;
	frame->layout = layout;
	vault_fence();
	frame->return_slot = return_slot;
}

void vault_fatal_stray_frame(void)
{
	memlego_fatal("a sensitive function was left without returning: build the code that calls "
		     "setjmp() with the vault's plugin, and do not switch stacks under one");
}

uintptr_t vault_leave(uintptr_t *return_slot)
{
	struct vault_thread *thread = vault_thread;
	struct vault_frame *frame;
	uintptr_t bottom;

	if (!thread->now.visible)
		vault_fatal_stray_frame();
	frame = &thread->frames[thread->now.depth - 1];
	if (frame->return_slot != return_slot)
		vault_fatal_stray_frame();
	bottom = frame->bottom;
	frame->return_slot = NULL;
	vault_fence();
	thread->now.word -= ONE_FRAME;
	return bottom - VAULT_MARGIN;
}

uint64_t __memlego_vault_mark(void)
{
	return vault_thread ? vault_thread->now.word : 0;
}

/* The calls since the mark will not return, and only their return could restore what they hid. */
static void drop_calls(struct vault_thread *thread, union vault_mark mark)
{
	struct vault_buffer *buffer;
	bool is_lost = mark.visible;

	if (ioctl(vault_device(-1), MEMLEGO_VAULT_DROP, (unsigned long)mark.level) <= 0)
		return;
	vault_for_each_buffer(buffer, thread)
		is_lost |= !buffer->is_visible && buffer->level > mark.level;
	if (is_lost)
		memlego_fatal(
			"a longjmp() out of an untrusted function has lost a hidden frame or "
			"buffer that is still in use: call setjmp() inside an untrusted function");
}

/* All but the margin below sp, where this function's own frame is. */
static void wipe_dead(const struct vault_frame *frame, uintptr_t sp)
{
	uintptr_t start = frame->bottom - VAULT_MARGIN, end = vault_top(frame);
	stack_t alternate = { 0 };

	sigaltstack(NULL, &alternate);
	if (alternate.ss_flags || frame->bottom - (uintptr_t)alternate.ss_sp >= alternate.ss_size)
		end = end < sp - VAULT_MARGIN ? end : sp - VAULT_MARGIN;
	if (start < end)
		explicit_bzero((void *)start, end - start);
}

uintptr_t vault_landed(uint64_t word, uintptr_t sp)
{
	struct vault_thread *thread = vault_thread;
	union vault_mark mark = { .word = word };
	int error;

	if (!thread || thread->now.word == word)
		return NOTHING_TO_WIPE;
	error = errno;
	if (thread->now.level > mark.level)
		drop_calls(thread, mark);
	for (unsigned int i = mark.depth; i < thread->now.depth; i++) {
		struct vault_frame frame = thread->frames[i];

		thread->frames[i].return_slot = NULL;
		if (frame.return_slot)
			wipe_dead(&frame, sp);
	}
	vault_fence();
	thread->now = mark;
	errno = error;
	return sp - VAULT_MARGIN;
}

int memlego_vault_register(void *start, size_t size)
{
	struct vault_thread *thread = vault_device(-1) < 0 ? NULL : vault_self();
	struct vault_buffer *buffer;

	if (!thread)
		return -1;
	if (!start || !size || (uintptr_t)start + size < size)
		return fail(EINVAL, -1);
	vault_for_each_buffer(buffer, thread) {
		if ((char *)start < buffer->start + buffer->size &&
		    buffer->start < (char *)start + size)
			return fail(EEXIST, -1);
	}
	if (thread->buffer_count == MEMLEGO_VAULT_BUFFERS)
		return fail(ENOSPC, -1);
	if (mlock(start, size))
		return -1;
	for (buffer = thread->buffers; buffer->start; buffer++)
		;
	*buffer = (struct vault_buffer){ .size = size, .is_visible = true };
	thread->buffer_count++;
	vault_fence();
	buffer->start = start;
	return 0;
}

int memlego_vault_unregister(void *start)
{
	struct vault_thread *thread = vault_self();
	struct vault_buffer *buffer;

	if (!thread)
		return -1;
	vault_for_each_buffer(buffer, thread) {
		if (buffer->start != start)
			continue;
		if (!buffer->is_visible)
			return fail(EBUSY, -1);
		explicit_bzero(start, buffer->size);
		forget(buffer);
		return 0;
	}
	return fail(EINVAL, -1);
}
