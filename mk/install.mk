# Installing and packaging; see docs/installing.md.

-include mk/folders.mk
prefix ?= /usr/local
# Not from the environment, where other tools leave one of their own.
ifeq ($(origin PREFIX),command line)
prefix := $(PREFIX)
endif

installer = DESTDIR=$(call quoted,$(DESTDIR)) prefix=$(call quoted,$(prefix)) libdir=$(call quoted,$(libdir)) \
	BUILD=$(BUILD) VERSION=$(VERSION) SONAME=$(SONAME) LIBS=$(call quoted,$(LIBRARY_LIBS))

.PHONY: manual install uninstall deb abi
manual: $(BUILD)/man/completion.bash

$(BUILD)/man/completion.bash: $(BUILD)/bin/nvmf_tgt $(BUILD)/bin/nvme_perf $(BUILD)/bin/nvlane-check scripts/setup.sh \
		$(wildcard man/* mk/*.py mk/*.sed scripts/nvlane/*.py scripts/nvlane/*.json scripts/nvlane/*/*.py)
	@mkdir -p $(@D)
	$(say) MAN $(@D)
	$(Q)$(firstword $(wildcard $(PYTHON)) python3) -B mk/manual.py $(BUILD)/bin $(@D) $(VERSION)

install: all libraries manual
	$(Q)$(installer) mk/install.sh install

uninstall:
	$(Q)$(installer) mk/install.sh uninstall

deb: all libraries manual
	$(Q)$(installer) packaging/deb.sh

abi:
	$(Q)$(PYTHON) test/install/abi.py
