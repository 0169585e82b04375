#include "backends/shm/rounds.h"

#include <stdlib.h>

#include "backends/shm/algorithms.h"
#include "backends/shm/offers.h"
#include "backends/shm/shm.h"
#include "comm/comm.h"

static const size_t KIB = 1 << 10, MIB = 1 << 20;

static size_t align_down(size_t bytes)
{
    return bytes / OST_SHM_ALIGNMENT * OST_SHM_ALIGNMENT;
}

/* A slot should stay in cache, yet each member's share of it should be large enough to be worth a
 * round. */
size_t ost_shm_part_bytes(int32_t size)
{
    const size_t members = (size_t)size;
    const size_t slot = size <= 8 ? 256 * KIB : size <= 32 ? 512 * KIB : 16 * MIB / members;
    const size_t part = align_down(slot / members);
    return part ? part : OST_SHM_ALIGNMENT;
}

size_t ost_shm_inline_part_bytes(int32_t size)
{
    return OST_SHM_INLINE_BYTES / (size > 1 ? (size_t)size - 1 : 1);
}

static size_t slot_stride_for(int32_t size)
{
    const size_t peer_counts =
        align_down((size_t)size * sizeof(ost_peer_counts) + OST_SHM_ALIGNMENT - 1);
    return sizeof(ost_shm_slot) + (size_t)size * ost_shm_part_bytes(size) + peer_counts;
}

static size_t all_slots_bytes(int32_t size)
{
    return 2 * (size_t)size * slot_stride_for(size);
}

size_t ost_shm_rounds_bytes(int32_t size)
{
    return all_slots_bytes(size) + (size_t)size * (size_t)(size - 1) * ost_shm_part_bytes(size);
}

ost_status ost_shm_rounds_init(ost_shm_rounds *rounds, const ost_transport_params *params,
                               ost_error *error)
{
    const size_t members = (size_t)params->size, part_bytes = ost_shm_part_bytes(params->size);
    *rounds = (ost_shm_rounds){.params = *params,
                               .slot_bytes = members * part_bytes,
                               .part_bytes = part_bytes,
                               .slot_stride = slot_stride_for(params->size),
                               .inline_part_bytes = ost_shm_inline_part_bytes(params->size),
                               .pair_buffers = (char *)params->area + all_slots_bytes(params->size),
                               .inputs = calloc(members, sizeof *rounds->inputs),
                               .calls = calloc(members, sizeof *rounds->calls),
                               .peers = calloc(members, sizeof *rounds->peers)};
    return rounds->inputs && rounds->calls && rounds->peers ? OST_OK : ost_fail_memory(error);
}

void ost_shm_rounds_free(ost_shm_rounds *rounds)
{
    ost_shm_zero_copy_free(rounds);
    free(rounds->inputs);
    free(rounds->calls);
    free(rounds->peers);
}

static ost_peer_counts *flows_of(const ost_shm_rounds *rounds, ost_shm_slot *slot)
{
    return (ost_peer_counts *)(ost_shm_slot_body(slot) + rounds->slot_bytes);
}

/* A rank does not read its own sequence number back, since a reader may have taken that cache
 * line. */
bool ost_shm_rounds_awaits(const ost_shm_rounds *rounds, int32_t member)
{
    return member != rounds->params.position &&
           ost_shm_rounds_slot(rounds, member, 0)->sequence != rounds->sequence;
}

static bool have_all_arrived(ost_shm_rounds *rounds)
{
    while (rounds->arrived < rounds->params.size && !ost_shm_rounds_awaits(rounds, rounds->arrived))
        rounds->arrived++;
    return rounds->arrived == rounds->params.size;
}

static void publish(ost_shm_rounds *rounds, const ost_request *request)
{
    const ost_op *op = &request->op;
    rounds->sequence++;
    rounds->algorithm->put(rounds, op);
    ost_shm_slot *slot = ost_shm_rounds_slot(rounds, op->position, 0);
    if (rounds->round == 0) {
        if (op->uneven)
            ost_call_list_counts(op, flows_of(rounds, slot));
        if (OST_CHECKS_ENABLED)
            slot->call = request->call;
    }
    atomic_store_explicit(&slot->sequence, rounds->sequence, memory_order_release);
    for (int32_t member = 0; member < op->size; member++)
        if (member != op->position)
            __builtin_prefetch(ost_shm_rounds_slot(rounds, member, 0));
    rounds->arrived = 0;
    rounds->has_polled = false;
}

/* The first poll after publishing. The fence ensures that at least one of the last members to
 * arrive sees all the others. That member wakes those that sleep, which had nothing to do until
 * then. */
static bool is_last_to_arrive(ost_shm_rounds *rounds)
{
    rounds->has_polled = true;
    atomic_thread_fence(memory_order_seq_cst);
    if (!have_all_arrived(rounds))
        return false;
    for (int32_t member = 0; member < rounds->params.size; member++)
        ost_bell_ring(rounds->params.members[member].bell);
    return true;
}

static ost_status compare_calls(ost_shm_rounds *rounds, const ost_request *request,
                                uint64_t *longest, ost_error *error)
{
    const ost_op *op = &request->op;
    bool same = !op->uneven;
    for (int32_t member = 0; OST_CHECKS_ENABLED && same && member < op->size; member++)
        same = member == op->position ||
               ost_call_equal(&ost_shm_rounds_slot(rounds, member, 0)->call, &request->call);
    *longest = OST_CHECKS_ENABLED ? request->call.count : ost_op_count(op);
    if (same)
        return OST_OK;
    for (int32_t member = 0; member < op->size; member++) {
        ost_shm_slot *slot = ost_shm_rounds_slot(rounds, member, 0);
        rounds->calls[member] = (ost_member_call){rounds->params.members[member].rank, &slot->call,
                                                  flows_of(rounds, slot)};
    }
    return ost_calls_compare(rounds->calls, op->size, longest, error);
}

static bool may_be_large(const ost_op *op)
{
    return op->send.parts || op->recv.parts ||
           (op->send.count | op->recv.count) * op->dtype.size >= OST_SHM_ZERO_COPY_BYTES;
}

static const ost_shm_algorithm *propose_algorithm(ost_shm_rounds *rounds,
                                                  const ost_request *request)
{
    const ost_op *op = &request->op;
    if (request->is_fake) {
        ost_shm_rounds_slot(rounds, op->position, 1)->fake_in = rounds->sequence + 1;
        if (ost_op_count(op) * op->dtype.size >= OST_SHM_ZERO_COPY_BYTES)
            return &ost_shm_calls_only;
    }
    return may_be_large(op) && !request->compare_only && ost_shm_make_offer(rounds, op)
               ? &ost_shm_zero_copy
               : ost_shm_choose_algorithm(request);
}

static bool is_any_fake(const ost_shm_rounds *rounds)
{
    for (int32_t member = 0; member < rounds->params.size; member++)
        if (ost_shm_rounds_slot(rounds, member, 0)->fake_in == rounds->sequence)
            return true;
    return false;
}

/* A member whose input nobody reads has put nothing in the first round, so it can follow the others
 * either way. */
static void settle_algorithm(ost_shm_rounds *rounds, const ost_request *request)
{
    if (is_any_fake(rounds)) {
        rounds->algorithm = &ost_shm_calls_only;
        return;
    }
    const ost_shm_offers offers = ost_shm_count_offers(rounds, &request->op);
    rounds->algorithm =
        offers == OST_SHM_ALL_OFFERED ? &ost_shm_zero_copy : ost_shm_choose_algorithm(request);
    rounds->restarts = offers == OST_SHM_SOME_OFFERED;
}

ost_step ost_shm_rounds_advance(ost_shm_rounds *rounds, const ost_request *request,
                                ost_error *error)
{
    const ost_op *op = &request->op;
    if (!rounds->algorithm) {
        rounds->algorithm = propose_algorithm(rounds, request);
        rounds->round = 0;
        rounds->shares_core = request->comm->job->crowding->shares_core;
        publish(rounds, request);
        /* The caller has other work to do while the sequence numbers reach the other cores. */
        if (request->on_fast_path || !is_last_to_arrive(rounds))
            return OST_STEP_ADVANCED;
    } else if (!(rounds->has_polled ? have_all_arrived(rounds) : is_last_to_arrive(rounds))) {
        return OST_STEP_BLOCKED;
    }
    if (rounds->round == 0) {
        uint64_t longest;
        if (compare_calls(rounds, request, &longest, error) != OST_OK)
            return OST_STEP_FAILED;
        longest *= op->dtype.size;
        if (longest >= OST_SHM_ZERO_COPY_BYTES)
            settle_algorithm(rounds, request);
        rounds->rounds = rounds->algorithm->count_rounds(rounds, op, longest);
    }
    /* All members have finished reading this rank's other slot. */
    ost_prefetch_for_write(ost_shm_rounds_slot(rounds, op->position, 1));
    if (!rounds->restarts)
        rounds->algorithm->take(rounds, op);
    if (rounds->restarts) {
        rounds->algorithm = ost_shm_choose_algorithm(request);
        rounds->restarts = false;
        rounds->round = 0;
    } else if (++rounds->round >= rounds->rounds) {
        rounds->algorithm = NULL;
        return OST_STEP_FINISHED;
    }
    publish(rounds, request);
    is_last_to_arrive(rounds);
    return OST_STEP_ADVANCED;
}
