/* SPDX-License-Identifier: Apache-2.0 */
#ifndef GUESTD_HURRY_H
#define GUESTD_HURRY_H

#include <stdbool.h>

/*
 * Raise the priority of the kernel's threads that move the balloon, or put it
 * back. That needs no record, so it also undoes what a killed daemon left.
 */
void boost_workers(bool on);

#endif
