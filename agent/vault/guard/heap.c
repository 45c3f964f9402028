// SPDX-License-Identifier: Apache-2.0
/* Allocations that end at a guard page, or else at a canary. */

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "guard.h"
#include "heap.h"
#include "message.h"
#include "page.h"
#include "slots.h"

#define USUAL_N 100
#define CANARY_LEAST 4
#define CANARY_MOST 16
#define TITLE_TEXT (GUARD_TEXT + 100)

/* Zero until the constructor has run, so what comes before has canaries. */
static long one_in;
static uint64_t allocations, secret;

static uint64_t seed_for(uint64_t value)
{
	uint64_t known = __atomic_load_n(&secret, __ATOMIC_RELAXED), drawn = (uintptr_t)&known;

	if (!known) {
		if (getrandom(&drawn, sizeof(drawn), GRND_NONBLOCK) < 0)
			drawn = guard_mix(drawn);
		if (__atomic_compare_exchange_n(&secret, &known, drawn | 1, false, __ATOMIC_RELAXED,
						__ATOMIC_RELAXED))
			known = drawn | 1;
	}
	return guard_mix(known + value);
}

static unsigned char *start_of(const struct slot *slot)
{
	size_t spare = slot->bin->size - slot->record->size;
	unsigned int shift = slot->record->alignment_shift;

	return slot->start + (slot->bin->is_guarded ? spare >> shift << shift : 0);
}

/* Before a guard page, that is what alignment has left. */
static unsigned char *canary_of(const struct slot *slot, size_t *length)
{
	unsigned char *end = start_of(slot) + slot->record->size;

	*length = slot->start + slot->bin->size - end;
	*length = *length < CANARY_MOST ? *length : CANARY_MOST;
	return end;
}

static void set_canary(const struct slot *slot)
{
	uint64_t seed = seed_for((uintptr_t)slot->start);
	size_t length;
	unsigned char *canary = canary_of(slot, &length);

	for (size_t i = 0; i < length; i++)
		canary[i] = guard_canary(seed, i);
}

static const char *title_of(const struct slot *slot, char text[TITLE_TEXT])
{
	char caller[GUARD_TEXT];

	guard_name_code((void *)(uintptr_t)slot->record->caller, caller);
	if (slot->record->is_live)
		snprintf(text, TITLE_TEXT, "allocation %zu (%zu bytes at %p, made by %s)",
			 (size_t)slot->record->number, (size_t)slot->record->size, start_of(slot),
			 caller);
	else
		snprintf(text, TITLE_TEXT, "allocation %zu (freed, made by %s)",
			 (size_t)slot->record->number, caller);
	return text;
}

static int is_damaged(const struct slot *slot)
{
	char title[TITLE_TEXT];
	size_t length;
	const unsigned char *canary = canary_of(slot, &length);
	size_t past = guard_damage(canary, length, seed_for((uintptr_t)slot->start));

	if (past < length)
		guard_report_canary(title_of(slot, title), past);
	return past < length;
}

static void unlock(const struct slot *slot)
{
	pthread_mutex_unlock(&slot->bin->lock);
}

static bool take(struct slot *slot, size_t size, size_t alignment, uint64_t number)
{
	/* At random: allocations repeat, and every Nth might never be the faulty one. */
	if (one_in && alignment <= PAGE && seed_for(~number) % one_in == 0 &&
	    slot_take(slots_bin(size + !size, alignment, true), slot))
		return true;
	return slot_take(slots_bin(size + CANARY_LEAST, alignment, false), slot);
}

void *heap_allocate(size_t size, size_t alignment, bool zeroed, const void *caller)
{
	uint64_t number = __atomic_add_fetch(&allocations, 1, __ATOMIC_RELAXED);
	struct slot slot;
	void *start;

	if (size > SLOT_MOST - CANARY_LEAST || alignment > SLOT_MOST ||
	    !take(&slot, size, alignment, number))
		return fail(ENOMEM, NULL);
	*slot.record = (struct record){
		.size = size,
		.alignment_shift = __builtin_ctzl(alignment),
		.is_live = true,
		.caller = (uintptr_t)caller,
		.number = number,
	};
	set_canary(&slot);
	start = start_of(&slot);
	unlock(&slot);
	return zeroed && slot.bin->size < SLOT_LARGE ? memset(start, 0, size) : start;
}

/* Locked, and found intact. */
static struct slot slot_of(void *address)
{
	char title[TITLE_TEXT];
	struct slot slot;

	if (!slot_find(address, &slot)) {
		memlego_warn("%p is freed or resized, and was never allocated", address);
		abort();
	}
	if (!slot.record->is_live)
		memlego_warn("%s is freed or resized again", title_of(&slot, title));
	else if (start_of(&slot) != address)
		memlego_warn("%p is freed or resized, and is not the start of %s", address,
			    title_of(&slot, title));
	else if (!is_damaged(&slot))
		return slot;
	/* The program's handler of SIGABRT may allocate. */
	unlock(&slot);
	abort();
}

void heap_free(void *address)
{
	struct slot slot = slot_of(address);
	int error = errno;

	slot_release(&slot);
	unlock(&slot);
	errno = error;
}

size_t heap_size(void *address)
{
	struct slot slot = slot_of(address);
	size_t size = slot.record->size;

	unlock(&slot);
	return size;
}

bool heap_resize(void *address, size_t size)
{
	struct slot slot = slot_of(address);
	bool fits = size <= SLOT_MOST - CANARY_LEAST &&
		    slot.bin == slots_bin(size + CANARY_LEAST, HEAP_ALIGNMENT, false);

	if (fits) {
		slot.record->size = size;
		set_canary(&slot);
	}
	unlock(&slot);
	return fits;
}

void heap_check_fault(const void *address, const void *context)
{
	const unsigned char *byte = address, *end;
	char title[TITLE_TEXT];
	struct slot slot;

	if (!slot_find(address, &slot))
		return;
	title_of(&slot, title);
	end = slot.start + slot.bin->size;
	if (byte >= end && slot.record->is_live)
		end = start_of(&slot) + slot.record->size;
	unlock(&slot);
	if (byte >= end)
		guard_report_fault(title, byte - end, context);
}

int __memlego_guard_check_heap(void)
{
	return slots_visit(is_damaged);
}

__attribute__((constructor)) static void start(void)
{
	long setting = guard_setting();

	one_in = setting == GUARD_UNSET ? USUAL_N : setting;
	pthread_atfork(slots_lock_all, slots_unlock_all, slots_unlock_all);
}

__attribute__((destructor)) static void finish(void)
{
	if (__memlego_guard_check_heap())
		abort();
}
