// SPDX-License-Identifier: Apache-2.0
/*
 * A pipelining client for the Redis at /run/redis.sock.
 *
 * Small records are packed into large strings, written with SET and read with
 * GETRANGE. An emulated Redis takes half a minute to load this much as single
 * keys, which would leave little of a turn to depend on memory. The records
 * are JSON-like text, and compress about as well.
 */

#include <err.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "load.h"

#define VALUE_BYTES	262000
#define VALUES_PER_MB	4
#define RECORD_BYTES	100
#define PIPELINE	128
#define PAUSE_US	2000
#define BLOCK		8
#define MOST_TIMED	(1 << 16)
#define REGAINED_PAGES	4096
#define CORPUS_BYTES	(64 << 10)
#define STRING(x)	#x
#define BULK(bytes)	"$" STRING(bytes) "\r\n"

static char corpus[CORPUS_BYTES + VALUE_BYTES + 128];
static char buffer[VALUE_BYTES + 128];
static uint64_t keys, keys_set, dice;
static int server = -1;

static void start(void)
{
	static const char *const states[] = { "open", "paid", "shipped", "returned" };

	if (server >= 0)
		return;
	server = connect_to("/run/redis.sock");
	for (size_t at = 0; at < CORPUS_BYTES + VALUE_BYTES;) {
		uint64_t r = next_random(&dice);

		at += sprintf(corpus + at,
			      "{\"id\":%u,\"state\":\"%s\",\"cents\":%u,\"ref\":\"%016" PRIx64 "\"},",
			      (unsigned int)r % 10000000, states[r >> 62],
			      (unsigned int)(r >> 32) % 100000, next_random(&dice));
	}
}

static const char *value_of(uint64_t key)
{
	return corpus + next_random(&key) % CORPUS_BYTES;
}

/* Send the buffer up to end, and read an answer of known length over it. */
static void exchange(const char *end, size_t answer_bytes)
{
	if (send(server, buffer, end - buffer, MSG_NOSIGNAL) != end - buffer ||
	    recv(server, buffer, 1, MSG_PEEK) != 1)
		errx(EXIT_FAILURE, "Redis has gone");
	if (buffer[0] == '-')
		errx(EXIT_FAILURE, "Redis refuses a command");
	if (recv(server, buffer, answer_bytes, MSG_WAITALL) != (ssize_t)answer_bytes)
		errx(EXIT_FAILURE, "Redis has gone");
}

static char *put_number(char *at, uint64_t number)
{
	char digits[20], *first = digits + sizeof(digits);

	do
		*--first = '0' + number % 10;
	while (number /= 10);
	return mempcpy(at, first, digits + sizeof(digits) - first);
}

/* A number as an argument. None here has ten digits. */
static char *put_argument(char *at, uint64_t number)
{
	char *end = put_number(at + strlen("$0\r\n"), number);

	memcpy(at, "$0\r\n", 4);
	at[1] += end - at - 4;
	return mempcpy(end, "\r\n", 2);
}

static uint64_t set_next(void)
{
	char *at = put_argument(stpcpy(buffer, "*3\r\n$3\r\nSET\r\n"), keys_set);

	at = mempcpy(stpcpy(at, BULK(VALUE_BYTES)), value_of(keys_set++), VALUE_BYTES);
	exchange(stpcpy(at, "\r\n"), strlen("+OK\r\n"));
	return 1;
}

static uint64_t get_batch(int count)
{
	const size_t head = strlen(BULK(RECORD_BYTES)), each = head + RECORD_BYTES + 2;
	const char *expected[PIPELINE];
	char *at = buffer;

	for (int i = 0; i < count; i++) {
		uint64_t key = next_random(&dice) % keys;
		uint64_t offset = next_random(&dice) % (VALUE_BYTES / RECORD_BYTES) * RECORD_BYTES;

		at = put_argument(stpcpy(at, "*4\r\n$8\r\nGETRANGE\r\n"), key);
		at = put_argument(put_argument(at, offset), offset + RECORD_BYTES - 1);
		expected[i] = value_of(key) + offset;
	}
	exchange(at, count * each);
	for (int i = 0; i < count; i++)
		if (memcmp(buffer + i * each + head, expected[i], RECORD_BYTES))
			errx(EXIT_FAILURE, "Redis returned a wrong record");
	return count;
}

uint64_t redis_resize(uint64_t mb)
{
	start();
	return keys = mb * VALUES_PER_MB;
}

/* Says "progress COUNT" each second. */
uint64_t redis_serve(uint64_t seconds)
{
	double end = now() + seconds, tell_at = now() + 1, time;
	uint64_t operations = 0;

	while (keys && (time = now()) < end) {
		if (time >= tell_at) {
			printf("progress %" PRIu64 "\n", operations);
			tell_at = time + 1;
		}
		operations += keys_set < keys ? set_next() : get_batch(PIPELINE);
	}
	return operations;
}

uint64_t redis_get(uint64_t seconds)
{
	while (keys_set < keys)
		set_next();
	return redis_serve(seconds);
}

/* Notes each tenth's rate as "before" until the balloon has deflated, and then as "after". */
uint64_t redis_trace(uint64_t seconds)
{
	static int32_t rates[MOST_TIMED];
	int vmstat = open_counters("/proc/vmstat"), count = 0, before = 0;
	int64_t deflated = counter(vmstat, "balloon_deflate");
	double start = now(), time = start;

	while (keys && keys_set == keys && count < MOST_TIMED && count < (int64_t)seconds * 10) {
		double began = time;
		uint64_t gets = 0;

		for (; time < start + (count + 1) / 10.0; time = now())
			gets += get_batch(PIPELINE);
		rates[count++] = gets ? gets / (time - began) : 0;
		if (counter(vmstat, "balloon_deflate") - deflated < REGAINED_PAGES)
			before = count;
	}
	close(vmstat);
	for (int i = 0; i < count; i++)
		note(i < before ? "before" : "after", rates[i]);
	return count;
}

/* Notes each get's microseconds as "giving" if the balloon grew about then, or else as "alone". */
uint64_t redis_latency(uint64_t seconds)
{
	static int32_t microseconds[MOST_TIMED];
	static bool giving[MOST_TIMED / BLOCK];
	int vmstat = open_counters("/proc/vmstat"), count = 0;
	int64_t inflated = counter(vmstat, "balloon_inflate");
	double end = now() + seconds;

	while (keys && keys_set == keys && count < MOST_TIMED && now() < end) {
		int64_t before = inflated;

		for (int i = 0; i < BLOCK; i++) {
			double began;

			usleep(PAUSE_US);
			began = now();
			get_batch(1);
			microseconds[count++] = (now() - began) * 1e6;
		}
		inflated = counter(vmstat, "balloon_inflate");
		giving[count / BLOCK - 1] = inflated > before;
	}
	close(vmstat);
	for (int i = 0; i < count; i++)
		note(giving[i / BLOCK] ? "giving" : "alone", microseconds[i]);
	return count;
}

uint64_t redis_flush(uint64_t unused)
{
	(void)unused;
	start();
	exchange(stpcpy(buffer, "FLUSHALL SYNC\r\nMEMORY PURGE\r\n"), 2 * strlen("+OK\r\n"));
	keys_set = 0;
	return 0;
}
