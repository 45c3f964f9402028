// SPDX-License-Identifier: Apache-2.0
/*
 * scribbler SECONDS: what a member's root can do to its group's region, once the
 * module has let go of the device. It rings every doorbell as it goes.
 */

#include <err.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <memlego/layout.h>

#define DOORBELL 3

static void *map(const char *bar, size_t *bytes)
{
	int fd = open(bar, O_RDWR);
	struct stat file;
	void *base;

	if (fstat(fd, &file))
		err(1, "%s", bar);
	*bytes = file.st_size;
	base = mmap(NULL, *bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (base == MAP_FAILED)
		err(1, "%s", bar);
	return base;
}

static void ring_all(volatile uint32_t *registers)
{
	for (int doorbell = 0; doorbell < 4 * MEMLEGO_VECTORS; doorbell++)
		registers[DOORBELL] = (MEMLEGO_FIRST_PEER + doorbell / 2) << 16 | doorbell % 2;
}

/* Near the truth, and so past the first checks. */
static void nudge(void *area, size_t bytes)
{
	uint32_t *word = (uint32_t *)area + rand() % (bytes / sizeof(*word));
	uint32_t values[] = { rand(), rand() % 70000, ~0u, *word + 8 * (rand() % 9000 - 4500),
			      *word ^ 1u << rand() % 32 };

	*word = values[rand() % 5];
}

int main(int argc, char **argv)
{
	size_t bytes;
	volatile uint32_t *registers = map("resource0", &bytes);
	struct memlego_member_header *headers = map("resource2", &bytes);
	time_t until = time(NULL) + (argc > 1 ? atoi(argv[1]) : 0);
	uint64_t *words = (uint64_t *)headers;

	while (time(NULL) < until) {
		struct memlego_member_header *header = &headers[rand() % 3];
		struct memlego_ring_out *out = &header->out[rand() % 3];
		size_t at = (size_t)out->table[rand() % MEMLEGO_RING_CHUNKS] << MEMLEGO_REGION_SHIFT;

		nudge(out, sizeof(*out));
		nudge(&header->in[rand() % 3], 12);
		nudge(&header->directory[MEMLEGO_SEGMENTS - 1], 20);
		nudge(header->allocated, 32);
		/* The first record's length, offloads and headers. */
		for (int i = 0; i < 4; i++)
			nudge((char *)headers + at % bytes, 96);
		ring_all(registers);
	}
	memset(headers, 0xff, bytes);
	ring_all(registers);
	for (size_t i = 0; i < bytes / sizeof(*words); i++)
		words[i] = (i + 1) * 0x9E3779B97F4A7C15;
	ring_all(registers);
	return 0;
}
