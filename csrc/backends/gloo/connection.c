#include "backends/gloo/connection.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/thread.h"

/* A member that fails closes its sockets at once, whereas its report travels through the store. So
 * a broken connection is blamed only after this long, and twice the store's delay. */
static const int64_t GRACE_PERIOD = OST_SECOND;
static const int64_t TEARDOWN_LIMIT = 5 * OST_SECOND;

/* One piece of work for a helper thread. */
typedef struct {
    _Atomic enum { IDLE, RUNNING, DONE, FAILED } state;
    const ost_msg_call *calls;
    int count;
    int32_t lost_peer;
    ost_error error;
    int64_t failed_at;
} work_item;

typedef struct {
    ost_msg_inflight inflight;
    ost_gloo_connection *connection;
    pthread_t thread;
    bool has_thread;
    work_item work;
    ost_msg_call *calls; /* started, and handed to the thread by the next test */
    int count, capacity;

    /* Gloo has no probe, so that receives the message with which the peer's next send begins. */
    bool is_probing;
    ost_msg_call probe;
    ost_call probed;
    void *probed_output; /* of the receive that has since been started for that message */
} lane_state;

struct ost_gloo_connection {
    const ost_gloo_binding *binding;
    const ost_transport_params *params;
    const char *id;
    int32_t position, size;
    work_item connecting;
    lane_state lanes[2];
    void (*on_closed)(void *);
    void *argument;
    bool was_transferring; /* when it was closed */

    pthread_mutex_t lock; /* guards the rest; a leaf */
    pthread_cond_t changed;
    void *context;
    ost_bell *bell; /* NULL once it is closed */
};

/* The connections that are being torn down, and those of them that were closed in a transfer. */
static _Atomic int closing, aborting;

/* A forked child has none of the threads that would end those teardowns. */
static void forget_teardowns(void)
{
    closing = aborting = 0;
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, forget_teardowns);
}

/* Needs the lock. */
static void finish(const ost_gloo_connection *connection, work_item *work, ost_status status)
{
    work->failed_at = ost_now();
    work->state = status == OST_OK ? DONE : FAILED;
    if (connection->bell)
        ost_bell_ring(connection->bell);
}

static void *serve_lane(void *argument)
{
    lane_state *lane = argument;
    ost_gloo_connection *connection = lane->connection;
    work_item *work = &lane->work;
    pthread_mutex_lock(&connection->lock);
    while (connection->bell) {
        if (work->state != RUNNING) {
            pthread_cond_wait(&connection->changed, &connection->lock);
            continue;
        }
        pthread_mutex_unlock(&connection->lock);
        const ost_status status = connection->binding->exchange(
            connection->context, work->calls, work->count, &work->lost_peer, &work->error);
        pthread_mutex_lock(&connection->lock);
        finish(connection, work, status);
    }
    pthread_mutex_unlock(&connection->lock);
    return NULL;
}

static void *connect_and_serve(void *argument)
{
    ost_gloo_connection *connection = argument;
    ost_error *error = &connection->connecting.error;
    void *context = NULL;
    ost_status status = connection->binding->create(connection->id, connection->position,
                                                    connection->size, &context, error);
    pthread_mutex_lock(&connection->lock);
    connection->context = context;
    if (status == OST_OK && connection->bell) {
        pthread_mutex_unlock(&connection->lock);
        status = connection->binding->connect(context, error);
        pthread_mutex_lock(&connection->lock);
    }
    finish(connection, &connection->connecting, status);
    pthread_mutex_unlock(&connection->lock);
    return serve_lane(&connection->lanes[0]);
}

static ost_step test_work(const ost_gloo_connection *connection, const work_item *work,
                          ost_error *error)
{
    const int state = work->state;
    if (state != FAILED)
        return state == DONE ? OST_STEP_FINISHED : OST_STEP_BLOCKED;
    const ost_transport_params *params = connection->params;
    if (ost_now() < work->failed_at + GRACE_PERIOD + 2 * ost_oob_latency(params->oob))
        return OST_STEP_BLOCKED;
    *error = work->error;
    if (work->lost_peer >= 0) {
        const int32_t rank = params->members[work->lost_peer].rank;
        ost_error_set(error, OST_ERR_PEER_LOST, "rank %d died, or is cut off from rank %d: %s",
                      rank, params->members[params->position].rank, work->error.message);
        ost_error_blame(error, rank);
    }
    return OST_STEP_FAILED;
}

ost_step ost_gloo_test_connected(ost_gloo_connection *connection, ost_error *error)
{
    return test_work(connection, &connection->connecting, error);
}

static ost_status submit(lane_state *lane, const ost_msg_call *calls, int count, ost_error *error)
{
    if (!lane->has_thread)
        OST_TRY(ost_thread_start(&lane->thread, "ost-gloo", serve_lane, lane, error));
    lane->has_thread = true;
    lane->work.calls = calls;
    lane->work.count = count;
    lane->work.lost_peer = -1;
    pthread_mutex_lock(&lane->connection->lock);
    lane->work.state = RUNNING;
    pthread_mutex_unlock(&lane->connection->lock);
    pthread_cond_broadcast(&lane->connection->changed);
    return OST_OK;
}

static ost_status start(ost_msg_inflight *inflight, const ost_msg_call *call, ost_error *error)
{
    lane_state *lane = (lane_state *)inflight;
    if (lane->is_probing && call->kind == OST_MSG_RECV) {
        lane->probed_output = call->output;
        return OST_OK;
    }
    /* An empty message only shows a wrong size, which the comparison has ruled out. */
    if (call->count == 0)
        return OST_OK;
    if (lane->count == lane->capacity) {
        const int capacity = 2 * (lane->capacity + 1);
        ost_msg_call *grown = realloc(lane->calls, (size_t)capacity * sizeof *grown);
        if (!grown)
            return ost_fail_memory(error);
        lane->calls = grown;
        lane->capacity = capacity;
    }
    lane->calls[lane->count++] = *call;
    return OST_OK;
}

static ost_step test(ost_msg_inflight *inflight, ost_error *error)
{
    lane_state *lane = (lane_state *)inflight;
    if (lane->work.state != IDLE) {
        const ost_step step = test_work(lane->connection, &lane->work, error);
        if (step != OST_STEP_FINISHED)
            return step;
        lane->work.state = IDLE;
        if (lane->is_probing)
            memcpy(lane->probed_output, &lane->probed, sizeof lane->probed);
        else
            lane->count = 0;
        lane->is_probing = false;
    }
    if (lane->count == 0)
        return OST_STEP_FINISHED;
    return submit(lane, lane->calls, lane->count, error) == OST_OK ? OST_STEP_BLOCKED
                                                                   : OST_STEP_FAILED;
}

static const ost_msg_library LIBRARY = {
    .eager_bytes = (size_t)1 << 30U, .start = start, .test = test};

ost_msg_inflight *ost_gloo_inflight(ost_gloo_connection *connection, size_t lane)
{
    return &connection->lanes[lane].inflight;
}

/* A peer that has gone has no message. Without a thread, the receive goes ahead and reports that.
 */
bool ost_gloo_probe(ost_gloo_connection *connection)
{
    lane_state *lane = &connection->lanes[1];
    if (lane->is_probing)
        return lane->work.state == DONE;
    lane->probe = (ost_msg_call){.kind = OST_MSG_RECV,
                                 .output = &lane->probed,
                                 .count = sizeof lane->probed,
                                 .peer = 1 - connection->position,
                                 .tag = OST_MSG_TAG_SEND};
    ost_error error;
    lane->is_probing = submit(lane, &lane->probe, 1, &error) == OST_OK;
    return !lane->is_probing;
}

static void free_connection(ost_gloo_connection *connection)
{
    for (size_t i = 0; i < OST_LENGTH(connection->lanes); i++) {
        free(connection->lanes[i].calls);
        free(connection->lanes[i].inflight.scratch);
    }
    pthread_mutex_destroy(&connection->lock);
    pthread_cond_destroy(&connection->changed);
    free(connection);
}

ost_status ost_gloo_open(const ost_gloo_binding *binding, const char *id,
                         const ost_transport_params *params, ost_gloo_connection **opened,
                         ost_error *error)
{
    ost_gloo_connection *connection = malloc(sizeof *connection);
    if (!connection)
        return ost_fail_memory(error);
    *connection = (ost_gloo_connection){.binding = binding,
                                        .params = params,
                                        .id = id,
                                        .position = params->position,
                                        .size = params->size,
                                        .connecting = {.state = RUNNING, .lost_peer = -1},
                                        .bell = params->members[params->position].bell};
    for (size_t i = 0; i < OST_LENGTH(connection->lanes); i++) {
        connection->lanes[i].inflight = (ost_msg_inflight){.library = &LIBRARY, .params = params};
        connection->lanes[i].connection = connection;
    }
    pthread_mutex_init(&connection->lock, NULL);
    pthread_cond_init(&connection->changed, NULL);
    connection->lanes[0].has_thread = true;
    const ost_status status = ost_thread_start(&connection->lanes[0].thread, "ost-gloo",
                                               connect_and_serve, connection, error);
    if (status == OST_OK)
        *opened = connection;
    else
        free_connection(connection);
    return status;
}

static void *tear_down(void *argument)
{
    ost_gloo_connection *connection = argument;
    pthread_mutex_lock(&connection->lock);
    void *context = connection->context;
    const bool is_busy = connection->connecting.state == RUNNING || connection->was_transferring;
    pthread_mutex_unlock(&connection->lock);
    if (context && is_busy)
        connection->binding->abort(context);
    for (size_t i = 0; i < OST_LENGTH(connection->lanes); i++)
        if (connection->lanes[i].has_thread)
            pthread_join(connection->lanes[i].thread, NULL);
    if (connection->context)
        connection->binding->destroy(connection->context);
    connection->on_closed(connection->argument);
    aborting -= connection->was_transferring;
    free_connection(connection);
    closing--;
    return NULL;
}

void ost_gloo_close(ost_gloo_connection *connection, void (*on_closed)(void *), void *argument)
{
    connection->on_closed = on_closed;
    connection->argument = argument;
    pthread_mutex_lock(&connection->lock);
    connection->bell = NULL;
    for (size_t i = 0; i < OST_LENGTH(connection->lanes); i++) {
        const int state = connection->lanes[i].work.state;
        connection->was_transferring |= state == RUNNING || state == FAILED;
    }
    pthread_mutex_unlock(&connection->lock);
    pthread_cond_broadcast(&connection->changed);
    closing++;
    aborting += connection->was_transferring;
    /* The binding takes the GIL, which the holder of a communicator's lock must not. So if there is
     * no thread to be had, the connection stays for good. */
    ost_error error;
    if (ost_thread_start(NULL, "ost-gloo-close", tear_down, connection, &error) != OST_OK) {
        closing--;
        aborting -= connection->was_transferring;
    }
}

bool ost_gloo_is_aborting(void)
{
    return aborting > 0;
}

void ost_gloo_await_aborts(void)
{
    const int64_t deadline = ost_now() + TEARDOWN_LIMIT;
    while (ost_gloo_is_aborting() && ost_now() < deadline)
        nanosleep(&(struct timespec){.tv_nsec = OST_MILLISECOND}, NULL);
}

static bool is_torn_down(void *deadline)
{
    return closing == 0 || ost_now() > *(int64_t *)deadline;
}

bool ost_gloo_await_teardown(ost_waiter *waiter)
{
    return ost_waiter_poll(waiter, is_torn_down, &(int64_t){ost_now() + TEARDOWN_LIMIT});
}
