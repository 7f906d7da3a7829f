# make                     the daemon, in build/bin
# make VARIANT=asan|tsan   the same under sanitizers, in build/asan or build/tsan
# make tests               the test programs; test/run.sh runs them

ifeq ($(wildcard mk/config.mk)$(filter clean,$(MAKECMDGOALS)),)
$(error Run ./configure first)
endif
-include mk/config.mk
include mk/flags.mk

objects = $(patsubst %.c,$(BUILD)/obj/%.o,$(wildcard $(1)))
LIB_OBJECTS := $(call objects,lib/*/*.c)
LIBRARY := $(BUILD)/lib/libnvlane.a

.PHONY: all clean
all: $(BUILD)/bin/nvmf_tgt

$(BUILD)/bin/nvmf_tgt: $(call objects,app/nvmf_tgt/*.c) $(LIBRARY)
	$(link)

$(LIBRARY): $(LIB_OBJECTS)
	@mkdir -p $(@D)
	$(Q)rm -f $@ && $(AR) rcs $@ $^

$(BUILD)/obj/%.o: %.c mk/config.mk mk/flags.mk
	@mkdir -p $(@D)
	$(say) CC $<
	$(Q)$(CC) $(ALL_CFLAGS) -MMD -MP -c -o $@ $<

# Applications see only the public headers, and only lib/env sees DPDK.
$(BUILD)/obj/lib/%.o $(BUILD)/obj/test/%.o: INCLUDES += -iquote lib
$(BUILD)/obj/lib/env/%.o: INCLUDES += -iquote lib $(DPDK_CFLAGS)

clean:
	rm -rf build

include mk/tests.mk
include mk/sim.mk
-include $(wildcard $(BUILD)/obj/*/*/*.d)
