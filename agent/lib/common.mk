# SPDX-License-Identifier: Apache-2.0
# For this folder's Makefile and the vault's. They build in $(O), and "make install" puts the
# results under $(DESTDIR)$(PREFIX).
O ?= .
PREFIX ?= /usr
VERSION ?= 0
CFLAGS ?= -O2
STRICT := -std=gnu11 -Wall -Wextra -Wshadow -Wmissing-prototypes -Werror
TO := $(DESTDIR)$(PREFIX)
INCLUDES := -I../lib -I../include -Iinclude
HEADERS := $(wildcard */*.h ../lib/*.h ../include/memlego/*.h include/memlego/*.h)
# Lazy binding would save every register on the stack, and with them secrets.
LINK := $(CC) -pthread -s -Wl,-z,now
# The vault leaves handlers behind, so both libraries must outlast a dlclose().
LINK_LIBRARY = $(LINK) -shared -Wl,-soname,$(@F),-z,nodelete

objects = $(patsubst %,$(O)/%.o,$(1))
vpath %.c ../lib

.PHONY: all install
all:

$(O)/%.o: %.c $(HEADERS)
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(STRICT) -D_GNU_SOURCE $(INCLUDES) -fPIC -fvisibility=hidden -c -o $@ $<

$(O)/%.o: %.S $(HEADERS)
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) -Werror $(INCLUDES) -c -o $@ $<

$(O)/%.a:
	$(AR) rcsD $@ $^

$(O)/%.pc: %.pc.in
	sed 's|@PREFIX@|$(PREFIX)|; s|@VERSION@|$(VERSION)|' $< >$@

# What both packages have: libraries, a file for pkg-config, manual pages and examples.
define install-common
install -D -m 644 -t '$(TO)/lib' $(filter $(O)/lib%,$^)
install -D -m 644 -t '$(TO)/share/pkgconfig' $(filter %.pc,$^)
install -D -m 644 -t '$(TO)/share/man/man3' *.3
install -D -m 644 -t '$(TO)/share/memlego/examples' examples/*
endef
