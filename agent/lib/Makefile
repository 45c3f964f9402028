# SPDX-License-Identifier: Apache-2.0
# "make install" puts libmemlego and its tools under $(DESTDIR)$(PREFIX). It builds in $(O).
O ?= .
PREFIX ?= /usr
VERSION ?= 0
CFLAGS ?= -O2
STRICT := -std=gnu11 -Wall -Wextra -Wshadow -Wmissing-prototypes -Werror
SONAME := libmemlego.so.0
TO := $(DESTDIR)$(PREFIX)
HEADERS := $(wildcard *.h */*.h ../include/memlego/*.h)
# Lazy binding would save every register on the stack, and with them secrets.
LINK := $(CC) -pthread -s -Wl,-z,now

objects = $(patsubst %,$(O)/%.o,$(1))
VAULT := $(call objects,$(addprefix vault/,call gate given process thread))
DIRTY := $(call objects,$(addprefix dirty/,freeze mappings scan soft tracker))
LIBRARY := $(call objects,channel segment say guard/guard guard/segments) $(VAULT) $(DIRTY)
HEAP := $(call objects,say $(addprefix guard/,guard heap preload slots))

all: $(addprefix $(O)/,$(SONAME) libmemlego.a libmemlego-guard.so memlego-dirty)

$(O)/%.o: %.c $(HEADERS)
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(STRICT) -D_GNU_SOURCE -I../include -fPIC -c -o $@ $<

$(O)/%.o: %.S $(HEADERS)
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) -Werror -I../include -c -o $@ $<

# It leaves handlers behind, so it must outlast a dlclose().
$(O)/$(SONAME): $(LIBRARY)
	$(LINK) -shared -Wl,-soname,$(SONAME),-z,nodelete -o $@ $^

$(O)/libmemlego.a: $(LIBRARY)
	$(AR) rcsD $@ $^

$(O)/libmemlego-guard.so: $(HEAP)
	$(LINK) -shared -o $@ $^

# Static, as the daemon is, to run in any guest.
$(O)/memlego-dirty: $(call objects,dirty/command say) $(DIRTY)
	$(LINK) -static -o $@ $^

install: all
	install -D -m 644 -t '$(TO)/lib' $(addprefix $(O)/,$(SONAME) libmemlego.a libmemlego-guard.so)
	ln -sf $(SONAME) '$(TO)/lib/libmemlego.so'
	install -D -t '$(TO)/lib/memlego' $(O)/memlego-dirty
	install -D -m 644 -t '$(TO)/include' memlego.h
	install -D -m 644 -t '$(TO)/share/man/man3' *.3
	install -D -m 644 -t '$(TO)/share/memlego/examples' examples/*
	install -D -m 644 -t '$(TO)/share/memlego/vault-plugin' \
		$(addprefix ../vault/plugin/,Makefile *.cpp *.h)
	install -d '$(TO)/share/pkgconfig'
	sed 's|@PREFIX@|$(PREFIX)|; s|@VERSION@|$(VERSION)|' memlego.pc.in >'$(TO)/share/pkgconfig/memlego.pc'

.PHONY: all install
