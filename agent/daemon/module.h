/* SPDX-License-Identifier: Apache-2.0 */
#ifndef GUESTD_MODULE_H
#define GUESTD_MODULE_H

#include <memlego/ioctl.h>

#define CONTROL_PATH "/dev/" MEMLEGO_CONTROL_NAME

/* Unless it is loaded. Returns an errno that explains a failure, or zero if there is none to give. */
int module_load(unsigned int window_mb);

#endif
