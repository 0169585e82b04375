/* Fuzzes the readers of OOB messages, for AddressSanitizer: oob_fuzzer JOBS SEED.
 *
 * In each job three ranks on hosts of their own make calls, and the store corrupts a few messages.
 * A call may then fail or stall, but there may be no memory error. */
#include "backends/store/store.h"
#include "bootstrap/oob_thread.h"
#include "comm/drive.h"
#include "comm/link.h"
#include "ranks.h"

enum { SIZE = 3, CALLS = 5, STEPS = 40, MOST_MESSAGES = 512, MOST_BYTES = 8192, OVERDUE_STEP = 30 };

typedef struct {
    size_t length;
    char bytes[MOST_BYTES];
} message;

typedef struct {
    ost_store_transport transport;
    ost_comm *world;
    ost_request requests[CALLS];
    int32_t sent[SIZE], received[CALLS][SIZE];
    size_t posted, waiting;
    message mailbox[MOST_MESSAGES];
} player;

static player players[SIZE];
static uint64_t state, corrupts_one_in;

static void corrupt(message *each)
{
    const size_t at = draw(&state, each->length);
    /* Most bytes of a long message are text, which nothing interprets. */
    const size_t early = at % (sizeof(ost_oob_header) + 64);
    switch (draw(&state, 4)) {
    case 0:
        each->length = at;
        break;
    case 1:
        each->bytes[early] = (char)draw(&state, 256);
        break;
    case 2:
        each->bytes[early] = (char)draw(&state, 8);
        break;
    default:
        memset(each->bytes + at, (int)draw(&state, 256), each->length - at);
    }
}

static ost_status find(ost_store_transport *transport, int32_t rank, uint64_t *address,
                       ost_error *error)
{
    (void)transport, (void)error;
    *address = (uint64_t)rank + 1;
    return OST_OK;
}

static ost_status post(ost_store_transport *transport, int32_t rank, uint64_t address,
                       const void *bytes, size_t length, ost_error *error)
{
    (void)transport, (void)address, (void)error;
    if (rank < 0 || rank >= SIZE)
        return OST_OK;
    const bool is_corrupt = corrupts_one_in && draw(&state, corrupts_one_in) == 0;
    const bool is_doubled = is_corrupt && draw(&state, 4) == 0;
    for (int copy = 0; copy <= is_doubled; copy++) {
        REQUIRE(players[rank].waiting < MOST_MESSAGES && length <= MOST_BYTES, "");
        message *each = &players[rank].mailbox[players[rank].waiting++];
        memcpy(each->bytes, bytes, each->length = length);
        if (is_corrupt && !is_doubled)
            corrupt(each);
    }
    return OST_OK;
}

static ost_status collect(ost_store_transport *transport, ost_oob *oob, ost_error *error)
{
    player *own = (player *)transport;
    for (size_t i = 0; i < own->waiting; i++) {
        const message *each = &own->mailbox[i];
        void *exact = memcpy(malloc(each->length + !each->length), each->bytes, each->length);
        /* The real OOB thread stops at a bad message. Going on reaches more code. */
        const ost_status ignored = ost_oob_receive(oob, exact, each->length, error);
        (void)ignored;
        free(exact);
    }
    own->waiting = 0;
    return OST_OK;
}

static void post_next(player *own, int32_t rank)
{
    static const ost_kind METHODS[CALLS] = {OST_BARRIER, OST_ALL_GATHER_OBJECT,
                                            OST_BROADCAST_OBJECT, OST_ALL_TO_ALL, OST_SEND};
    static const ost_part UNEVEN[SIZE] = {0};
    const ost_kind listed = METHODS[own->posted];
    const bool receives = listed == OST_SEND && rank == 1;
    ost_request *request = &own->requests[own->posted];
    ost_op *op = &request->op;
    prepare(request, own->world, receives ? OST_RECV : listed,
            listed != OST_SEND || receives ? 0 : 1);
    if (ost_op_sends(op, rank))
        op->send = (ost_span){.data = (char *)own->sent, .count = 1};
    if (ost_op_receives(op, rank))
        op->recv = (ost_span){.data = (char *)own->received[own->posted], .count = 1};
    if ((op->uneven = listed == OST_ALL_TO_ALL))
        op->send.parts = op->recv.parts = UNEVEN;
    if ((request->compare_only = ost_op_has_tensors(op)))
        op->device = 0;
    request->backend = &ost_store_backend;
    request->timeout = 1;
    own->posted += !ost_post(request, &(ost_error){0});
}

/* The last rank has no part in the transfer. Returns whether it has finished all its calls. */
static bool step_rank(int32_t rank, int64_t now, bool is_overdue)
{
    player *own = &players[rank];
    ost_request *last = own->posted ? &own->requests[own->posted - 1] : NULL;
    while (last && ost_lane_drive(last->lane, is_overdue ? now : 0))
        continue;
    const bool is_free = !last || !(ost_request_is_queued(last) || ost_request_has_failed(last));
    const bool is_done = is_free && own->posted == (size_t)(CALLS - (rank == SIZE - 1));
    if (is_free && !is_done)
        post_next(own, rank);
    REQUIRE(!ost_oob_progress(own->world->job->oob, &own->transport, now, &(ost_error){0}), "");
    return is_done;
}

static bool run_job(int32_t generation)
{
    for (int32_t rank = 0; rank < SIZE; rank++) {
        player *own = &players[rank];
        own->transport = (ost_store_transport){find, post, collect};
        own->posted = own->waiting = 0;
        own->world = join(rank, SIZE,
                          (ost_bootstrap_params){.generation = generation * SIZE + rank,
                                                 .host = (uint64_t)rank,
                                                 .address = (uint64_t)rank + 1,
                                                 .inter_node_backend = &ost_store_backend});
    }
    int32_t done = 0;
    const int64_t start = ost_now();
    for (int64_t tick = 0; tick < STEPS && done < SIZE; tick++) {
        done = 0;
        for (int32_t rank = 0; rank < SIZE; rank++)
            done += step_rank(rank, start + tick * OST_SECOND, tick >= OVERDUE_STEP);
    }
    for (int32_t rank = 0; rank < SIZE; rank++) {
        ost_abort(players[rank].world);
        for (int32_t other = rank; other < SIZE; other++)
            step_rank(other, start + STEPS * OST_SECOND, true);
        leave(players[rank].world);
    }
    return done == SIZE;
}

int main(int count, char **arguments)
{
    REQUIRE(count == 3, "oob_fuzzer JOBS SEED");
    const int32_t jobs = (int32_t)strtol(arguments[1], NULL, 10);
    state = strtoull(arguments[2], NULL, 10);
    REQUIRE(run_job(0), "with no message corrupted");
    int32_t disturbed = 0;
    for (int32_t job = 1; job <= jobs; job++) {
        corrupts_one_in = 2 + draw(&state, 30);
        disturbed += !run_job(job);
    }
    printf("%d of %d jobs were disturbed\n", disturbed, jobs);
    return 0;
}
