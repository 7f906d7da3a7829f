/* The host's side of DH-HMAC-CHAP, on the thread that connects. */
#include "nvme/fabric.h"

#include "auth/dhchap.h"
#include "util/log.h"

static int transfer(struct nvl_nvme_queue *queue, enum nvl_fabrics_type type, uint32_t len,
		    struct nvl_error *err)
{
	struct nvl_nvme_command command = {
		.what = type == NVL_FC_AUTH_SEND ? "Authentication Send" : "Authentication Receive",
		.sqe = { .opcode = NVL_OPC_FABRICS,
			 .fctype = type,
			 .cdw10 = NVL_AUTH_PROTOCOL,
			 .cdw11 = len },
		.data = queue->ctrlr->admin_data,
		.len = len,
		.timeout = nvl_fabric_of(queue->ctrlr)->how.timeout,
	};

	return nvl_nvme_execute(queue, &command, err);
}

static int send_message(struct nvl_nvme_queue *queue, const struct nvl_dhchap *exchange,
			struct nvl_error *err)
{
	memcpy(queue->ctrlr->admin_data, &exchange->message, exchange->len);
	return exchange->len ? transfer(queue, NVL_FC_AUTH_SEND, exchange->len, err) : 0;
}

/* Sends the message, and has `step` make the next one from the answer. */
static int round_trip(struct nvl_nvme_queue *queue, struct nvl_dhchap *exchange, nvl_dhchap_step *step,
		      struct nvl_error *err)
{
	struct nvl_nvme_ctrlr *ctrlr = queue->ctrlr;
	int rc = send_message(queue, exchange, err);

	if (rc)
		return rc;
	memset(ctrlr->admin_data, 0, NVL_IDENTIFY_SIZE);
	rc = transfer(queue, NVL_FC_AUTH_RECEIVE, NVL_IDENTIFY_SIZE, err);
	if (rc)
		return rc;
	nvl_dhchap_take(exchange, ctrlr->admin_data, NVL_IDENTIFY_SIZE);

	const char *reason = step(exchange);

	if (!reason)
		return 0;
	/* Log the failure too, because during a reconnect no caller receives the error. */
	if (ctrlr->monitor.user)
		nvl_warn_limited("authentication with %s failed: %s", ctrlr->address, reason);
	send_message(queue, exchange, NULL);
	return nvl_fail(err, EACCES, "authentication of host '%s' with %s failed: %s", exchange->hostnqn,
			ctrlr->address, reason);
}

static int check_read(const char *parameter, const struct nvl_key *key, struct nvl_error *err)
{
	if (key && !nvl_key_secret(key, NVL_KEY_DHCHAP))
		return nvl_fail(err, ENOKEY,
				"%s '%s' has no DH-HMAC-CHAP key from its file; repeat keyring_file_add_key",
				parameter, key->name);
	return 0;
}

static int authenticate(struct nvl_nvme_queue *queue, struct nvl_error *err)
{
	struct nvl_fabric *fabric = nvl_fabric_of(queue->ctrlr);
	const struct nvl_dhchap_keys *keys = &fabric->remote.dhchap;
	struct nvl_dhchap exchange = { .hostnqn = fabric->identity.hostnqn,
				       .subnqn = fabric->identity.subnqn,
				       .digests = fabric->base.opts.dhchap_digests,
				       .groups = fabric->base.opts.dhchap_dhgroups };

	if (check_read("dhchap_key", keys->host, err) || check_read("dhchap_ctrlr_key", keys->ctrlr, err))
		return -ENOKEY;
	nvl_dhchap_use_keys(&exchange, keys->host, keys->ctrlr);
	nvl_dhchap_negotiate(&exchange, ++fabric->transactions);

	int rc = round_trip(queue, &exchange, nvl_dhchap_reply, err);

	if (!rc)
		rc = round_trip(queue, &exchange, nvl_dhchap_verify_ctrlr, err);
	if (!rc)
		rc = send_message(queue, &exchange, err);
	nvl_wipe(&exchange, sizeof(exchange));
	return rc;
}

int nvl_fabric_authenticate(struct nvl_nvme_queue *queue, uint64_t connect_result, struct nvl_error *err)
{
	const struct nvl_fabric *fabric = nvl_fabric_of(queue->ctrlr);
	const char *address = fabric->base.address;
	bool is_asked = connect_result & NVL_CONNECT_AUTHENTICATE;

	if (connect_result & NVL_CONNECT_AUTHENTICATE_FOR_TLS)
		return nvl_fail(err, EACCES,
				"%s asks for authentication that leads to TLS, which nvlane does not have",
				address);
	if (is_asked && !fabric->remote.dhchap.host)
		return nvl_fail(err, EACCES, "%s asks for authentication; give the dhchap_key of host '%s'",
				address, fabric->identity.hostnqn);
	/* With a controller key, a target that does not ask for authentication is refused, since an impostor
	 * would not ask either. This applies only to the admin queue, because some targets authenticate no
	 * other. */
	if (!is_asked && fabric->remote.dhchap.ctrlr && !queue->qid &&
	    strcmp(fabric->base.subnqn, NVL_DISCOVERY_NQN) != 0)
		return nvl_fail(
			err, EACCES,
			"%s has no key for host '%s', so it cannot prove that it has dhchap_ctrlr_key",
			address, fabric->identity.hostnqn);
	return is_asked ? authenticate(queue, err) : 0;
}

int nvl_nvme_set_keys(struct nvl_nvme_ctrlr *ctrlr, const struct nvl_dhchap_keys *keys, struct nvl_error *err)
{
	struct nvl_dhchap_keys *own = &nvl_fabric_of(ctrlr)->remote.dhchap;

	pthread_mutex_lock(&ctrlr->monitor.lock);

	struct nvl_dhchap_keys old = *own;

	*own = *keys;

	int rc = keys->host && ctrlr->is_open && !nvl_load(ctrlr->link.error)
			 ? authenticate(ctrlr->admin, err)
			 : 0;

	if (rc)
		*own = old;
	pthread_mutex_unlock(&ctrlr->monitor.lock);
	nvl_nvme_wake_monitor(ctrlr);
	return rc;
}
