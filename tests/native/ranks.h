/* For programs that play all ranks of a job in one process, on the product's own core. */
#ifndef OST_TESTS_NATIVE_RANKS_H
#define OST_TESTS_NATIVE_RANKS_H

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "backends/shm/shm.h"
#include "base/clock.h"
#include "base/hash.h"
#include "comm/lifecycle.h"
#include "comm/submit.h"

#define REQUIRE(condition, why)                                                  \
    do {                                                                         \
        if (!(condition)) {                                                      \
            fprintf(stderr, "line %d: not %s: %s\n", __LINE__, #condition, why); \
            _exit(1);                                                            \
        }                                                                        \
    } while (0)

static inline uint64_t draw(uint64_t *state, uint64_t below)
{
    return ost_hash_mix(*state += 0x9e3779b97f4a7c15U) % below;
}

static inline void stay(ost_waiter *waiter)
{
    (void)waiter;
}

static inline bool is_never_interrupted(ost_waiter *waiter)
{
    if (waiter->thread_count)
        *waiter->thread_count = 1;
    return false;
}

#define WAITER (&(ost_waiter){.on_slow_call = stay, .is_interrupted = is_never_interrupted})

static inline bool await_no_teardown(ost_waiter *waiter)
{
    (void)waiter;
    return true;
}

/* Returns the communicator of all ranks. The prefix and limitation of `params` are filled in. */
static inline ost_comm *join(int32_t rank, int32_t size, ost_bootstrap_params params)
{
    static const ost_backend no_device = {.await_teardown = await_no_teardown};
    const ost_job_settings settings = {
        .rank = rank, .size = size, .cpu_backend = &ost_shm_backend, .device_backend = &no_device};
    char prefix[64];
    snprintf(prefix, sizeof prefix, "orthostrat-test/%d", getpid());
    params.socket_prefix = prefix;
    params.unsupported_message = "";
    const ost_ranks members = ost_ranks_range(0, size);
    ost_error error;
    ost_job *job;
    ost_comm *world;
    REQUIRE(!ost_job_start(&job, &settings, &error) && !ost_job_join(job, &params, &error) &&
                !ost_comm_acquire(job, 0, &members, &world, &error),
            error.message);
    return world;
}

static inline void leave(ost_comm *world)
{
    ost_job *job = world->job;
    ost_comm_release(world);
    ost_jobs_stop(&job, 1, WAITER);
    ost_job_release(job);
}

/* The operation's buffers are still to be set. */
static inline void prepare(ost_request *request, ost_comm *comm, ost_kind method, int32_t root)
{
    ost_request_init(request);
    request->op =
        (ost_op){.kind = ost_rules[method].carried_as,
                 .method = method,
                 .dtype = ost_dtype_of(OST_INT32),
                 .size = comm->members.size,
                 .position = comm->position,
                 .root = ost_rules[method].rooted || ost_rules[method].pairwise ? root : 0,
                 .device = OST_CPU};
    request->comm = comm;
    request->backend = &ost_shm_backend;
    request->group_name = "";
    request->timeout = 60 * OST_SECOND;
}

#endif
