#include "backends/nccl/registration.h"

#include <stdlib.h>

#include "backends/nccl/nccl_backend.h"
#include "backends/nccl/teardown.h"
#include "base/thread.h"
#include "comm/drive.h"
#include "comm/submit.h"

ost_status ost_nccl_check_registration(ost_error *error)
{
    if (ost_nccl.ncclMemAlloc && ost_nccl.ncclMemFree && ost_nccl.ncclCommRegister &&
        ost_nccl.ncclCommDeregister)
        return OST_OK;
    return ost_fail(error, OST_ERR_BACKEND,
                    "registered buffers need NCCL 2.19, but %d.%d.%d is loaded",
                    OST_NCCL_VERSION_PARTS(ost_nccl_version()));
}

ost_status ost_nccl_allocate(int32_t device, size_t bytes, char **memory, ost_error *error)
{
    ost_cuda_scope scope;
    OST_TRY(ost_nccl_check_registration(error));
    OST_TRY(ost_cuda_scope_enter_device(device, &scope, error));
    void *made = NULL;
    const ncclResult_t result = ost_nccl.ncclMemAlloc(&made, bytes);
    *memory = result == OST_NCCL_SUCCESS ? made : NULL;
    return ost_cuda_scope_leave(&scope, ost_nccl_check(result, "to allocate memory", error));
}

void ost_nccl_free(int32_t device, char *memory)
{
    ost_cuda_scope scope;
    ost_error ignored;
    if (ost_cuda_scope_enter_device(device, &scope, &ignored) != OST_OK)
        return;
    ost_nccl.ncclMemFree(memory);
    ost_cuda_scope_leave(&scope, OST_OK);
}

/* One call of NCCL's, on a helper thread. Whichever side leaves last frees it. */
typedef struct {
    ost_nccl_buffer buffer;
    ost_transport *transport;
    bool registers, is_registered;
    ost_status status;
    ost_error error;
    _Atomic bool is_done, was_left;
    int64_t give_up_at;
} helper_call;

static ost_status add(helper_call *call)
{
    ost_transport *transport = call->transport;
    ost_nccl_registration *added = calloc(1, sizeof *added);
    if (!added)
        return ost_fail_memory(&call->error);
    const ost_status status =
        ost_nccl_check(ost_nccl.ncclCommRegister(transport->comm, call->buffer.data,
                                                 call->buffer.bytes, &added->handle),
                       "to register a buffer", &call->error);
    call->is_registered = status == OST_OK && added->handle;
    if (!call->is_registered) {
        free(added);
        return status;
    }
    added->data = call->buffer.data;
    added->release = call->buffer.hold.release;
    added->context = call->buffer.hold.context;
    added->next = transport->registrations;
    transport->registrations = added;
    return OST_OK;
}

static ost_status drop(helper_call *call)
{
    ost_transport *transport = call->transport;
    ost_nccl_registration **place = &transport->registrations;
    while (*place && (*place)->data != call->buffer.data)
        place = &(*place)->next;
    if (!*place)
        return OST_OK;
    OST_TRY(ost_nccl_check(ost_nccl.ncclCommDeregister(transport->comm, (*place)->handle),
                           "to deregister a buffer", &call->error));
    ost_nccl_registration_forget(place);
    return OST_OK;
}

static void let_go(const ost_nccl_buffer *buffer)
{
    if (buffer->hold.release)
        buffer->hold.release(buffer->hold.context);
}

/* A thread that has the lock may be blocked until an abort, which this thread's reference delays.
 */
static bool lock_unless_closed(ost_transport *transport)
{
    while (pthread_mutex_trylock(&transport->call_lock) != 0) {
        if (transport->closed)
            return false;
        ost_sleep(OST_NCCL_POLL);
    }
    return true;
}

static void *run_helper(void *argument)
{
    helper_call *call = argument;
    ost_transport *transport = call->transport;
    ost_cuda_enter(transport->context);
    ost_cuda_begin_relaxed();
    if (lock_unless_closed(transport)) {
        if (!transport->closed)
            call->status = call->registers ? add(call) : drop(call);
        pthread_mutex_unlock(&transport->call_lock);
    }
    if (call->registers && !call->is_registered)
        let_go(&call->buffer);
    call->is_done = true;
    if (atomic_exchange(&call->was_left, true))
        free(call);
    ost_nccl_release(transport);
    return NULL;
}

static bool is_over(void *context)
{
    const helper_call *call = context;
    return call->is_done || ost_now() > call->give_up_at;
}

/* Sets `transport`, unless the communicator has none, and then starts the helper. */
static ost_status start(helper_call *call, bool *has_started, ost_error *error)
{
    ost_comm *comm = call->buffer.comm;
    ost_status status = OST_OK;
    ost_comm_lock(comm);
    const ost_link *link = comm->device_routes.whole;
    ost_transport *transport = call->transport = link && link->ready ? link->transport : NULL;
    if (transport && transport->comm) {
        transport->references++;
        status = ost_thread_start(NULL, "ost-nccl-buffer", run_helper, call, error);
        *has_started = status == OST_OK;
        if (!*has_started)
            transport->references--;
    }
    ost_comm_unlock(comm);
    return status;
}

static ost_status run(const ost_nccl_buffer *buffer, bool *is_registered, ost_waiter *waiter,
                      ost_error *error)
{
    helper_call *call = calloc(1, sizeof *call);
    bool has_started = false;
    ost_status status = call ? OST_OK : ost_fail_memory(error);
    if (call) {
        call->buffer = *buffer;
        call->registers = is_registered != NULL;
        call->give_up_at = ost_now() + buffer->timeout;
        status = start(call, &has_started, error);
    }
    if (!has_started) {
        if (is_registered)
            let_go(buffer);
        free(call);
        return status;
    }
    const bool was_interrupted = !ost_waiter_poll(waiter, is_over, call);
    const bool is_done = call->is_done && !was_interrupted;
    if (is_done && is_registered)
        *is_registered = call->is_registered;
    if (is_done && (status = call->status) != OST_OK)
        *error = call->error;
    if (atomic_exchange(&call->was_left, true))
        free(call);
    if (is_done)
        return status;
    /* Nobody knows any more whether the members' buffers are all registered. */
    ost_abort(buffer->comm);
    return was_interrupted
               ? ost_fail(error, OST_ERR_INTERRUPTED, "the wait was interrupted")
               : ost_fail(error, OST_ERR_TIMEOUT, "timed out: NCCL took over %g s to %s a buffer",
                          (double)buffer->timeout / (double)OST_SECOND,
                          is_registered ? "register" : "deregister");
}

ost_status ost_nccl_register(const ost_nccl_buffer *buffer, bool *is_registered, ost_waiter *waiter,
                             ost_error *error)
{
    *is_registered = false;
    return run(buffer, is_registered, waiter, error);
}

/* Each pending request has a timeout of its own. */
static bool has_drained(void *context)
{
    ost_comm *comm = context;
    ost_comm_lock(comm);
    ost_link *link = comm->device_routes.whole;
    while (link && ost_lane_drive(&link->lanes[0], 0))
        continue;
    const bool is_idle = !link || !link->lanes[0].head;
    ost_comm_unlock(comm);
    return is_idle;
}

ost_status ost_nccl_deregister(const ost_nccl_buffer *buffer, ost_waiter *waiter, ost_error *error)
{
    if (!ost_waiter_poll(waiter, has_drained, buffer->comm))
        return ost_fail(error, OST_ERR_INTERRUPTED, "the wait was interrupted");
    return run(buffer, NULL, waiter, error);
}
