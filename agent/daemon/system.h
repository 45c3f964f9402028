/* SPDX-License-Identifier: Apache-2.0 */
#ifndef GUESTD_SYSTEM_H
#define GUESTD_SYSTEM_H

#include <stdbool.h>
#include <stdint.h>
#include <time.h>

int64_t clock_ms(clockid_t clock);

static inline int64_t now_ms(void)
{
	return clock_ms(CLOCK_MONOTONIC);
}

/* For sysfs and its like. Returns false, with errno set, if the kernel refuses. */
bool write_setting(const char *path, const char *value);
/* Start a detached thread with a stack small enough to lock in RAM. */
bool start_thread(void *(*run)(void *argument), void *argument);
void set_thread_niceness(int niceness);

#endif
