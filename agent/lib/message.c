// SPDX-License-Identifier: Apache-2.0

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "message.h"

void memlego_warn(const char *format, ...)
{
	char line[640] = "memlego: ";
	size_t length = strlen(line);
	int error = errno;
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(line + length, sizeof(line) - length, format, arguments);
	va_end(arguments);
	/* A name may be another guest's, and is not for a terminal to obey. */
	for (length = 0; line[length]; length++)
		if ((unsigned char)line[length] < ' ' || (unsigned char)line[length] > '~')
			line[length] = '?';
	line[length++] = '\n';
	while (write(STDERR_FILENO, line, length) < 0 && errno == EINTR)
		;
	errno = error;
}
