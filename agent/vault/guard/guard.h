/* SPDX-License-Identifier: Apache-2.0 */
/* What guarded segments and the guarded heap have in common. Each library has its own copy. */
#ifndef LIBMEMLEGO_GUARD_H
#define LIBMEMLEGO_GUARD_H

#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* libmemlego-guard.so has this, for memlego_guard_check(). */
__attribute__((visibility("default"))) int __memlego_guard_check_heap(void);

#define GUARD_UNSET (-1L)
#define GUARD_TEXT 256

/* $MEMLEGO_GUARD. A bad one stops the program. */
long guard_setting(void);

uint64_t guard_mix(uint64_t value);

/* Never zero or ASCII, which is what overflows mostly write. */
static inline unsigned char guard_canary(uint64_t seed, size_t index)
{
	return seed >> index % 8 * 8 | 0x80;
}

/* Of the first byte that has changed, or `size`. */
size_t guard_damage(const unsigned char *canary, size_t size, uint64_t seed);

/* As "function (file+0xoffset)", which addr2line takes. */
const char *guard_name_code(const void *code, char text[GUARD_TEXT]);
void guard_report_canary(const char *allocation, size_t past);
__attribute__((noreturn))
void guard_report_fault(const char *allocation, size_t past, const void *context);

/* Deals with a SIGSEGV that is no overflow as `theirs` would have. */
void guard_pass_on(const struct sigaction *theirs, siginfo_t *info, void *context);

#endif
