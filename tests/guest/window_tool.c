// SPDX-License-Identifier: Apache-2.0
/*
 * What a guest's root can do to its window without the module:
 *   window_tool count FIRST END   print how many bytes of those chunks are not zero
 *   window_tool fill FIRST END    write all over them
 */

#include <err.h>
#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

int main(int argc, char **argv)
{
	size_t first, bytes, nonzero = 0;
	unsigned long *words;
	glob_t bars;

	/* It is the only prefetchable BAR 2. */
	if (argc != 4 || glob("/sys/bus/pci/devices/*/resource2_wc", 0, NULL, &bars))
		errx(2, "bad arguments, or no window");
	first = strtoul(argv[2], NULL, 10) << 21;
	bytes = (strtoul(argv[3], NULL, 10) << 21) - first;
	words = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED,
		     open(bars.gl_pathv[0], O_RDWR), first);
	if (words == MAP_FAILED)
		err(1, "%s", bars.gl_pathv[0]);

	if (!strcmp(argv[1], "fill"))
		memset(words, 0xA5, bytes);
	for (size_t i = 0; i < bytes / sizeof(*words); i++)
		nonzero += words[i] ? sizeof(*words) : 0;
	printf("%zu\n", nonzero);
	return 0;
}
