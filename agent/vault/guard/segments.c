// SPDX-License-Identifier: Apache-2.0
/*
 * A guard page after a segment costs no memory, so each gets one. The rest of its last page
 * is a canary, which follows from its name, as all its owners must expect the same.
 */

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "guard.h"
#include "memlego.h"
#include "page.h"
#include "segment.h"

#pragma weak __memlego_guard_check_heap

/* Reused but never freed, so that the signal handler needs no lock. */
struct guarded {
	struct guarded *next;
	unsigned char *base;		/* NULL while unused */
	size_t size;
	uint64_t seed;
	char title[GUARD_TEXT];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct guarded *all;
static struct sigaction theirs;
static bool is_on;

static void on_fault(int number, siginfo_t *info, void *context)
{
	const struct guarded *each = __atomic_load_n(&all, __ATOMIC_ACQUIRE);

	for (; number == SIGSEGV && info->si_code > 0 && each; each = each->next) {
		unsigned char *base = __atomic_load_n(&each->base, __ATOMIC_ACQUIRE);
		uintptr_t offset = (uintptr_t)info->si_addr - (uintptr_t)base;

		if (base && page_down(offset) == page_up(each->size))
			guard_report_fault(each->title, offset - each->size, context);
	}
	guard_pass_on(&theirs, info, context);
}

static bool is_damaged(const struct guarded *guarded)
{
	size_t length = page_up(guarded->size) - guarded->size;
	size_t past = guard_damage(guarded->base + guarded->size, length, guarded->seed);

	if (past < length)
		guard_report_canary(guarded->title, past);
	return past < length;
}

static int check_segments(void)
{
	int damaged = 0;

	pthread_mutex_lock(&lock);
	for (const struct guarded *each = all; each; each = each->next)
		damaged += each->base && is_damaged(each);
	pthread_mutex_unlock(&lock);
	return damaged;
}

int memlego_guard_check(void)
{
	return check_segments() + (__memlego_guard_check_heap ? __memlego_guard_check_heap() : 0);
}

static void check_at_exit(void)
{
	if (check_segments())
		abort();
}

static void before_fork(void)
{
	pthread_mutex_lock(&lock);
}

static void after_fork(void)
{
	pthread_mutex_unlock(&lock);
}

static void start(void)
{
	struct sigaction ours = { .sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_ONSTACK };

	is_on = guard_setting() != GUARD_UNSET;
	if (!is_on)
		return;
	sigaction(SIGSEGV, &ours, &theirs);
	pthread_atfork(before_fork, after_fork, after_fork);
	atexit(check_at_exit);
}

/* With the lock held. */
static struct guarded *find(const void *base)
{
	struct guarded *each = all;

	while (each && each->base != base)
		each = each->next;
	return each;
}

static bool remember(unsigned char *base, size_t size, const char *name)
{
	struct guarded *guarded = find(NULL);

	if (!guarded) {
		guarded = calloc(1, sizeof(*guarded));
		if (!guarded)
			return false;
		guarded->next = all;
		__atomic_store_n(&all, guarded, __ATOMIC_RELEASE);
	}
	snprintf(guarded->title, GUARD_TEXT, "segment '%s' (%zu bytes at %p)", name, size, base);
	guarded->size = size;
	for (guarded->seed = size; *name; name++)
		guarded->seed = guard_mix(guarded->seed + (unsigned char)*name);
	/* What is not zero is another owner's canary, or an overflow that is yet to be found. */
	for (size_t i = 0; size + i < page_up(size); i++)
		if (!base[size + i])
			base[size + i] = guard_canary(guarded->seed, i);
	__atomic_store_n(&guarded->base, base, __ATOMIC_RELEASE);
	return true;
}

void *__memlego_guard_map(int fd, size_t size, const char *name)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	bool is_mapped;
	void *base;

	pthread_once(&once, start);
	if (!is_on)
		return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	base = mmap(NULL, size + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (base == MAP_FAILED)
		return base;
	pthread_mutex_lock(&lock);
	is_mapped =
		mmap(base, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) == base &&
		remember(base, size, name);
	pthread_mutex_unlock(&lock);
	if (!is_mapped)
		munmap(base, size + PAGE);
	return is_mapped ? base : MAP_FAILED;
}

int __memlego_guard_unmap(void *base, size_t size)
{
	if (is_on) {
		struct guarded *guarded;
		bool damaged;

		pthread_mutex_lock(&lock);
		guarded = find(base);
		damaged = guarded && is_damaged(guarded);
		if (guarded)
			__atomic_store_n(&guarded->base, NULL, __ATOMIC_RELEASE);
		pthread_mutex_unlock(&lock);
		if (damaged)
			abort();
	}
	return munmap(base, size + (is_on ? PAGE : 0));
}
