// SPDX-License-Identifier: Apache-2.0
/* Prints the microseconds that one call of a kind takes. */

#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define CALLS 20000
#define APART __attribute__((noinline))
#define HOLD(name, bytes)				\
	APART static void name(void)			\
	{						\
		char key[bytes];			\
							\
		asm volatile("" : : "r"(key) : "memory");	\
		for (int i = 0; i < CALLS; i++)		\
			nothing();			\
	}

APART static void nothing(void)
{
	asm volatile("");
}

APART static void hold_nothing(void)
{
	asm volatile("");
}

HOLD(hold_small, 32)
HOLD(hold_large, 4096)

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

int main(int argc, char **argv)
{
	double began = now();

	if (argc != 2)
		return 2;
	if (!strcmp(argv[1], "small"))
		hold_small();
	else if (!strcmp(argv[1], "large"))
		hold_large();
	else if (!strcmp(argv[1], "sensitive"))
		for (int i = 0; i < CALLS; i++)
			hold_nothing();
	else
		for (int i = 0; i < CALLS; i++)
			getppid();
	return printf("%.3f\n", (now() - began) / CALLS) < 0;
}
