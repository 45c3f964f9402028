# SPDX-License-Identifier: Apache-2.0
# Builds memlego-guestd into $(O). It is static, so that it runs in any guest
# and locking it in RAM locks no shared library.
O ?= .
CFLAGS ?= -O2
STRICT := -std=gnu11 -Wall -Wextra -Wshadow -Wmissing-prototypes -Werror
SOURCES := $(wildcard *.c */*.c)

$(O)/memlego-guestd: $(SOURCES) $(wildcard */*.h ../include/memlego/*.h)
	$(CC) $(CFLAGS) $(STRICT) -D_GNU_SOURCE -I. -I../include -pthread -static -s \
		-Wl,--gc-sections -o $@ $(SOURCES)
