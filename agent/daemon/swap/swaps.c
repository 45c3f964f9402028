// SPDX-License-Identifier: Apache-2.0
/* What the guest swaps to now. */

#include <stdio.h>
#include <sys/stat.h>

#include "swap.h"

bool swaps_read(struct swaps *swaps)
{
	FILE *list = fopen(SWAPS_PATH, "re");
	char line[512];

	memset(swaps, 0, sizeof(*swaps));
	if (!list)
		return false;
	while (fgets(line, sizeof(line), list)) {
		struct swaps area = { .has_disk = true, .ours_on = swaps->ours_on };
		struct stat node;

		if (sscanf(line, "%255s partition %lu %lu %d", area.path, &area.size_kb,
			   &area.used_kb, &area.priority) != 4)
			continue;
		if (!strcmp(area.path, OUR_SWAP_PATH)) {
			swaps->ours_on = true;
		} else if (strncmp(area.path, "/dev/zram", strlen("/dev/zram")) &&
			   area.size_kb > swaps->size_kb && !stat(area.path, &node)) {
			area.device = node.st_rdev;
			*swaps = area;
		}
	}
	fclose(list);
	return true;
}
