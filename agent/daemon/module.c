// SPDX-License-Identifier: Apache-2.0
/* Loading memlego.ko, and finding out why that fails. */

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "module.h"

#define WHY_NOT_PATH	"/run/memlego-module"
#define MAX_ERRNO	4095

/* Why no module is installed for this kernel, if install/module knows. */
static int why_not_installed(void)
{
	FILE *file = fopen(WHY_NOT_PATH, "re");
	int error = 0;

	if (!file)
		return 0;
	if (fscanf(file, "%d", &error) != 1 || error < 0 || error > MAX_ERRNO)
		error = 0;
	fclose(file);
	return error;
}

/* modprobe gives the kernel's answer only in words. */
static int why_not_loaded(const char *output)
{
	static const int refusals[] = { EKEYREJECTED, ENOKEY, EPERM, ENOEXEC };

	for (size_t i = 0; i < sizeof(refusals) / sizeof(*refusals); i++)
		if (strstr(output, strerror(refusals[i])))
			return refusals[i];
	return why_not_installed();
}

int module_load(unsigned int window_mb)
{
	char command[128], output[512] = "";
	FILE *modprobe;

	if (!access(CONTROL_PATH, F_OK))
		return 0;
	snprintf(command, sizeof(command),
		 "LC_ALL=C /sbin/modprobe memlego window_mb=%d 2>&1", window_mb ? (int)window_mb : -1);
	modprobe = popen(command, "re");
	if (!modprobe)
		return errno;
	if (fread(output, 1, sizeof(output) - 1, modprobe))
		fputs(output, stderr);
	return pclose(modprobe) ? why_not_loaded(output) : 0;
}
