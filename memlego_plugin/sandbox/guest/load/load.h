/* SPDX-License-Identifier: Apache-2.0 */
#ifndef LOAD_H
#define LOAD_H

#include <stdint.h>

/* Each of these is a command. Those that return a number return the work done. */
uint64_t pages_resize(uint64_t mb);
uint64_t pages_focus(uint64_t mb);
uint64_t pages_thin(uint64_t percent);
uint64_t pages_touch(uint64_t seconds);
uint64_t pages_sweep(uint64_t seconds);
uint64_t pages_verify(uint64_t unused);

uint64_t redis_resize(uint64_t mb);
uint64_t redis_get(uint64_t seconds);
uint64_t redis_serve(uint64_t seconds);
uint64_t redis_trace(uint64_t seconds);
uint64_t redis_latency(uint64_t seconds);
uint64_t redis_flush(uint64_t unused);

uint64_t memcached_resize(uint64_t mb);
uint64_t memcached_get(uint64_t seconds);

uint64_t file_resize(uint64_t mb);
uint64_t file_rewrite(uint64_t unused);
uint64_t file_direct(uint64_t reads);
uint64_t file_focus(uint64_t mb);
uint64_t file_read(uint64_t seconds);
uint64_t file_map(uint64_t seconds);
uint64_t file_cached(uint64_t unused);

uint64_t replay_fill(uint64_t mb);
uint64_t replay_sweep(uint64_t unused);
uint64_t replay_row(uint64_t pages);
uint64_t replay_run(uint64_t row_ms);
uint64_t replay_rewind(uint64_t unused);

uint64_t spike_available(uint64_t unused);
uint64_t spike_pipes(uint64_t mb);
uint64_t spike_grab(uint64_t mb);
uint64_t spike_lock(uint64_t unused);
uint64_t spike_watch(uint64_t mb);

double now(void);
void note(const char *name, int64_t value);
/* The number after @name in a file of /proc that is kept open as @fd. */
int64_t counter(int fd, const char *name);
int open_counters(const char *path);
int connect_to(const char *path);

/* splitmix64 */
static inline uint64_t next_random(uint64_t *state)
{
	uint64_t z = *state += 0x9E3779B97F4A7C15;

	z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
	z = (z ^ z >> 27) * 0x94D049BB133111EB;
	return z ^ z >> 31;
}

#endif
