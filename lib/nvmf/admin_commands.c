/* The admin command set. */
#include "nvmf/command.h"

#include "nvmf/ctrlr.h"
#include "spec/identify.h"

static uint16_t check_identify(struct nvl_req *req)
{
	return req->len < NVL_IDENTIFY_SIZE ? NVL_SC_SGL_LENGTH : NVL_SC_SUCCESS;
}

static void run_keep_alive(struct nvl_req *req)
{
	req->qp->ctrlr->setup = NVL_SETUP_OVER;
	nvl_ctrlr_keep_alive(req->qp);
	nvl_req_complete(req, NVL_SC_SUCCESS);
}

const struct nvl_command nvl_admin_commands[NVL_OPCODES] = {
	[NVL_OPC_GET_LOG] = { .flags = NVL_CMD_TO_HOST | NVL_CMD_DISCOVERY_TOO, .run = nvl_run_get_log },
	[NVL_OPC_IDENTIFY] = { .flags = NVL_CMD_TO_HOST | NVL_CMD_DISCOVERY_TOO,
			       .check = check_identify,
			       .run = nvl_run_identify },
	[NVL_OPC_ABORT] = { .run = nvl_run_abort },
	[NVL_OPC_SET_FEATURES] = { .flags = NVL_CMD_FROM_HOST | NVL_CMD_DISCOVERY_TOO,
				   .run = nvl_run_set_features },
	[NVL_OPC_GET_FEATURES] = { .flags = NVL_CMD_TO_HOST | NVL_CMD_DISCOVERY_TOO,
				   .run = nvl_run_get_features },
	[NVL_OPC_ASYNC_EVENT] = { .flags = NVL_CMD_DISCOVERY_TOO, .run = nvl_run_event_request },
	[NVL_OPC_KEEP_ALIVE] = { .flags = NVL_CMD_DISCOVERY_TOO, .run = run_keep_alive },
};
