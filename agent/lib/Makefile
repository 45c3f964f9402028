# SPDX-License-Identifier: Apache-2.0
# "make install" puts libmemlego under $(DESTDIR)$(PREFIX). It builds in $(O).
O ?= .
PREFIX ?= /usr
VERSION ?= 0
CFLAGS ?= -O2
STRICT := -std=gnu11 -Wall -Wextra -Wshadow -Wmissing-prototypes -Werror
SONAME := libmemlego.so.0
OBJECTS := $(O)/channel.o $(O)/segment.o
TO := $(DESTDIR)$(PREFIX)

all: $(O)/$(SONAME) $(O)/libmemlego.a

$(O)/%.o: %.c $(wildcard *.h ../include/memlego/*.h)
	$(CC) $(CFLAGS) $(STRICT) -D_GNU_SOURCE -I../include -fPIC -c -o $@ $<

$(O)/$(SONAME): $(OBJECTS)
	$(CC) -shared -pthread -s -Wl,-soname,$(SONAME) -o $@ $^

$(O)/libmemlego.a: $(OBJECTS)
	$(AR) rcsD $@ $^

install: all
	install -D -m 644 -t '$(TO)/lib' $(O)/$(SONAME) $(O)/libmemlego.a
	ln -sf $(SONAME) '$(TO)/lib/libmemlego.so'
	install -D -m 644 -t '$(TO)/include' memlego.h
	install -D -m 644 -t '$(TO)/share/man/man3' libmemlego.3
	install -D -m 644 -t '$(TO)/share/memlego/examples' examples/*.c
	install -d '$(TO)/share/pkgconfig'
	sed 's|@PREFIX@|$(PREFIX)|; s|@VERSION@|$(VERSION)|' memlego.pc.in >'$(TO)/share/pkgconfig/memlego.pc'

.PHONY: all install
