# The fio engine. It is a shared object, so it has position-independent objects of its own.

PIC := $(BUILD)/pic
pic_objects = $(patsubst %.c,$(PIC)/%.o,$(wildcard $(1)))
ENGINE_OBJECTS := $(call pic_objects,app/fio/*.c)

.PHONY: fio check-fio-dir
ifeq ($(FIO_DIR),)
fio:
	$(error The fio engine needs fio's headers: run ./configure --with-fio=DIR)
else
all fio: $(BUILD)/fio/spdk_bdev
endif

# fio closes an engine after each job, but DPDK's threads and the exit handler outlive that: hence nodelete.
$(BUILD)/fio/spdk_bdev: private ALL_LIBS += -shared -fPIC -Wl,-soname,spdk_bdev,--exclude-libs,ALL,-z,nodelete
$(BUILD)/fio/spdk_bdev: $(ENGINE_OBJECTS) $(PIC)/libnvlane.a
	$(link)

$(PIC)/libnvlane.a: $(call pic_objects,lib/*/*.c)
	$(Q)rm -f $@ && $(AR) rcs $@ $^

$(PIC)/%.o: %.c mk/config.mk mk/flags.mk mk/fio.mk
	@mkdir -p $(@D)
	$(say) PIC $<
	$(Q)$(CC) $(ALL_CFLAGS) -iquote lib -fPIC -fvisibility=hidden -MMD -MP -c -o $@ $<

$(PIC)/lib/env/%.o: INCLUDES += $(DPDK_CFLAGS)
$(PIC)/app/fio/%.o: INCLUDES += -idirafter $(FIO_DIR)

# The compiler lists no system headers as dependencies, and FIO_DIR may come from the command line.
$(ENGINE_OBJECTS): $(FIO_DIR)/config-host.h $(PIC)/fio-dir
$(PIC)/fio-dir: check-fio-dir
	@mkdir -p $(@D)
	@echo $(FIO_DIR) | cmp -s - $@ || echo $(FIO_DIR) >$@

-include $(wildcard $(PIC)/*/*/*.d)
