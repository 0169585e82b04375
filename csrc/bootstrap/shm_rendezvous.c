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
    _Atomic uint8_t seats[OST_MAX_HOST_RANKS];
};

enum { CONTROL_BLOCK_BYTES = 8192 };
_Static_assert(sizeof(ost_control_block) <= CONTROL_BLOCK_BYTES,
               "the board must end before the area begins");

static void take_seat(ost_shm_rendezvous *shm_rendezvous)
{
    shm_rendezvous->control = shm_rendezvous->segment.base;
    shm_rendezvous->area = (char *)shm_rendezvous->segment.base + CONTROL_BLOCK_BYTES;
    shm_rendezvous->control->seats[shm_rendezvous->position] = PRESENT;
}

/* A note that follows the report of a failure is about the next communicator. */
static bool peek(const ost_shm_rendezvous *shm_rendezvous, int32_t rank, ost_control_message *note)
{
    ost_report report;
    return ost_peers_peek(shm_rendezvous->peers, rank, note) &&
           !ost_peers_find_report(shm_rendezvous->peers, shm_rendezvous->group,
                                  shm_rendezvous->number, &report);
}

/* With no board to post the failure on, it goes to each member as an answer that brings no memory.
 * Returns whether all have had one. */
static bool turn_away(ost_shm_rendezvous *shm_rendezvous)
{
    for (; shm_rendezvous->next_turned_away < shm_rendezvous->size;
         shm_rendezvous->next_turned_away++) {
        const int32_t rank = shm_rendezvous->members[shm_rendezvous->next_turned_away].rank;
        ost_control_message request = {.tag = shm_rendezvous->tag};
        if (!peek(shm_rendezvous, rank, &request) ||
            !ost_peers_send(shm_rendezvous->peers, rank, request, -1))
            return false;
        ost_peers_take(shm_rendezvous->peers, rank, request);
    }
    return true;
}

ost_status ost_shm_rendezvous_create(ost_shm_rendezvous *shm_rendezvous, ost_error *error)
{
    const bool shared = shm_rendezvous->size > 1;
    if (!shm_rendezvous->next_turned_away &&
        ost_segment_create(
            &shm_rendezvous->segment, CONTROL_BLOCK_BYTES + shm_rendezvous->area_bytes,
            shared ? &shm_rendezvous->descriptor : NULL, &shm_rendezvous->shortage) == OST_OK) {
        shm_rendezvous->inviting = shared;
        take_seat(shm_rendezvous);
        return OST_OK;
    }
    if (!shm_rendezvous->next_turned_away)
        shm_rendezvous->next_turned_away = 1;
    if (!turn_away(shm_rendezvous))
        return OST_OK;
    *error = shm_rendezvous->shortage;
    return error->status;
}

ost_status ost_shm_rendezvous_create_private(ost_shm_rendezvous *shm_rendezvous, ost_error *error)
{
    OST_TRY(ost_segment_create(&shm_rendezvous->segment, shm_rendezvous->area_bytes, NULL, error));
    shm_rendezvous->area = shm_rendezvous->segment.base;
    return OST_OK;
}

static void stop_inviting(ost_shm_rendezvous *shm_rendezvous)
{
    if (shm_rendezvous->inviting)
        close(shm_rendezvous->descriptor);
    shm_rendezvous->inviting = false;
}

static void answer_requests(ost_shm_rendezvous *shm_rendezvous)
{
    for (int32_t member = 1; member < shm_rendezvous->size; member++) {
        const int32_t rank = shm_rendezvous->members[member].rank;
        ost_control_message request = {.tag = shm_rendezvous->tag};
        if (shm_rendezvous->control->seats[member] != ABSENT ||
            !peek(shm_rendezvous, rank, &request))
            continue;
        /* Look again: a member that has been here, or has seen this attempt fail, is asking for
         * the next attempt, and that request must stay where it is. */
        if (shm_rendezvous->control->seats[member] == ABSENT &&
            shm_rendezvous->control->failure_state == NO_FAILURE &&
            ost_peers_send(shm_rendezvous->peers, rank, request, shm_rendezvous->descriptor))
            ost_peers_take(shm_rendezvous->peers, rank, request);
    }
}

static ost_status ask_for_memory(ost_shm_rendezvous *shm_rendezvous, ost_error *error)
{
    const int32_t host = shm_rendezvous->members[0].rank;
    ost_control_message note = {.tag = shm_rendezvous->tag};
    if (!shm_rendezvous->attempt) {
        if (getrandom(&note.value, sizeof note.value, 0) < 0)
            return ost_fail(error, OST_ERR_BACKEND, "getrandom: %s", strerror(errno));
        note.value |= 1U;
        if (ost_peers_send(shm_rendezvous->peers, host, note, -1))
            shm_rendezvous->attempt = note.value;
        return OST_OK;
    }
    if (!peek(shm_rendezvous, host, &note) || note.value != shm_rendezvous->attempt)
        return OST_OK;
    const size_t bytes = CONTROL_BLOCK_BYTES + shm_rendezvous->area_bytes;
    const int descriptor = ost_peers_take(shm_rendezvous->peers, host, note);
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
    const ost_status status =
        ost_segment_attach(&shm_rendezvous->segment, bytes, descriptor, error);
    ost_error ignored;
    if (status == OST_OK)
        take_seat(shm_rendezvous);
    /* The board alone lets this rank tell the others why it is not coming. */
    else if (ost_segment_map(&shm_rendezvous->segment, CONTROL_BLOCK_BYTES, descriptor, &ignored) ==
             OST_OK)
        shm_rendezvous->control = shm_rendezvous->segment.base;
    close(descriptor);
    return status;
}

static void ring_the_others(const ost_shm_rendezvous *shm_rendezvous)
{
    for (int32_t member = 0; member < shm_rendezvous->size; member++) {
        if (member == shm_rendezvous->position)
            continue;
        ost_bell *bell =
            ost_peers_bell(shm_rendezvous->peers, shm_rendezvous->members[member].rank);
        if (bell)
            ost_bell_ring(bell);
    }
}

bool ost_shm_rendezvous_awaits(const ost_shm_rendezvous *shm_rendezvous, int32_t member)
{
    if (member == shm_rendezvous->position)
        return false;
    /* On all but the first member this is 0, which is whom they await. */
    if (!shm_rendezvous->control)
        return member == shm_rendezvous->next_turned_away;
    return shm_rendezvous->control->seats[member] == ABSENT ||
           !ost_peers_bell(shm_rendezvous->peers, shm_rendezvous->members[member].rank);
}

ost_status ost_shm_rendezvous_advance(ost_shm_rendezvous *shm_rendezvous, bool *complete,
                                      ost_error *error)
{
    *complete = false;
    if (shm_rendezvous->next_turned_away)
        return OST_OK;
    if (shm_rendezvous->inviting)
        answer_requests(shm_rendezvous);
    else if (!shm_rendezvous->control)
        OST_TRY(ask_for_memory(shm_rendezvous, error));
    for (int32_t member = 0; member < shm_rendezvous->size; member++)
        if (ost_shm_rendezvous_awaits(shm_rendezvous, member))
            return OST_OK;
    for (int32_t member = 0; member < shm_rendezvous->size; member++)
        if (member != shm_rendezvous->position)
            shm_rendezvous->members[member].bell =
                ost_peers_bell(shm_rendezvous->peers, shm_rendezvous->members[member].rank);
    stop_inviting(shm_rendezvous);
    ring_the_others(shm_rendezvous);
    *complete = true;
    return OST_OK;
}

bool ost_shm_rendezvous_was_left_by(const ost_shm_rendezvous *shm_rendezvous, int32_t member)
{
    return shm_rendezvous->control && shm_rendezvous->control->seats[member] == LEFT;
}

const ost_error *ost_shm_rendezvous_failure(const ost_shm_rendezvous *shm_rendezvous,
                                            int32_t *reporter)
{
    if (!shm_rendezvous->control || shm_rendezvous->control->failure_state != FAILURE_POSTED)
        return NULL;
    *reporter = shm_rendezvous->control->reporter;
    return &shm_rendezvous->control->failure;
}

void ost_shm_rendezvous_leave(ost_shm_rendezvous *shm_rendezvous, const ost_error *failure)
{
    ost_control_block *control = shm_rendezvous->control;
    if (!control)
        return;
    uint32_t none = NO_FAILURE;
    if (failure &&
        atomic_compare_exchange_strong(&control->failure_state, &none, FAILURE_BEING_WRITTEN)) {
        control->reporter = shm_rendezvous->members[shm_rendezvous->position].rank;
        control->failure = *failure;
        control->failure_state = FAILURE_POSTED;
    }
    /* After a failure the seat stays taken, or a peer could see this rank gone before it can read
     * the reason, which another member may still be writing. */
    if (!failure)
        control->seats[shm_rendezvous->position] = LEFT;
    stop_inviting(shm_rendezvous);
    ring_the_others(shm_rendezvous);
}

void ost_shm_rendezvous_free(ost_shm_rendezvous *shm_rendezvous)
{
    ost_segment_detach(&shm_rendezvous->segment);
    shm_rendezvous->control = NULL;
    shm_rendezvous->area = NULL;
}
