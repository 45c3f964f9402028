// SPDX-License-Identifier: Apache-2.0
/* A client for the memcached at /run/memcached.sock, with several keys to each get. */

#include <err.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "load.h"

/* With its header, an item just fills a class of the default slabs. */
#define VALUE_BYTES	8600
#define VALUES_PER_MB	120
#define KEYS_PER_GET	16
#define HEAD_BYTES	strlen("VALUE 00000000 0 8600\r\n")

static char buffer[KEYS_PER_GET * (VALUE_BYTES + 64)];
static uint64_t keys, dice;
static int server = -1;

static void exchange(size_t request_bytes, size_t answer_bytes, const char *start)
{
	if (send(server, buffer, request_bytes, MSG_NOSIGNAL) != (ssize_t)request_bytes ||
	    recv(server, buffer, 1, MSG_PEEK) != 1 || buffer[0] != *start ||
	    recv(server, buffer, answer_bytes, MSG_WAITALL) != (ssize_t)answer_bytes)
		errx(EXIT_FAILURE, "memcached has gone, or has lost a value");
}

static void make_value(uint64_t key, char value[VALUE_BYTES])
{
	memset(value, 'a' + key % 26, VALUE_BYTES);
	memcpy(value, &key, sizeof(key));
}

uint64_t memcached_resize(uint64_t mb)
{
	if (server < 0)
		server = connect_to("/run/memcached.sock");
	for (keys = 0; keys < mb * VALUES_PER_MB; keys++) {
		int head = sprintf(buffer, "set %08" PRIx64 " 0 0 %d\r\n", keys, VALUE_BYTES);

		make_value(keys, buffer + head);
		memcpy(buffer + head + VALUE_BYTES, "\r\n", 2);
		exchange(head + VALUE_BYTES + 2, strlen("STORED\r\n"), "STORED");
	}
	return keys;
}

uint64_t memcached_get(uint64_t seconds)
{
	const size_t each = HEAD_BYTES + VALUE_BYTES + 2;
	static char expected[VALUE_BYTES];
	double end = now() + seconds;
	uint64_t gets = 0;

	for (; keys && now() < end; gets += KEYS_PER_GET) {
		uint64_t asked[KEYS_PER_GET];
		char *at = stpcpy(buffer, "get");

		for (int i = 0; i < KEYS_PER_GET; i++) {
			asked[i] = next_random(&dice) % keys;
			at += sprintf(at, " %08" PRIx64, asked[i]);
		}
		exchange(stpcpy(at, "\r\n") - buffer, KEYS_PER_GET * each + strlen("END\r\n"), "VALUE");
		for (int i = 0; i < KEYS_PER_GET; i++) {
			make_value(asked[i], expected);
			if (memcmp(buffer + i * each + HEAD_BYTES, expected, VALUE_BYTES))
				errx(EXIT_FAILURE, "memcached returned a wrong value");
		}
	}
	return gets;
}
