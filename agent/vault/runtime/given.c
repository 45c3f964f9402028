// SPDX-License-Identifier: Apache-2.0
/* Finds the locals and buffers that an untrusted call's arguments lead to. Those stay visible. */

#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#include "internal.h"

struct search {
	struct vault_thread *thread;
	struct vault_given *given;
	bool keeps;
};

static void add(struct vault_given *given, char *start, size_t size, bool has_pointers)
{
	for (unsigned int i = 0; i < given->count; i++)
		if (given->objects[i].start == start && given->objects[i].size == size)
			return;
	if (given->count < VAULT_MOST_GIVEN)
		given->objects[given->count++] = (struct vault_object){ start, size, has_pointers };
	else
		given->is_too_much = true;
}

/* Returns whether it points into a local. */
static bool follow(struct search *search, uintptr_t pointer)
{
	struct vault_buffer *buffer;
	struct vault_frame *frame;

	vault_for_each_buffer(buffer, search->thread)
		if (pointer - (uintptr_t)buffer->start < buffer->size)
			add(search->given, buffer->start, buffer->size, false);
	vault_for_each_visible(frame, search->thread) {
		if (pointer < frame->bottom || pointer >= vault_top(frame))
			continue;
		for (uint32_t i = 0; i < frame->layout->count; i++) {
			const struct vault_local *local = &frame->layout->locals[i];
			char *start = frame->area + local->offset;

			/* Just past its end counts: that is what the gap is for. */
			if (pointer - (uintptr_t)start > local->size)
				continue;
			add(search->given, start, local->size, local->has_pointers);
			frame->area[i] |= search->keeps;
			return true;
		}
	}
	return false;
}

static uintptr_t word_at(const char *bytes)
{
	uintptr_t word;

	memcpy(&word, bytes, sizeof(word));
	return word;
}

static void follow_all(struct search *search, const char *bytes, size_t size)
{
	for (size_t at = 0; at + sizeof(uintptr_t) <= size; at += sizeof(uintptr_t))
		follow(search, word_at(bytes + at));
}

/* A structure outside the sensitive frames. The pointer may be wild, so the kernel reads it. */
static void follow_foreign(struct search *search, uintptr_t address, size_t size)
{
	char copy[512];

	for (size_t at = 0; at < size; at += sizeof(copy)) {
		size_t part = size - at < sizeof(copy) ? size - at : sizeof(copy);
		struct iovec to = { copy, part }, from = { (void *)(address + at), part };
		ssize_t got = process_vm_readv(gettid(), &to, 1, &from, 1, 0);

		if (got <= 0)
			break;
		follow_all(search, copy, got);
	}
	explicit_bzero(copy, sizeof(copy));
}

/* From the object at `next` on. Returns the number of objects. */
static unsigned int follow_objects(struct search *search, unsigned int next)
{
	for (; next < search->given->count; next++) {
		const struct vault_object *object = &search->given->objects[next];

		if (object->has_pointers)
			follow_all(search, object->start, object->size);
	}
	return next;
}

void vault_find_given(struct vault_thread *thread, void *closure, const struct vault_site *site,
		      struct vault_given *given)
{
	struct search search = { thread, given, site->keeps };
	struct vault_frame *frame;
	unsigned int followed;

	given->count = 0;
	given->is_too_much = false;
	add(given, closure, site->size, true);
	for (uint32_t i = 0; i < site->count; i++) {
		uintptr_t pointer = word_at((char *)closure + site->hints[i].offset);

		if (pointer && !follow(&search, pointer))
			follow_foreign(&search, pointer, site->hints[i].size);
	}
	followed = follow_objects(&search, 0);

	search.keeps = false;
	vault_for_each_visible(frame, thread)
		for (uint32_t i = 0; i < frame->layout->count; i++)
			if (frame->area[i])
				follow(&search,
				       (uintptr_t)frame->area + frame->layout->locals[i].offset);
	follow_objects(&search, followed);
}
