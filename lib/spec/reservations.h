/* Reservations: their commands' fields and data. */
#pragma once

#include "spec/nvme.h"

enum nvl_reservation_type {
	NVL_UNRESERVED,
	NVL_WRITE_EXCLUSIVE,
	NVL_EXCLUSIVE_ACCESS,
	NVL_WRITE_EXCLUSIVE_REGISTRANTS_ONLY,
	NVL_EXCLUSIVE_ACCESS_REGISTRANTS_ONLY,
	NVL_WRITE_EXCLUSIVE_ALL_REGISTRANTS,
	NVL_EXCLUSIVE_ACCESS_ALL_REGISTRANTS,
};

/* The fields of CDW10 in the reservation commands. */
#define NVL_RESERVATION_ACTION(cdw10) ((cdw10)&7)
#define NVL_RESERVATION_IGNORE_KEY (1U << 3)
#define NVL_RESERVATION_TYPE(cdw10) ((uint8_t)((cdw10) >> 8))
#define NVL_RESERVATION_PERSISTENCE(cdw10) ((cdw10) >> 30)

enum { NVL_REGISTER, NVL_UNREGISTER, NVL_REPLACE };
enum { NVL_ACQUIRE, NVL_PREEMPT, NVL_PREEMPT_AND_ABORT };
enum { NVL_RELEASE, NVL_CLEAR };
enum { NVL_PERSISTENCE_STAYS, NVL_PERSISTENCE_OFF = 2, NVL_PERSISTENCE_ON };

/* RESCAP */
enum { NVL_RESCAP_PERSISTENCE = 1 << 0, NVL_RESCAP_ALL_TYPES = 0x7e, NVL_RESCAP_IGNORE_KEY_1_3 = 1 << 7 };

/* The data of Register, Acquire and Release. Release has only `crkey`. */
struct nvl_reservation_keys {
	uint64_t crkey;
	union {
		uint64_t nrkey; /* in Register */
		uint64_t prkey; /* in Acquire */
	};
};

struct __attribute__((packed)) nvl_reservation_status {
	uint32_t gen;
	uint8_t rtype;
	uint16_t regctl;
	uint8_t reserved7[2], ptpls, reserved10[54];
};
NVL_WIRE_SIZE(struct nvl_reservation_status, 64);

struct nvl_registrant_status {
	uint16_t cntlid;
	uint8_t rcsts, reserved3[5];
	uint64_t rkey;
	uint8_t hostid[16], reserved32[32];
};
NVL_WIRE_SIZE(struct nvl_registrant_status, 64);

/* Each value is also the number of the notice's bit in the notification mask. */
enum nvl_reservation_notice {
	NVL_NO_NOTICE,
	NVL_REGISTRATION_PREEMPTED,
	NVL_RESERVATION_RELEASED,
	NVL_RESERVATION_PREEMPTED
};
#define NVL_RESERVATION_NOTICES 0x0eU

struct nvl_reservation_page {
	uint64_t lpc;
	uint8_t rnlpt, nalp, reserved10[2];
	uint32_t nsid;
	uint8_t reserved16[48];
};
NVL_WIRE_SIZE(struct nvl_reservation_page, 64);
