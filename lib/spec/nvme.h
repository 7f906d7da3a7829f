/* NVMe commands, completions, statuses and registers. */
#pragma once

#include "util/base.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "wire structs are read in place");
#define NVL_WIRE_SIZE(type, bytes) _Static_assert(sizeof(type) == (bytes), #type " has the wrong size")
#define NVL_WIRE_AT(type, field, at) _Static_assert(offsetof(type, field) == (at), #field " is misplaced")

#define NVL_NVME_VERSION 0x00010400U
#define NVL_NVME_PAGE 4096U
#define NVL_NSID_ALL 0xffffffffU

enum nvl_sgl_type { NVL_SGL_IN_CAPSULE = 0x01, NVL_SGL_TRANSPORT = 0x5a };

struct nvl_sgl {
	uint64_t address;
	uint32_t length;
	uint8_t reserved[3], type;
};

enum {
	NVL_SQE_FIRST = 0x01,
	NVL_SQE_SECOND = 0x02,
	NVL_SQE_FUSED = 0x03,
	NVL_SQE_PSDT = 0xc0,
	NVL_SQE_USES_SGL = 0x40
};

struct nvl_sqe {
	uint8_t opcode, flags;
	uint16_t cid;
	union {
		uint32_t nsid;
		uint8_t fctype;
	};
	uint32_t cdw2, cdw3;
	uint64_t mptr;
	union {
		struct nvl_sgl sgl;
		uint64_t prp[2];
	};
	union {
		struct {
			uint32_t cdw10, cdw11, cdw12, cdw13, cdw14, cdw15;
		};
		struct {
			uint64_t slba;
			uint16_t nlb, control;
		} rw;
		struct {
			uint16_t recfmt, qid, sqsize;
			uint8_t cattr, reserved;
			uint32_t kato;
		} connect;
		struct {
			uint8_t attrib, reserved[3];
			uint32_t ofst;
			uint64_t value;
		} property;
		struct {
			uint8_t lid, lsp;
			uint16_t numdl, numdu, lsi;
			uint64_t lpo;
		} log;
	};
};
NVL_WIRE_SIZE(struct nvl_sqe, 64);

enum {
	NVL_RW_DEALLOCATE = 1 << 9,
	NVL_RW_CHECK_REFERENCE = 1 << 10,
	NVL_RW_CHECK_GUARD = 1 << 12,
	NVL_RW_PRACT = 1 << 13, /* the controller inserts and strips protection information */
	NVL_RW_FUA = 1 << 14,
};
enum { NVL_DSM_DEALLOCATE = 1 << 2, NVL_DSM_MAX_RANGES = 256 };
enum { NVL_LOG_RETAIN_EVENT = 0x80 };

struct nvl_dsm_range {
	uint32_t cattr;
	uint32_t nlb; /* counts from 1, unlike the NLB of a command or a copy range */
	uint64_t slba;
};
NVL_WIRE_SIZE(struct nvl_dsm_range, 16);

struct nvl_copy_range {
	uint64_t reserved0, slba;
	uint16_t nlb;
	uint8_t reserved18[14];
};
NVL_WIRE_SIZE(struct nvl_copy_range, 32);

struct nvl_cqe {
	uint64_t result;
	uint16_t sqhd, sqid, cid;
	uint16_t status; /* an nvl_status above the phase bit */
};
NVL_WIRE_SIZE(struct nvl_cqe, 16);

/* Bits 8 to 10 are the status code type (SCT), and bits 0 to 7 are the status code (SC). */
enum nvl_status {
	NVL_SC_SUCCESS = 0x00,
	NVL_SC_INVALID_OPCODE = 0x01,
	NVL_SC_INVALID_FIELD = 0x02,
	NVL_SC_INTERNAL = 0x06,
	NVL_SC_ABORT_REQUESTED = 0x07,
	NVL_SC_QUEUE_DELETED = 0x08,
	NVL_SC_FAILED_FUSED = 0x09,
	NVL_SC_MISSING_FUSED = 0x0a,
	NVL_SC_INVALID_NS = 0x0b,
	NVL_SC_SEQUENCE_ERROR = 0x0c,
	NVL_SC_SGL_SEGMENT = 0x0d,
	NVL_SC_SGL_COUNT = 0x0e,
	NVL_SC_SGL_LENGTH = 0x0f,
	NVL_SC_SGL_TYPE = 0x11,
	NVL_SC_ATOMIC_UNIT = 0x14,
	NVL_SC_SGL_OFFSET = 0x16,
	NVL_SC_HOST_ID_FORMAT = 0x18,
	NVL_SC_PREEMPTED = 0x1b,
	NVL_SC_WRITE_PROTECTED = 0x20,
	NVL_SC_INTERRUPTED = 0x21,
	NVL_SC_TRANSIENT_TRANSPORT = 0x22,
	NVL_SC_LBA_OUT_OF_RANGE = 0x80,
	NVL_SC_CAPACITY_EXCEEDED = 0x81,
	NVL_SC_NS_NOT_READY = 0x82,
	NVL_SC_RESERVATION_CONFLICT = 0x83,
	NVL_SC_FORMAT_IN_PROGRESS = 0x84,
	NVL_SC_ABORT_LIMIT = 0x103,
	NVL_SC_EVENT_LIMIT = 0x105,
	NVL_SC_INVALID_IMAGE = 0x107,
	NVL_SC_INVALID_LOG = 0x109,
	NVL_SC_NEEDS_CONVENTIONAL_RESET = 0x10b,
	NVL_SC_NOT_SAVEABLE = 0x10d,
	NVL_SC_NOT_CHANGEABLE = 0x10e,
	NVL_SC_NEEDS_SUBSYSTEM_RESET = 0x110,
	NVL_SC_NEEDS_CTRLR_RESET = 0x111,
	NVL_SC_CONNECT_FORMAT = 0x180,
	NVL_SC_CONNECT_BUSY = 0x181,
	NVL_SC_CONNECT_INVALID = 0x182,
	NVL_SC_COMMAND_SIZE = 0x183,
	NVL_SC_CONNECT_HOST = 0x184,
	NVL_SC_OVERLAPPING_RANGE = 0x187,
	NVL_SC_AUTH_REQUIRED = 0x191,
	NVL_SC_WRITE_FAULT = 0x280,
	NVL_SC_READ_ERROR = 0x281,
	NVL_SC_COMPARE_FAILURE = 0x285,
	NVL_SC_PATH_ERROR = 0x300,
	NVL_SC_ANA_INACCESSIBLE = 0x302,

	NVL_SC_MASK = 0x7ff,
	NVL_SC_TYPE_MASK = 0x700,
	NVL_SC_TYPE_MEDIA = 0x200,
	NVL_SC_RETRY_DELAY_1 = 0x800,
	NVL_SC_DNR = 0x4000, /* do not retry */
};

/* The two lowest bits of an opcode say which way its data goes. */
enum { NVL_OPC_TO_CTRLR = 1, NVL_OPC_TO_HOST = 2, NVL_OPC_DIRECTION = 3 };

enum nvl_admin_opcode {
	NVL_OPC_DELETE_SQ = 0x00,
	NVL_OPC_CREATE_SQ = 0x01,
	NVL_OPC_GET_LOG = 0x02,
	NVL_OPC_DELETE_CQ = 0x04,
	NVL_OPC_CREATE_CQ = 0x05,
	NVL_OPC_IDENTIFY = 0x06,
	NVL_OPC_ABORT = 0x08,
	NVL_OPC_SET_FEATURES = 0x09,
	NVL_OPC_GET_FEATURES = 0x0a,
	NVL_OPC_ASYNC_EVENT = 0x0c,
	NVL_OPC_NS_MANAGEMENT = 0x0d,
	NVL_OPC_FIRMWARE_COMMIT = 0x10,
	NVL_OPC_FIRMWARE_DOWNLOAD = 0x11,
	NVL_OPC_SELF_TEST = 0x14,
	NVL_OPC_NS_ATTACHMENT = 0x15,
	NVL_OPC_KEEP_ALIVE = 0x18,
	NVL_OPC_DIRECTIVE_SEND = 0x19,
	NVL_OPC_DIRECTIVE_RECEIVE = 0x1a,
	NVL_OPC_CONTROLLER_DATA_QUEUE = 0x45,
	NVL_OPC_DOORBELL_BUFFER = 0x7c,
	NVL_OPC_FABRICS = 0x7f,
	NVL_OPC_FORMAT = 0x80,
	NVL_OPC_SECURITY_SEND = 0x81,
	NVL_OPC_SECURITY_RECEIVE = 0x82,
	NVL_OPC_GET_LBA_STATUS = 0x86,
};

enum nvl_io_opcode {
	NVL_OPC_FLUSH = 0x00,
	NVL_OPC_WRITE = 0x01,
	NVL_OPC_READ = 0x02,
	NVL_OPC_COMPARE = 0x05,
	NVL_OPC_WRITE_ZEROES = 0x08,
	NVL_OPC_DSM = 0x09,
	NVL_OPC_VERIFY = 0x0c,
	NVL_OPC_REGISTER = 0x0d,
	NVL_OPC_REPORT = 0x0e,
	NVL_OPC_ACQUIRE = 0x11,
	NVL_OPC_IO_MANAGEMENT_RECEIVE = 0x12,
	NVL_OPC_RELEASE = 0x15,
	NVL_OPC_COPY = 0x19,
};

enum nvl_feature {
	NVL_FEAT_ARBITRATION = 0x01,
	NVL_FEAT_POWER = 0x02,
	NVL_FEAT_TEMPERATURE = 0x04,
	NVL_FEAT_ERROR_RECOVERY = 0x05,
	NVL_FEAT_WRITE_CACHE = 0x06,
	NVL_FEAT_QUEUES = 0x07,
	NVL_FEAT_WRITE_ATOMICITY = 0x0a,
	NVL_FEAT_EVENTS = 0x0b,
	NVL_FEAT_AUTONOMOUS_POWER = 0x0c,
	NVL_FEAT_HOST_MEMORY = 0x0d,
	NVL_FEAT_TIMESTAMP = 0x0e,
	NVL_FEAT_KEEP_ALIVE = 0x0f,
	NVL_FEAT_THERMAL_MANAGEMENT = 0x10,
	NVL_FEAT_HOST_BEHAVIOUR = 0x16,
	NVL_FEAT_HOST_ID = 0x81,
	NVL_FEAT_RESERVATION_MASK = 0x82,
	NVL_FEAT_RESERVATION_PERSISTENCE = 0x83,
	NVL_FEAT_WRITE_PROTECTION = 0x84,
};

struct nvl_host_behaviour {
	uint8_t acre, etdas, lbafee, reserved[509];
};
NVL_WIRE_SIZE(struct nvl_host_behaviour, 512);

/* Bits of the event configuration feature and of OAES. */
#define NVL_EVENT_HEALTH 0xffU
#define NVL_EVENT_NS_CHANGED (1U << 8)
#define NVL_EVENT_ANA (1U << 11)
#define NVL_EVENT_DISCOVERY (1U << 31)

enum nvl_register {
	NVL_REG_CAP = 0x00,
	NVL_REG_VS = 0x08,
	NVL_REG_INTMS = 0x0c,
	NVL_REG_CC = 0x14,
	NVL_REG_CSTS = 0x1c,
	NVL_REG_AQA = 0x24,
	NVL_REG_ASQ = 0x28,
	NVL_REG_ACQ = 0x30,
	NVL_REG_CRTO = 0x68,
	NVL_REG_DOORBELLS = 0x1000,
};

#define NVL_CAP_MAX_ENTRIES(cap) ((uint32_t)((cap)&0xffff) + 1)
#define NVL_CAP_CONTIGUOUS (UINT64_C(1) << 16)
#define NVL_CAP_TIMEOUT_SHIFT 24 /* in units of 500 ms */
#define NVL_CAP_DOORBELL_STRIDE(cap) (4U << ((cap) >> 32 & 0xf))
#define NVL_CAP_NVM_COMMANDS (UINT64_C(1) << 37)
#define NVL_CAP_MIN_PAGE(cap) (NVL_NVME_PAGE << ((cap) >> 48 & 0xf))
#define NVL_CAP_CRWMS (UINT64_C(1) << 59) /* the register CRTO is there */
#define NVL_CAP_CRIMS (UINT64_C(1) << 60) /* the controller can be ready before its namespaces are */

enum {
	NVL_CC_ENABLE = 1 << 0,
	NVL_CC_COMMAND_SET = 7 << 4,
	NVL_CC_PAGE_SIZE = 0xf << 7,
	NVL_CC_ARBITRATION = 7 << 11,
	NVL_CC_SHUTDOWN = 3 << 14,
	NVL_CC_SHUTDOWN_NORMAL = 1 << 14,
	NVL_CC_ENTRY_SIZES = 6 << 16 | 4 << 20,
};

enum {
	NVL_CSTS_READY = 1 << 0,
	NVL_CSTS_FATAL = 1 << 1,
	NVL_CSTS_SHUTDOWN = 3 << 2,
	NVL_CSTS_SHUTTING_DOWN = 1 << 2,
	NVL_CSTS_SHUT_DOWN = 2 << 2,
	NVL_CSTS_PAUSED = 1 << 5, /* while it activates firmware */
};
