/* SPDX-License-Identifier: Apache-2.0 */
#ifndef LIBMEMLEGO_VAULT_INTERNAL_H
#define LIBMEMLEGO_VAULT_INTERNAL_H

/* Of the dead stack beyond a frame, where trusted callees may have left copies. */
#define VAULT_MARGIN 4096

#define VAULT_AVX	1
#define VAULT_AVX512	2

#ifndef __ASSEMBLER__
#include <stdbool.h>
#include <stddef.h>
#include <memlego/vault.h>

#include "memlego.h"
#include "abi.h"

#define VAULT_MOST_FRAMES 65535
#define VAULT_MOST_GIVEN 64

/* Orders this thread's stores against its own signal handlers. */
#define vault_fence() __atomic_signal_fence(__ATOMIC_SEQ_CST)
#define vault_caller_sp() ((uintptr_t)__builtin_dwarf_cfa())

struct vault_frame {
	uintptr_t bottom;
	uintptr_t *return_slot;		/* its last word; NULL while this record is incomplete */
	uintptr_t return_address;
	char *area;
	const struct vault_layout *layout;
};

struct vault_buffer {
	char *start;			/* NULL if this slot is free */
	size_t size;
	uint32_t level;			/* of the call that last hid it */
	bool is_visible;		/* hidden along with it */
};

/* One word, so that a signal handler sees all of a change or none. */
union vault_mark {
	struct {
		uint16_t depth;		/* sensitive frames */
		uint16_t visible;	/* the innermost of those; hidden along with them */
		uint32_t level;		/* untrusted calls under way */
	};
	uint64_t word;
};

/* Not on the stack, where a longjmp() would leave it to be overwritten. */
struct vault_thread {
	union vault_mark now;
	uintptr_t locked_start, locked_end;
	unsigned int buffer_count;
	struct vault_buffer buffers[MEMLEGO_VAULT_BUFFERS];
	struct vault_frame frames[VAULT_MOST_FRAMES];
};

/* What an untrusted function can reach from its arguments. */
struct vault_given {
	unsigned int count;
	bool is_too_much;
	struct vault_object {
		char *start;
		size_t size;
		bool has_pointers;
	} objects[VAULT_MOST_GIVEN];
};

extern __thread struct vault_thread *vault_thread __attribute__((tls_model("initial-exec")));
extern int vault_vectors;

static inline uintptr_t vault_top(const struct vault_frame *frame)
{
	return (uintptr_t)(frame->return_slot + 1);
}

#define vault_for_each_visible(frame, thread)						\
	for (frame = (thread)->frames + (thread)->now.depth - (thread)->now.visible;	\
	     frame < (thread)->frames + (thread)->now.depth; frame++)			\
		if (frame->return_slot)

#define vault_for_each_buffer(buffer, thread)						\
	for (buffer = (thread)->buffers; buffer < (thread)->buffers + MEMLEGO_VAULT_BUFFERS;	\
	     buffer++)									\
		if (buffer->start)

/* process.c: the device, opened again if it is the descriptor `stale`. Or -1 and errno. */
int vault_device(int stale);
__attribute__((noreturn)) void vault_fatal_device(void);
bool vault_trusts(const void *function);

/* thread.c. The thread's state is made at its first use; that fails with NULL and errno. */
struct vault_thread *vault_self(void);
void vault_lock_again(void);
__attribute__((noreturn)) void vault_fatal_stray_frame(void);
/* The halves in C of gate.S's functions. They return where the dead stack to wipe begins. */
uintptr_t vault_leave(uintptr_t *return_slot);
uintptr_t vault_landed(uint64_t mark, uintptr_t sp);

/* given.c */
void vault_find_given(struct vault_thread *thread, void *closure, const struct vault_site *site,
		      struct vault_given *given);

/* call.c, for gate.S */
void vault_run(void (*function)(void *), void *argument);
__attribute__((noreturn)) void vault_fatal_restore(long result);

/*
 * gate.S: hides, runs the function, and restores. It extends the first span, whose size holds
 * its end, down to its own stack pointer. Returns the restore's result, or a hide's -errno.
 */
long vault_gate(int device, struct memlego_vault_hide *request, void (*function)(void *),
		void *argument);
#endif

#endif
