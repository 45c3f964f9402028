// SPDX-License-Identifier: Apache-2.0
/*
 * The kernel and systemd hibernate only if /sys/power/resume names an active swap area, and
 * the initramfs has put the swap disk there. Our device passes the image down to the same
 * offsets, so the next boot finds it on the disk, by its name or UUID, without the module.
 *
 * A write to that file also makes the kernel look for an image to resume. It finds none,
 * as it cannot open a device that swap or the module holds.
 */

#include <err.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>
#include <memlego/ioctl.h>

#include "resume_device.h"
#include "system.h"

#define RESUME_PATH	"/sys/power/resume"
#define OURS_PATH	"/sys/block/" MEMLEGO_SWAP_NAME "/dev"
#define DISK_PATH	"/sys/block/" MEMLEGO_SWAP_NAME "/backing_dev"

struct numbers {
	char text[32];		/* MAJOR:MINOR and a newline */
};

static bool read_numbers(const char *path, struct numbers *numbers)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC);
	ssize_t length;

	if (fd < 0)
		return false;
	memset(numbers, 0, sizeof(*numbers));
	length = read(fd, numbers->text, sizeof(numbers->text) - 1);
	close(fd);
	return length > 0;
}

static void replace(const char *old_path, const char *new_path)
{
	struct numbers named, old, new;

	if (read_numbers(RESUME_PATH, &named) && read_numbers(old_path, &old) &&
	    !strcmp(named.text, old.text) && read_numbers(new_path, &new) &&
	    !write_setting(RESUME_PATH, new.text))
		warn(RESUME_PATH);
}

void resume_device_take(void)
{
	replace(DISK_PATH, OURS_PATH);
}

void resume_device_give_back(void)
{
	replace(OURS_PATH, DISK_PATH);
}
