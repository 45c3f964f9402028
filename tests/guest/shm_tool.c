// SPDX-License-Identifier: Apache-2.0
/*
 * libmemlego's segments by lines of "COMMAND NAME NUMBER". Each is answered with a
 * number or the name of an errno. All but malloc are about the last segment got.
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

int main(void)
{
	unsigned char *segment = NULL, *got;
	char command[16], name[64];
	long number, result;

	setlinebuf(stdout);
	while (scanf("%15s %63s %ld", command, name, &number) == 3) {
		size_t size = memlego_shm_size(segment);

		result = 0;
		if (!strcmp(command, "malloc")) {
			got = memlego_shm_malloc(name, number);
			segment = got ? got : segment;
			result = got ? (long)memlego_shm_size(got) : -1;
		} else if (!strcmp(command, "fill")) {
			memset(segment, number, size);
		} else if (!strcmp(command, "count")) {
			while (size)
				result += segment[--size] == number;
		} else if (!strcmp(command, "owners")) {
			result = memlego_shm_owners(segment);
		} else if (!strcmp(command, "churn")) {
			result = churn(name, number);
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
