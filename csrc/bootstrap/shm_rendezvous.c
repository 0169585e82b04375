#include "bootstrap/shm_rendezvous.h"

#include <errno.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

enum { ABSENT, PRESENT, LEFT };
enum { NO_FAILURE, FAILURE_BEING_WRITTEN, FAILURE_POSTED };

struct ost_control_block {
    _Atomic uint32_t failure_state;
    int32_t reporter;
    ost_error failure;
    _Atomic uint8_t member_states[OST_MAX_HOST_RANKS];
};

enum { CONTROL_BLOCK_BYTES = 8192 };
_Static_assert(sizeof(ost_control_block) <= CONTROL_BLOCK_BYTES,
               "the control block must end before the area begins");

static void mark_present(ost_shm_rendezvous *rendezvous)
{
    rendezvous->control = rendezvous->segment.base;
    rendezvous->area = (char *)rendezvous->segment.base + CONTROL_BLOCK_BYTES;
    rendezvous->control->member_states[rendezvous->position] = PRESENT;
}

/* A message that follows the report of a failure is about the next epoch. */
static bool peek(const ost_shm_rendezvous *rendezvous, int32_t rank, ost_control_message *message)
{
    ost_report report;
    return ost_peers_peek(rendezvous->peers, rank, message) &&
           !ost_peers_find_report(rendezvous->peers, rendezvous->group, rendezvous->epoch, &report);
}

/* With no control block to post the failure in, each member gets an answer without a descriptor.
 * Returns whether all have had one. */
static bool refuse_members(ost_shm_rendezvous *rendezvous)
{
    for (; rendezvous->next_refused < rendezvous->size; rendezvous->next_refused++) {
        const int32_t rank = rendezvous->members[rendezvous->next_refused].rank;
        ost_control_message request = {.tag = rendezvous->tag};
        if (!peek(rendezvous, rank, &request) ||
            !ost_peers_send(rendezvous->peers, rank, request, -1))
            return false;
        ost_peers_take(rendezvous->peers, rank, request);
    }
    return true;
}

ost_status ost_shm_rendezvous_create(ost_shm_rendezvous *rendezvous, ost_error *error)
{
    const bool shared = rendezvous->size > 1;
    if (!rendezvous->next_refused &&
        ost_segment_create(&rendezvous->segment, CONTROL_BLOCK_BYTES + rendezvous->area_bytes,
                           shared ? &rendezvous->descriptor : NULL,
                           &rendezvous->shortage) == OST_OK) {
        rendezvous->accepting = shared;
        mark_present(rendezvous);
        return OST_OK;
    }
    if (!rendezvous->next_refused)
        rendezvous->next_refused = 1;
    if (!refuse_members(rendezvous))
        return OST_OK;
    *error = rendezvous->shortage;
    return error->status;
}

ost_status ost_shm_rendezvous_create_private(ost_shm_rendezvous *rendezvous, ost_error *error)
{
    OST_TRY(ost_segment_create(&rendezvous->segment, rendezvous->area_bytes, NULL, error));
    rendezvous->area = rendezvous->segment.base;
    return OST_OK;
}

static void stop_accepting(ost_shm_rendezvous *rendezvous)
{
    if (rendezvous->accepting)
        close(rendezvous->descriptor);
    rendezvous->accepting = false;
}

static void answer_requests(ost_shm_rendezvous *rendezvous)
{
    for (int32_t member = 1; member < rendezvous->size; member++) {
        const int32_t rank = rendezvous->members[member].rank;
        ost_control_message request = {.tag = rendezvous->tag};
        if (rendezvous->control->member_states[member] != ABSENT ||
            !peek(rendezvous, rank, &request))
            continue;
        /* Look again: a member that has been here, or has seen this attempt fail, is asking for
         * the next attempt, and that request must stay where it is. */
        if (rendezvous->control->member_states[member] == ABSENT &&
            rendezvous->control->failure_state == NO_FAILURE &&
            ost_peers_send(rendezvous->peers, rank, request, rendezvous->descriptor))
            ost_peers_take(rendezvous->peers, rank, request);
    }
}

static ost_status ask_for_memory(ost_shm_rendezvous *rendezvous, ost_error *error)
{
    const int32_t host = rendezvous->members[0].rank;
    ost_control_message message = {.tag = rendezvous->tag};
    if (!rendezvous->nonce) {
        if (getrandom(&message.value, sizeof message.value, 0) < 0)
            return ost_fail(error, OST_ERR_BACKEND, "getrandom: %s", strerror(errno));
        message.value |= 1U;
        if (ost_peers_send(rendezvous->peers, host, message, -1))
            rendezvous->nonce = message.value;
        return OST_OK;
    }
    if (!peek(rendezvous, host, &message) || message.value != rendezvous->nonce)
        return OST_OK;
    const size_t bytes = CONTROL_BLOCK_BYTES + rendezvous->area_bytes;
    const int descriptor = ost_peers_take(rendezvous->peers, host, message);
    if (descriptor == OST_DESCRIPTOR_LOST)
        return ost_fail(error, OST_ERR_BACKEND, "cannot receive shared memory: %s",
                        strerror(EMFILE));
    if (descriptor < 0) {
        ost_error_set(error, OST_ERR_PEER_LOST,
                      "rank %d left the group: it cannot get %zu bytes of shared memory", host,
                      bytes);
        ost_error_blame(error, host);
        return error->status;
    }
    const ost_status status = ost_segment_attach(&rendezvous->segment, bytes, descriptor, error);
    ost_error ignored;
    if (status == OST_OK)
        mark_present(rendezvous);
    /* With only the control block mapped, this rank can still tell the others why it failed. */
    else if (ost_segment_map(&rendezvous->segment, CONTROL_BLOCK_BYTES, descriptor, &ignored) ==
             OST_OK)
        rendezvous->control = rendezvous->segment.base;
    close(descriptor);
    return status;
}

static void ring_the_others(const ost_shm_rendezvous *rendezvous)
{
    for (int32_t member = 0; member < rendezvous->size; member++) {
        if (member == rendezvous->position)
            continue;
        ost_bell *bell = ost_peers_bell(rendezvous->peers, rendezvous->members[member].rank);
        if (bell)
            ost_bell_ring(bell);
    }
}

bool ost_shm_rendezvous_awaits(const ost_shm_rendezvous *rendezvous, int32_t member)
{
    if (member == rendezvous->position)
        return false;
    /* On all but the first member this is 0, which is whom they await. */
    if (!rendezvous->control)
        return member == rendezvous->next_refused;
    return rendezvous->control->member_states[member] == ABSENT ||
           !ost_peers_bell(rendezvous->peers, rendezvous->members[member].rank);
}

ost_status ost_shm_rendezvous_advance(ost_shm_rendezvous *rendezvous, bool *complete,
                                      ost_error *error)
{
    *complete = false;
    if (rendezvous->next_refused)
        return OST_OK;
    if (rendezvous->accepting)
        answer_requests(rendezvous);
    else if (!rendezvous->control)
        OST_TRY(ask_for_memory(rendezvous, error));
    for (int32_t member = 0; member < rendezvous->size; member++)
        if (ost_shm_rendezvous_awaits(rendezvous, member))
            return OST_OK;
    for (int32_t member = 0; member < rendezvous->size; member++)
        if (member != rendezvous->position)
            rendezvous->members[member].bell =
                ost_peers_bell(rendezvous->peers, rendezvous->members[member].rank);
    stop_accepting(rendezvous);
    ring_the_others(rendezvous);
    *complete = true;
    return OST_OK;
}

bool ost_shm_rendezvous_was_left_by(const ost_shm_rendezvous *rendezvous, int32_t member)
{
    return rendezvous->control && rendezvous->control->member_states[member] == LEFT;
}

const ost_error *ost_shm_rendezvous_failure(const ost_shm_rendezvous *rendezvous, int32_t *reporter)
{
    if (!rendezvous->control || rendezvous->control->failure_state != FAILURE_POSTED)
        return NULL;
    *reporter = rendezvous->control->reporter;
    return &rendezvous->control->failure;
}

void ost_shm_rendezvous_leave(ost_shm_rendezvous *rendezvous, const ost_error *failure)
{
    ost_control_block *control = rendezvous->control;
    if (!control)
        return;
    uint32_t none = NO_FAILURE;
    if (failure &&
        atomic_compare_exchange_strong(&control->failure_state, &none, FAILURE_BEING_WRITTEN)) {
        control->reporter = rendezvous->members[rendezvous->position].rank;
        control->failure = *failure;
        control->failure_state = FAILURE_POSTED;
    }
    /* After a failure this member stays PRESENT. Otherwise a peer could see it gone before it can
     * read the reason, which another member may still be writing. */
    if (!failure)
        control->member_states[rendezvous->position] = LEFT;
    stop_accepting(rendezvous);
    ring_the_others(rendezvous);
}

void ost_shm_rendezvous_free(ost_shm_rendezvous *rendezvous)
{
    ost_segment_detach(&rendezvous->segment);
    rendezvous->control = NULL;
    rendezvous->area = NULL;
}
