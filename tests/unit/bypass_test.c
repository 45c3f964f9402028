// SPDX-License-Identifier: Apache-2.0
/* The module's cache/bypass.h, over the little of the kernel that it uses. */

#include <assert.h>
#include <stdbool.h>
#include <stdint.h>

typedef uint32_t u32;
typedef uint64_t u64;
#define SZ_256K			(256 << 10)
#define WRITE_ONCE(place, value) ((place) = (value))
#define clamp(value, least, most) ((value) < (least) ? (least) : (value) > (most) ? (most) : (value))

#include "cache/bypass.h"

static void test_streams(void)
{
	struct memlego_streams streams = { 0 };
	int bypassed = 0;

	/* Two streams, among random reads. */
	for (u64 i = 0; i < 1000; i++) {
		bypassed += memlego_is_stream(&streams, (1ULL << 30) + i * 32768, 32768);
		bypassed += memlego_is_stream(&streams, (2ULL << 30) + i * 32768, 32768);
		if (i > 20)
			assert(!memlego_is_stream(&streams, (3ULL << 30) + i * 7919 * 4096, 4096));
	}
	assert(bypassed == 2 * (1000 - 8));
}

static void test_latency(void)
{
	struct memlego_latency latency = { 0 };

	memlego_latency_add_disk(&latency, 100000);
	for (int i = 0; i < 1000; i++) {
		memlego_latency_add_hit(&latency, i % 4 ? 5000 : 10000000);
		assert(!latency.is_bypassing);
	}
	for (int i = 0; i < MEMLEGO_MAX_VOTES; i++)
		memlego_latency_add_hit(&latency, 200000);
	for (int i = 0; i < 1000; i++) {
		assert(latency.is_bypassing);
		memlego_latency_add_hit(&latency, i % 2 ? 110000 : 90000);
	}
	memlego_latency_add_disk(&latency, 2000000);
	for (int i = 0; i < MEMLEGO_MAX_VOTES; i++)
		memlego_latency_add_hit(&latency, 200000);
	assert(!latency.is_bypassing);
}

int main(void)
{
	test_streams();
	test_latency();
	return 0;
}
