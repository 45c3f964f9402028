// SPDX-License-Identifier: Apache-2.0
/* An untrusted call: works out which bytes to hide, and takes the call through the gate. */

#include <errno.h>
#include <string.h>

#include "message.h"
#include "internal.h"

#define USUAL_SPANS 6

struct call {
	void (*function)(void *);
	void *closure;
	const struct vault_site *site;
	uintptr_t bottom, top;	/* of the caller's frame; the same unless it asks by hand */
	int error;		/* errno, as the function is to find it */
};

struct spans {
	struct memlego_vault_span *list;
	size_t count, room;
};

/* The end of the gap that begins at `start`, and where the next one may begin. */
static uintptr_t gap_end(const struct vault_given *given, uintptr_t start, uintptr_t end,
			 uintptr_t *next)
{
	*next = end;
	for (unsigned int i = 0; i < given->count; i++) {
		uintptr_t from = (uintptr_t)given->objects[i].start,
			  to = from + given->objects[i].size;

		if (from < to && to > start && from < end) {
			end = from;
			*next = to;
		}
	}
	return end;
}

/* All of that range but what is given. Returns whether anything was left. */
static bool add(struct spans *spans, const struct vault_given *given, const void *first,
		size_t size)
{
	uintptr_t start = (uintptr_t)first, end = start + size, next;
	size_t before = spans->count;

	for (; start < end; start = next) {
		uintptr_t stop = gap_end(given, start, end, &next);

		if (stop > start && spans->count++ < spans->room)
			spans->list[spans->count - 1] =
				(struct memlego_vault_span){ start, stop - start };
	}
	return spans->count > before;
}

static void add_secrets(struct spans *spans, const struct vault_given *given,
			struct vault_thread *thread)
{
	struct vault_buffer *buffer;
	struct vault_frame *frame;

	/* With its marker blank, a callback or a signal handler knows that a thing is hidden. */
	add(spans, given, &thread->now.visible, sizeof(thread->now.visible));
	vault_for_each_visible(frame, thread) {
		if (*frame->return_slot != frame->return_address)
			vault_fatal_stray_frame();
		add(spans, given, (void *)frame->bottom, vault_top(frame) - frame->bottom);
	}
	vault_for_each_buffer(buffer, thread) {
		if (buffer->is_visible && add(spans, given, buffer->start, buffer->size)) {
			add(spans, given, &buffer->is_visible, sizeof(buffer->is_visible));
			buffer->level = thread->now.level + 1;
		}
	}
}

/*
 * Returns how many spans it takes, which may be more than there is room for, or zero if too much
 * is given. It is apart so that its large frame is gone before the hide, which would copy it.
 */
__attribute__((noinline))
static size_t plan(struct vault_thread *thread, const struct call *call, struct spans *spans)
{
	struct vault_given given;

	vault_find_given(thread, call->closure, call->site, &given);
	if (given.is_too_much)
		return 0;
	/* The first ends where the caller's frame begins, and the gate finds its start. */
	spans->list[spans->count++].size = call->bottom;
	add(spans, &given, (void *)call->bottom, call->top - call->bottom);
	add_secrets(spans, &given, thread);
	return spans->count;
}

/* Returns as vault_gate() does. */
static long hide_and_call(struct vault_thread *thread, const struct call *call, int device)
{
	size_t room = USUAL_SPANS + thread->now.visible + 2 * thread->buffer_count;

	for (;;) {
		struct memlego_vault_span list[room];
		size_t count = plan(thread, call, &(struct spans){ list, 0, room });
		struct memlego_vault_hide request = { (uintptr_t)list, count,
						      thread->now.level + 1 };
		long result;

		if (!count)
			return -E2BIG;
		if (count > room) {
			room = count;
			continue;
		}
		errno = call->error;
		thread->now.level++;
		result = vault_gate(device, &request, call->function, call->closure);
		thread->now.level--;
		return result;
	}
}

/* Fails only before the function has run. */
static int run_hidden(const struct call *call)
{
	struct vault_thread *thread = vault_self();
	int device = thread ? vault_device(-1) : -1;
	long result;

	if (device < 0)
		return -1;
	result = hide_and_call(thread, call, device);
	/* The program has closed descriptors that it does not know, as daemons do. */
	if (result == -EBADF || result == -ENOTTY) {
		device = vault_device(device);
		if (device < 0)
			return -1;
		result = hide_and_call(thread, call, device);
	}
	if (result == MEMLEGO_VAULT_OVERWRITTEN)
		memlego_fatal(
			"hidden memory was written to during an untrusted call: if a library "
			"remembers a pointer that it was given, list that function under 'keeps'");
	if (result > 0)
		return 0;
	return fail(-result, -1);
}

void vault_run(void (*function)(void *), void *argument)
{
	uint64_t mark = __memlego_vault_mark();

	function(argument);
	/* A library may have jumped over its callback's frames, to a setjmp() of its own. */
	if (__memlego_vault_mark() != mark)
		__memlego_vault_landed(mark);
}

void vault_fatal_restore(long result)
{
	if (result == -ENOENT)
		memlego_fatal(
			"the vault has nothing to restore: the child of a fork() in an untrusted "
			"function must exit or exec, and not return");
	memlego_fatal("the vault cannot restore after an untrusted call (%s): that must not close "
		     "its descriptor, unmap a registered buffer or switch stacks",
		     strerrordesc_np(-result));
}

int __memlego_vault_needed(const void *callee)
{
	struct vault_thread *thread = vault_thread;
	struct vault_buffer *buffer;
	bool has_secrets;

	if (!thread)
		return false;
	has_secrets = thread->now.visible;
	if (!has_secrets && thread->buffer_count)
		vault_for_each_buffer(buffer, thread)
			has_secrets |= buffer->is_visible;
	return has_secrets && !(callee && vault_trusts(callee));
}

void __memlego_vault_call(void (*thunk)(void *), void *closure, const struct vault_site *site)
{
	uintptr_t sp = vault_caller_sp();

	if (!run_hidden(&(struct call){ thunk, closure, site, sp, sp, errno }))
		return;
	if (errno == EDQUOT)
		memlego_fatal(
			"there is more to hide than the vault's quota allows: raise 'ulimit -l' "
			"or /sys/module/memlego_vault/parameters/quota_kb");
	if (errno == E2BIG)
		memlego_fatal("an untrusted call is given more than %d locals and buffers: "
			     "move some out of the sensitive function", VAULT_MOST_GIVEN - 1);
	if (errno == ENODEV)
		vault_fatal_device();
	memlego_fatal("the vault cannot hide before an untrusted call: %m");
}

int memlego_vault_call(void (*function)(void *), void *argument, size_t size, const void *frame)
{
	uintptr_t sp = vault_caller_sp(), top = (uintptr_t)frame > sp ? (uintptr_t)frame : sp;
	const struct vault_site site = { .size = size };

	if (!function || size != site.size || (size && !argument))
		return fail(EINVAL, -1);
	return run_hidden(&(struct call){ function, argument, &site, sp, top, errno });
}
