#include "backends/shm/ring.h"

#include "backends/shm/slot.h"
#include "comm/comm.h"

enum { SLOTS = 8, CHUNK_BYTES = 64 << 10, PAIR_BUFFER_BYTES = 128 << 10 };
enum { ZERO_COPY_BYTES = 4 * OST_SHM_ZERO_COPY_BYTES };

_Static_assert(sizeof(ost_arena_address) <= OST_SHM_INLINE_BYTES,
               "an address must fit in the slot's header");

typedef struct {
    _Alignas(OST_SHM_ALIGNMENT) _Atomic uint64_t taken; /* slots that the receiver is done with */
    ost_shm_joint_state joint;
    struct {
        ost_shm_slot header;
        char body[CHUNK_BYTES];
    } slots[SLOTS];
} ring;

size_t ost_shm_rings_bytes(int32_t size)
{
    return PAIR_BUFFER_BYTES + (size_t)size * sizeof(ring);
}

/* Each member writes into the ring at its own position. */
void ost_shm_rings_init(ost_shm_rings *rings, const ost_transport_params *params)
{
    const int32_t partner = params->size - 1 - params->position;
    ring *shared = (ring *)((char *)params->area + PAIR_BUFFER_BYTES);
    rings->pair_buffer = (ost_shm_pair_buffer){params->area, .is_held = params->position == 0};
    rings->outgoing = rings->incoming =
        (ost_shm_ring_end){.pair_buffer = &rings->pair_buffer,
                           .own_rank = params->members[params->position].rank,
                           .peer = params->members[partner]};
    rings->outgoing.ring = shared + params->position;
    rings->incoming.ring = shared + partner;
}

static size_t message_bytes(const ost_request *request, const ost_span *span)
{
    return request->compare_only ? 0 : span->count * request->op.dtype.size;
}

static ost_step finish(ost_shm_ring_end *end)
{
    end->first = end->next;
    end->offset = 0;
    return OST_STEP_FINISHED;
}

static ost_shm_slot *next_slot(const ost_shm_ring_end *end)
{
    return &((ring *)end->ring)->slots[end->next % SLOTS].header;
}

static void publish_slot(ost_shm_ring_end *end)
{
    ost_shm_slot *slot = next_slot(end);
    slot->sequence = ++end->next;
    ost_bell_ring(end->peer.bell);
}

static void release_slot(ost_shm_ring_end *end)
{
    ring *shared = end->ring;
    shared->taken = ++end->next;
    ost_bell_ring(end->peer.bell);
}

static bool make_offer(ost_shm_ring_end *end, const ost_op *op, size_t total)
{
    ost_arena_address address;
    if (!ost_arena_locate(op->send.data, total, &address))
        return false;
    ost_shm_slot *slot = next_slot(end);
    memcpy(slot->inline_data, &address, sizeof address);
    slot->offered_in = end->next + 1;
    slot->call = ost_call_of(op);
    end->awaits_answer = true;
    publish_slot(end);
    return true;
}

static ost_step await_answer(ost_shm_ring_end *end, const ost_op *op, size_t total)
{
    ring *shared = end->ring;
    if (shared->taken != end->next)
        return OST_STEP_BLOCKED;
    end->awaits_answer = false;
    if (shared->joint.is_accepted)
        ost_shm_joint_copy_join(&end->joint, &shared->joint, op->send.data, total);
    return OST_STEP_ADVANCED;
}

static ost_step send_jointly(ost_shm_ring_end *end)
{
    if (ost_shm_joint_copy_advance(&end->joint))
        return OST_STEP_ADVANCED;
    if (!end->joint.shared->has_receiver_finished)
        return OST_STEP_BLOCKED;
    end->joint.shared = NULL;
    publish_slot(end);
    return finish(end);
}

static void choose_chunking(ost_shm_ring_end *end, size_t total, bool shares_core)
{
    const bool suits = total > OST_SHM_INLINE_BYTES && total <= PAIR_BUFFER_BYTES;
    end->chunking = (ost_shm_chunking){ost_shm_choose_chunk(total, CHUNK_BYTES, shares_core),
                                       .is_in_pair_buffer = suits && end->pair_buffer->is_held};
    if (end->chunking.is_in_pair_buffer)
        end->pair_buffer->is_held = false;
}

static char *chunk_address(const ost_shm_ring_end *end, size_t bytes)
{
    return end->chunking.is_in_pair_buffer ? end->pair_buffer->data + end->offset
                                           : ost_shm_slot_data(next_slot(end), bytes);
}

ost_step ost_shm_ring_send(ost_shm_ring_end *end, const ost_request *request)
{
    ring *shared = end->ring;
    const size_t length = message_bytes(request, &request->op.send);
    const size_t total = request->is_fake && length >= ZERO_COPY_BYTES ? 0 : length;
    if (end->awaits_answer)
        return await_answer(end, &request->op, total);
    if (end->joint.shared)
        return send_jointly(end);
    const uint64_t taken = shared->taken;
    const bool is_first_chunk = end->next == end->first;
    if (!is_first_chunk && end->offset == total)
        return taken > end->first ? finish(end) : OST_STEP_BLOCKED;
    if (end->next - taken == SLOTS)
        return OST_STEP_BLOCKED;
    if (is_first_chunk && total >= ZERO_COPY_BYTES && make_offer(end, &request->op, total))
        return OST_STEP_ADVANCED;
    ost_shm_slot *slot = next_slot(end);
    if (end->offset == 0)
        choose_chunking(end, total, request->comm->job->crowding->shares_core);
    const size_t bytes = ost_shm_chunk_bytes(total, end->offset, end->chunking.bytes);
    if (end->chunking.is_in_pair_buffer)
        ost_copy(chunk_address(end, bytes), request->op.send.data + end->offset, bytes);
    else if (bytes)
        ost_shm_copy_in(&end->copier, chunk_address(end, bytes),
                        request->op.send.data + end->offset, bytes);
    /* Last, as the receiver polls this cache line. */
    if (end->offset == 0 && total > OST_SHM_INLINE_BYTES)
        slot->chunking = end->chunking;
    if (is_first_chunk)
        slot->call = ost_call_of(&request->op);
    if (total != length)
        slot->fake_in = end->next + 1;
    end->offset += bytes;
    publish_slot(end);
    return OST_STEP_ADVANCED;
}

bool ost_shm_ring_is_readable(const ost_shm_ring_end *end)
{
    return next_slot(end)->sequence == end->next + 1;
}

static ost_step answer_offer(ost_shm_ring_end *end, const ost_op *op, size_t total)
{
    ring *shared = end->ring;
    ost_arena_address address;
    memcpy(&address, next_slot(end)->inline_data, sizeof address);
    ost_shm_joint_copy_answer(&end->joint, &shared->joint, &address, op->recv.data, total);
    release_slot(end);
    return OST_STEP_ADVANCED;
}

static ost_step receive_jointly(ost_shm_ring_end *end)
{
    if (ost_shm_joint_copy_advance(&end->joint)) {
        if (end->joint.has_claimed_everything)
            ost_bell_ring(end->peer.bell);
        return OST_STEP_ADVANCED;
    }
    if (!ost_shm_ring_is_readable(end))
        return OST_STEP_BLOCKED;
    end->joint.shared = NULL;
    release_slot(end);
    return finish(end);
}

ost_step ost_shm_ring_receive(ost_shm_ring_end *end, const ost_request *request, ost_error *error)
{
    if (end->joint.shared)
        return receive_jointly(end);
    ost_shm_slot *slot = next_slot(end);
    if (!ost_shm_ring_is_readable(end))
        return OST_STEP_BLOCKED;
    const ost_call call = ost_call_of(&request->op);
    if (end->next == end->first &&
        ost_transfer_compare((ost_member_call){.rank = end->peer.rank, .call = &slot->call},
                             (ost_member_call){.rank = end->own_rank, .call = &call},
                             error) != OST_OK)
        return OST_STEP_FAILED;
    const size_t length = message_bytes(request, &request->op.recv);
    const bool starts_large = length >= ZERO_COPY_BYTES && end->next == end->first;
    const size_t total = starts_large && slot->fake_in == end->next + 1 ? 0 : length;
    if (starts_large && slot->offered_in == end->next + 1)
        return answer_offer(end, &request->op, total);
    if (end->offset == 0)
        end->chunking =
            total > OST_SHM_INLINE_BYTES ? slot->chunking : (ost_shm_chunking){.bytes = total};
    const size_t bytes = ost_shm_chunk_bytes(total, end->offset, end->chunking.bytes);
    if (bytes)
        ost_shm_copy_out(request->op.recv.data + end->offset, chunk_address(end, bytes), bytes,
                         total);
    end->offset += bytes;
    release_slot(end);
    if (end->offset < total)
        return OST_STEP_ADVANCED;
    end->pair_buffer->is_held |= end->chunking.is_in_pair_buffer;
    return finish(end);
}

void ost_shm_ring_free(ost_shm_ring_end *end)
{
    if (end->awaits_answer || end->joint.shared)
        ost_arena_keep_readable();
    ost_shm_joint_copy_free(&end->joint);
}
