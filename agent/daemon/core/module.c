// SPDX-License-Identifier: Apache-2.0
/* Loading memlego.ko, finding out why that fails, and calling it. */

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "core.h"

#define WHY_NOT_PATH	"/run/memlego-module"
#define MAX_ERRNO	4095

/* Why no module is installed for this kernel, if install/module knows. */
static int why_not_installed(void)
{
	char text[8];
	int error = read_setting(text, sizeof(text), WHY_NOT_PATH) ? atoi(text) : 0;

	return error < 0 || error > MAX_ERRNO ? 0 : error;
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

int module_ioctl(unsigned long request, void *argument)
{
	/* Not kept open, which would stand in the way of rmmod. */
	int control = open(CONTROL_PATH, O_RDWR | O_CLOEXEC), result;

	if (control < 0)
		return -1;
	result = ioctl(control, request, argument);
	close(control);
	return result;
}
