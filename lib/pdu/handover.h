/* Carries a PDU that has been read only in part over an upgrade. */
#pragma once

#include "handover/record.h"
#include "pdu/reader.h"

/* Adds members to the caller's object. The reader has used up its input. */
void nvl_pdu_reader_save(const struct nvl_pdu_reader *reader, struct nvl_writer *writer);

/* `digests` must be set. If the stage is then not NVL_READ_HEADER, the caller sets `data`, which must hold
 * the bytes that have been received so far. */
void nvl_pdu_reader_restore(struct nvl_pdu_reader *reader, struct nvl_reader saved);
