/* The benchmarks' load generator: one thread that polls, for any NVMe/TCP target. It checks framing, status
 * and digests, but not data. It overwrites namespace 1, and prints one line of JSON. */
#include "queue.h"

#include <arpa/inet.h>
#include <signal.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <unistd.h>

#define USAGE                                                                                                \
	"usage: load -p PORT [-a ADDRESS] [-n SUBNQN] [-H HOSTNQN] [-c CONNECTIONS] [-q DEPTH] [-s BYTES]\n" \
	"            [-r READ_PERCENT] [-t SECONDS] [OPTION...]\n"                                           \
	"  -g                   both digests\n"                                                              \
	"  -I IDENTITY -K HEX   TLS with this pre-shared key\n"                                              \
	"  -B BYTES             add a bulk writer of depth 32, which is reported apart\n"                    \
	"  -k PID               gets SIGUSR1 when counting starts, and SIGUSR2 when it ends\n"               \
	"  -F                   go once through the whole disk in order, however long that takes\n"          \
	"  -N COUNT             send that many commands, and time them all, with no warm-up\n"               \
	"  -w                   go on after SECONDS until every kind of queue has completed something"
#define CONNECTIONS_MAX 1024
#define BULK_DEPTH 32
#define WARM_UP (60 * MSEC)
#define OVERTIME_MAX (60 * SEC)
#define BUCKET (USEC / 10)
#define BUCKETS (1U << 20)

static struct {
	unsigned connections, depth, size, read_percent, bulk_size, brake, count;
	double seconds;
	bool fills, waits;
} load = { .connections = 3, .depth = 32, .size = 4096, .read_percent = 100, .seconds = 3 };

static struct host host = { .target.sin_family = AF_INET,
			    .subnqn = "nqn.2016-06.io.spdk:cnode1",
			    .hostnqn = "nqn.2014-08.org.example:load" };
static struct queue *queues[CONNECTIONS_MAX + 1];
static uint8_t payload[MIB] __attribute__((aligned(4096)));

static bool counting;
static uint64_t submitted, done, bulk_bytes, total_latency, idle_time;
static uint32_t histogram[BUCKETS];

static uint64_t next_random(void)
{
	static uint64_t state = 88172645463325252ULL;

	state ^= state << 13;
	state ^= state >> 7;
	state ^= state << 17;
	return state;
}

static void submit(struct queue *queue, uint16_t cid, uint64_t now)
{
	if (load.count && submitted++ >= load.count)
		return;

	uint32_t blocks = queue->io_size / host.block_size;
	uint64_t extent = (load.fills ? submitted++ : next_random()) % (host.blocks / blocks);
	bool reads = next_random() % 100 < queue->read_percent;
	bool in_capsule = !reads && queue->io_size <= host.in_capsule;
	struct nvl_pdu_command pdu = {
		.header = { .type = NVL_PDU_COMMAND, .hlen = sizeof(pdu) },
		.sqe = { .opcode = reads ? NVL_OPC_READ : NVL_OPC_WRITE,
			 .flags = NVL_SQE_USES_SGL,
			 .cid = cid,
			 .nsid = 1,
			 .sgl = { .length = queue->io_size,
				  .type = in_capsule ? NVL_SGL_IN_CAPSULE : NVL_SGL_TRANSPORT },
			 .rw = { .slba = extent * blocks, .nlb = (uint16_t)(blocks - 1) } },
	};

	queue->started_at[cid] = now;
	queue_add_pdu(queue, &pdu.header, payload, in_capsule ? queue->io_size : 0);
}

static void complete(struct queue *queue, uint16_t cid, uint64_t now)
{
	if (cid >= queue->depth)
		die("the target completed command %u, which does not exist", cid);
	if (counting && queue->is_bulk) {
		bulk_bytes += queue->io_size;
	} else if (counting) {
		uint64_t latency = now - queue->started_at[cid];

		done++;
		total_latency += latency;
		histogram[NVL_MIN(latency / BUCKET, BUCKETS - 1)]++;
	}
	submit(queue, cid, now);
}

static void answer_r2t(struct queue *queue, struct nvl_pdu_transfer pdu)
{
	for (uint32_t end = pdu.r2to + pdu.r2tl; pdu.datao < end; pdu.datao += pdu.datal) {
		pdu.datal = NVL_MIN(end - pdu.datao, queue->max_h2c);
		pdu.header =
			(struct nvl_pdu_header){ .type = NVL_PDU_H2C_DATA,
						 .flags = pdu.datao + pdu.datal == end ? NVL_PDU_LAST : 0,
						 .hlen = sizeof(pdu) };
		queue_add_pdu(queue, &pdu.header, payload + pdu.datao, pdu.datal);
	}
}

static void check_digest(const uint8_t *bytes, size_t len)
{
	if (memcmp(bytes + len, &(uint32_t){ crc32c(bytes, len) }, NVL_DIGEST_SIZE) != 0)
		die("a digest is wrong");
}

static void handle(struct queue *queue, const void *pdu, uint64_t now)
{
	const struct nvl_pdu_header *header = pdu;
	const struct nvl_pdu_transfer *transfer = pdu;
	const struct nvl_pdu_response *response = pdu;

	if (queue->digests)
		check_digest(pdu, header->hlen);
	if (header->type == NVL_PDU_C2H_DATA) {
		if (queue->digests)
			check_digest((const uint8_t *)pdu + header->pdo, transfer->datal);
		if (header->flags & NVL_PDU_SUCCESS)
			complete(queue, transfer->cccid, now);
	} else if (header->type == NVL_PDU_R2T) {
		answer_r2t(queue, *transfer);
	} else if (header->type == NVL_PDU_RESPONSE && !(response->cqe.status >> 1)) {
		complete(queue, response->cqe.cid, now);
	} else {
		die("I/O failed: PDU type %d, status %#x", header->type, response->cqe.status >> 1);
	}
}

static void serve(struct queue *queue)
{
	if (!queue_receive(queue))
		return;

	uint64_t now = clock_ns();
	size_t at = 0;

	for (const struct nvl_pdu_header *header; (header = queue_pdu_at(queue, at)); at += header->plen)
		handle(queue, header, now);
	queue_consume(queue, at);
	queue_flush(queue);
}

static bool owes_work(void)
{
	if (load.fills)
		return done * load.size < host.blocks * host.block_size;
	if (load.count)
		return done < load.count;
	return load.waits && (!done || (load.bulk_size && !bulk_bytes));
}

static void tell_brake(int signal)
{
	if (load.brake)
		kill((pid_t)load.brake, signal);
}

static void run(int epoll_fd, unsigned count)
{
	bool is_finite = load.fills || load.count;
	uint64_t now = clock_ns(), start = now + (is_finite ? 0 : WARM_UP);
	uint64_t end = start + (is_finite ? 0 : (uint64_t)(load.seconds * SEC));

	while (now < end || (owes_work() && now < end + OVERTIME_MAX)) {
		struct epoll_event events[64];
		uint64_t before = now;

		if (!counting && now >= start)
			tell_brake(SIGUSR1);
		counting = now >= start;
		for (unsigned i = 0; i < count; i++)
			queue_flush(queues[i]);

		int ready = epoll_wait(epoll_fd, events, NVL_COUNT(events), 0);

		for (int i = 0; i < ready; i++)
			serve(events[i].data.ptr);
		now = clock_ns();
		if (counting && !ready)
			idle_time += now - before;
	}
	tell_brake(SIGUSR2);
	if (!done || owes_work())
		die("too little I/O completed");
	if (is_finite || load.waits)
		load.seconds = (double)(now - start) / SEC;
}

static double percentile_us(double fraction)
{
	uint64_t seen = 0;
	unsigned bucket = 0;

	while (bucket < BUCKETS - 1 && (double)(seen += histogram[bucket]) < (double)done * fraction)
		bucket++;
	return (double)(bucket * BUCKET) / USEC;
}

/* `idle` is the share of the time in which no reply waited for us. Near 0, the target is not the limit. */
static void report(void)
{
	printf("{\"iops\": %.0f, \"mean_us\": %.1f, \"p50_us\": %.1f, \"p99_us\": %.1f, \"p9999_us\": %.1f, "
	       "\"bulk_mib_s\": %.1f, \"idle\": %.2f}\n",
	       (double)done / load.seconds, (double)total_latency / USEC / (double)done, percentile_us(0.5),
	       percentile_us(0.99), percentile_us(0.9999), (double)bulk_bytes / load.seconds / MIB,
	       (double)idle_time / SEC / load.seconds);
}

static void parse(int argc, char **argv)
{
	const char *address = "127.0.0.1", *number_letters = "pcqsrBkN", *text_letters = "anHIK",
		   *flag_letters = "gFw";
	unsigned port = 0;
	unsigned *numbers[] = { &port,	     &load.connections,	 &load.depth,
				&load.size,  &load.read_percent, &load.bulk_size,
				&load.brake, &load.count };
	const char **texts[] = { &address, &host.subnqn, &host.hostnqn, &host.psk_identity, &host.psk };
	bool *flags[] = { &host.digests, &load.fills, &load.waits };

	for (int letter; (letter = getopt(argc, argv, "p:c:q:s:r:B:k:N:a:n:H:I:K:t:gFw")) != -1;) {
		if (strchr(number_letters, letter))
			*numbers[strchr(number_letters, letter) - number_letters] = parse_number(optarg);
		else if (strchr(text_letters, letter))
			*texts[strchr(text_letters, letter) - text_letters] = optarg;
		else if (strchr(flag_letters, letter))
			*flags[strchr(flag_letters, letter) - flag_letters] = true;
		else if (letter == 't')
			load.seconds = strtod(optarg, NULL);
		else
			die("%s", USAGE);
	}
	if (!port || port > UINT16_MAX || !inet_aton(address, &host.target.sin_addr) || load.seconds <= 0 ||
	    !host.psk != !host.psk_identity || (load.fills && load.count))
		die("%s", USAGE);
	if (!load.depth || load.depth > DEPTH_MAX || !load.connections || load.connections > CONNECTIONS_MAX)
		die("there must be 1 to %d connections, of depth 1 to %d", CONNECTIONS_MAX, DEPTH_MAX);
	host.target.sin_port = htons((uint16_t)port);
}

static struct queue *add_queue(int epoll_fd, unsigned index)
{
	bool is_bulk = index == load.connections;
	struct queue *queue = open_queue(&host, (uint16_t)(index + 1), is_bulk ? BULK_DEPTH : load.depth);

	queue->is_bulk = is_bulk;
	queue->read_percent = is_bulk ? 0 : load.read_percent;
	queue->io_size = is_bulk ? NVL_MIN(load.bulk_size, host.max_transfer) : load.size;
	if (!queue->io_size || queue->io_size > host.max_transfer || queue->io_size % host.block_size)
		die("a size must be a multiple of %u, up to %u", host.block_size, host.max_transfer);
	epoll_ctl(epoll_fd, EPOLL_CTL_ADD, queue->fd, &(struct epoll_event){ EPOLLIN, { queue } });
	return queue;
}

int main(int argc, char **argv)
{
	parse(argc, argv);

	unsigned count = load.connections + (load.bulk_size > 0);
	int epoll_fd = epoll_create1(0);

	for (size_t i = 0; i < sizeof(payload); i++)
		payload[i] = (uint8_t)next_random();
	open_controller(&host, count);
	for (unsigned i = 0; i < count; i++)
		queues[i] = add_queue(epoll_fd, i);
	for (unsigned i = 0; i < count; i++)
		for (unsigned cid = 0; cid < queues[i]->depth; cid++)
			submit(queues[i], (uint16_t)cid, clock_ns());
	run(epoll_fd, count);
	report();
	return EXIT_SUCCESS;
}
