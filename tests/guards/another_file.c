// SPDX-License-Identifier: Apache-2.0
/* Neither sensitive nor untrusted, and out of sight of the file that holds the secret. */

#include "spy.h"

int look_from_another_file(void)
{
	volatile int seen = spy_look();

	return seen;
}
