#pragma once

#include "util/base.h"

/* CRC-32C, as NVMe/TCP's header and data digests use it. */
uint32_t nvl_digest(const void *data, size_t len);
/* The same for data that follows other data, whose digest is `before`. */
uint32_t nvl_digest_continue(uint32_t before, const void *data, size_t len);
