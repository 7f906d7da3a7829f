# The fio engine. It is a shared object, so it uses the position-independent objects of mk/library.mk.

ENGINE_OBJECTS := $(call pic_objects,app/fio/*.c)

.PHONY: fio check-fio-dir
ifeq ($(FIO_DIR),)
fio:
	$(error The fio engine needs fio's headers: run ./configure --with-fio=DIR)
else
all fio: $(BUILD)/fio/spdk_bdev
endif

# fio closes an engine after each job, but DPDK's threads and the exit handler outlive that: hence nodelete.
$(BUILD)/fio/spdk_bdev: private ALL_LIBS += -shared -fPIC \
	-Wl,-soname,spdk_bdev,--version-script,mk/fio.map,-z,nodelete
$(BUILD)/fio/spdk_bdev: $(ENGINE_OBJECTS) $(PIC)/internal.a
	$(link)

$(PIC)/internal.a: $(PIC_OBJECTS)
	$(Q)rm -f $@ && $(AR) rcs $@ $^

$(PIC)/app/fio/%.o: INCLUDES += -idirafter $(FIO_DIR)

# The compiler lists no system headers as dependencies, and FIO_DIR may come from the command line.
$(ENGINE_OBJECTS): $(FIO_DIR)/config-host.h $(PIC)/fio-dir
$(PIC)/fio-dir: check-fio-dir
	@mkdir -p $(@D)
	@echo $(FIO_DIR) | cmp -s - $@ || echo $(FIO_DIR) >$@
