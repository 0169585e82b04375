#include "backends/shm/ring.h"

#include "backends/shm/slot.h"

enum { SLOTS = 8, CHUNK_BYTES = 64 << 10, FINE_CHUNK_BYTES = 16 << 10 };

typedef struct {
    _Alignas(OST_SHM_ALIGNMENT) _Atomic uint64_t taken; /* slots that the receiver is done with */
    struct {
        ost_shm_slot header;
        char body[CHUNK_BYTES];
    } slots[SLOTS];
} ring;

size_t ost_shm_ring_bytes(void)
{
    return sizeof(ring);
}

static size_t message_bytes(const ost_request *request, const ost_span *span)
{
    return request->compare_only ? 0 : span->count * request->op.dtype.size;
}

/* A short message is cut into smaller chunks, so that its receiver can start sooner. It still fits
 * in the ring. */
static size_t chunk_for(size_t total)
{
    return total <= (size_t)SLOTS * FINE_CHUNK_BYTES ? FINE_CHUNK_BYTES : CHUNK_BYTES;
}

static ost_step finish(ost_shm_ring_end *end)
{
    end->first = end->next;
    end->offset = 0;
    return OST_STEP_FINISHED;
}

ost_step ost_shm_ring_send(ost_shm_ring_end *end, const ost_request *request)
{
    ring *shared = end->ring;
    const size_t total = message_bytes(request, &request->op.send);
    const uint64_t taken = shared->taken;
    const bool is_first_chunk = end->next == end->first;
    if (!is_first_chunk && end->offset == total)
        return taken > end->first ? finish(end) : OST_STEP_BLOCKED;
    if (end->next - taken == SLOTS)
        return OST_STEP_BLOCKED;
    ost_shm_slot *slot = &shared->slots[end->next % SLOTS].header;
    const size_t bytes = ost_shm_chunk_bytes(total, end->offset, chunk_for(total));
    if (bytes)
        ost_shm_copy_in(&end->copier, ost_shm_slot_data(slot, bytes),
                        request->op.send.data + end->offset, bytes);
    if (is_first_chunk)
        slot->call = ost_call_of(&request->op);
    end->offset += bytes;
    slot->sequence = ++end->next;
    ost_bell_ring(end->peer.bell);
    return OST_STEP_ADVANCED;
}

bool ost_shm_ring_is_readable(const ost_shm_ring_end *end)
{
    const ring *shared = end->ring;
    return shared->slots[end->next % SLOTS].header.sequence == end->next + 1;
}

ost_step ost_shm_ring_receive(ost_shm_ring_end *end, const ost_request *request, ost_error *error)
{
    ring *shared = end->ring;
    ost_shm_slot *slot = &shared->slots[end->next % SLOTS].header;
    if (!ost_shm_ring_is_readable(end))
        return OST_STEP_BLOCKED;
    const ost_call call = ost_call_of(&request->op);
    if (end->next == end->first &&
        ost_transfer_compare((ost_member_call){.rank = end->peer.rank, .call = &slot->call},
                             (ost_member_call){.rank = end->own_rank, .call = &call},
                             error) != OST_OK)
        return OST_STEP_FAILED;
    const size_t total = message_bytes(request, &request->op.recv);
    const size_t bytes = ost_shm_chunk_bytes(total, end->offset, chunk_for(total));
    if (bytes)
        ost_shm_copy_out(request->op.recv.data + end->offset, ost_shm_slot_data(slot, bytes), bytes,
                         total);
    end->offset += bytes;
    shared->taken = ++end->next;
    ost_bell_ring(end->peer.bell);
    return end->offset == total ? finish(end) : OST_STEP_ADVANCED;
}
