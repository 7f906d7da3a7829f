# Installing and packaging; see docs/installing.md.

-include mk/folders.mk
prefix ?= /usr/local
ifdef PREFIX
prefix := $(PREFIX)
endif

installer = DESTDIR=$(call quoted,$(DESTDIR)) prefix=$(call quoted,$(prefix)) libdir=$(call quoted,$(libdir)) \
	BUILD=$(BUILD) VERSION=$(VERSION) SONAME=$(SONAME) LIBS=$(call quoted,$(LIBRARY_LIBS))

.PHONY: install uninstall
install: all libraries
	$(Q)$(installer) mk/install.sh install

uninstall:
	$(Q)$(installer) mk/install.sh uninstall
