// SPDX-License-Identifier: Apache-2.0

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "message.h"
#include "guard.h"

#define MOST_N 1000000000
#define BLANKS " \t\r\n"
/* In a page fault's error code. */
#define FAULT_WAS_WRITE 2

long guard_setting(void)
{
	const char *setting = secure_getenv("MEMLEGO_GUARD"), *text;
	char *end;
	long n;

	if (!setting)
		return GUARD_UNSET;
	text = setting + (strncmp(setting, "\xef\xbb\xbf", 3) ? 0 : 3);
	text += strspn(text, BLANKS);
	if (!*text)
		return GUARD_UNSET;
	n = strtol(text, &end, 10);
	if (end[strspn(end, BLANKS)] || n < 0 || n > MOST_N)
		memlego_fatal(
			"MEMLEGO_GUARD is '%.80s': give N, up to %d, to guard one allocation in N, "
			"or 0 for canaries alone",
			setting, MOST_N);
	return n;
}

/* SplitMix64's finaliser. */
uint64_t guard_mix(uint64_t value)
{
	value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
	value = (value ^ value >> 27) * 0x94d049bb133111eb;
	return value ^ value >> 31;
}

size_t guard_damage(const unsigned char *canary, size_t size, uint64_t seed)
{
	size_t i = 0;

	while (i < size && canary[i] == guard_canary(seed, i))
		i++;
	return i;
}

const char *guard_name_code(const void *code, char text[GUARD_TEXT])
{
	Dl_info found;

	if (dladdr(code, &found))
		snprintf(text, GUARD_TEXT, "%.80s (%.140s+%#tx)", found.dli_sname ?: "code",
			 found.dli_fname, (const char *)code - (const char *)found.dli_fbase);
	else
		snprintf(text, GUARD_TEXT, "code at %p", code);
	return text;
}

void guard_report_canary(const char *allocation, size_t past)
{
	memlego_warn("overflow of %s: byte %zu past its end has been written", allocation, past + 1);
}

void guard_report_fault(const char *allocation, size_t past, const void *context)
{
	const greg_t *registers = ((const ucontext_t *)context)->uc_mcontext.gregs;
	char text[GUARD_TEXT];

	memlego_warn("overflow of %s: byte %zu past its end is being %s by %s", allocation, past + 1,
		    registers[REG_ERR] & FAULT_WAS_WRITE ? "written" : "read",
		    guard_name_code((void *)registers[REG_RIP], text));
	abort();
}

void guard_pass_on(const struct sigaction *theirs, siginfo_t *info, void *context)
{
	bool was_sent = info->si_code <= 0;

	if (theirs->sa_handler == SIG_IGN && was_sent)
		return;
	if (theirs->sa_handler == SIG_DFL || theirs->sa_handler == SIG_IGN) {
		/* The heap's library replaces signal(). A fault comes again by itself. */
		ssignal(SIGSEGV, SIG_DFL);
		if (was_sent)
			raise(SIGSEGV);
	} else if (theirs->sa_flags & SA_SIGINFO) {
		theirs->sa_sigaction(SIGSEGV, info, context);
	} else {
		theirs->sa_handler(SIGSEGV);
	}
}
