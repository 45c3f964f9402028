// SPDX-License-Identifier: Apache-2.0
/*
 * libmemlego by lines of "COMMAND NAME NUMBER". Each is answered with a number or the name of
 * an errno. Commands are about the last segment got, or the last end of a channel opened.
 * Standard error goes to the file that is its argument, if it has one.
 */

#define _GNU_SOURCE
#include <errno.h>
#include <memlego.h>
#include <stdio.h>
#include <string.h>

/* Make and free one name as fast as can be. Returns how often a foreign byte showed. */
static long churn(const char *name, long rounds)
{
	long foreign = 0;

	while (rounds--) {
		volatile char *segment = memlego_shm_malloc(name, 4096);

		if (!segment)
			return -1;
		foreign += *segment && *segment != *name;
		*segment = *name;
		memlego_shm_free((void *)segment);
	}
	return foreign;
}

static long open_end(struct memlego_channel **channel, const char *name, enum memlego_end end)
{
	*channel = memlego_channel_open(name, end, 1000, 60000);
	return *channel ? 0 : -1;
}

int main(int argc, char **argv)
{
	struct memlego_channel *sender = NULL, *receiver = NULL;
	unsigned char *segment = NULL, *got;
	size_t size = 0, length;
	char command[16], name[64];
	long number, result;

	setlinebuf(stdout);
	if (argc > 1 && !freopen(argv[1], "a", stderr))
		return 1;
	while (scanf("%15s %63s %ld", command, name, &number) == 3) {
		result = 0;
		if (!strcmp(command, "malloc")) {
			got = memlego_shm_malloc(name, number);
			segment = got ? got : segment;
			size = got ? memlego_shm_size(got) : size;
			result = got ? (long)size : -1;
		} else if (!strcmp(command, "size")) {
			result = (long)memlego_shm_size(segment) ?: -1;
		} else if (!strcmp(command, "fill")) {
			memset(segment, number, size);
		} else if (!strcmp(command, "count")) {
			for (size_t i = 0; i < size; i++)
				result += segment[i] == number;
		} else if (!strcmp(command, "owners")) {
			result = memlego_shm_owners(segment);
		} else if (!strcmp(command, "churn")) {
			result = churn(name, number);
		} else if (!strcmp(command, "sender")) {
			result = open_end(&sender, name, MEMLEGO_SENDER);
		} else if (!strcmp(command, "receiver")) {
			result = open_end(&receiver, name, MEMLEGO_RECEIVER);
		} else if (!strcmp(command, "reserve")) {
			result = memlego_channel_reserve(sender, number, 0) ? 0 : -1;
		} else if (!strcmp(command, "send")) {
			result = memlego_channel_send(sender, number);
		} else if (!strcmp(command, "receive")) {
			result = memlego_channel_receive(receiver, &length, number) ? (long)length : -1;
		} else {
			result = memlego_shm_free(segment);
		}
		if (result < 0)
			puts(strerrorname_np(errno));
		else
			printf("%ld\n", result);
	}
	return 0;
}
