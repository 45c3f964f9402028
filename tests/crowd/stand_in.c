// SPDX-License-Identifier: Apache-2.0
/* stand_in -uuid UUID [WINDOW]: to the agent, a QEMU. */

#include <err.h>
#include <fcntl.h>
#include <stddef.h>
#include <sys/mman.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	if (argc > 3 && mmap(NULL, 1, PROT_READ, MAP_SHARED, open(argv[3], O_RDONLY), 0) == MAP_FAILED)
		err(1, "%s", argv[3]);
	return pause();
}
