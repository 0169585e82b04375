#include "backends/shm/offers.h"

#include <unistd.h>

_Static_assert(sizeof(ost_shm_offer) <= OST_SHM_ALIGNMENT,
               "an offer must fit in a member's share of a slot");

static bool is_large(const ost_shm_rounds *rounds, const ost_op *op)
{
    size_t longest = 0;
    for (int32_t member = 0; member < op->size; member++) {
        const size_t sent = ost_op_send_part(op, member).count;
        const size_t received = ost_op_recv_part(op, member).count;
        longest = sent > longest ? sent : longest;
        longest = received > longest ? received : longest;
    }
    const ost_rule *rule = &ost_rules[op->kind];
    const size_t bytes = longest * op->dtype.size, margins = 2 * (size_t)getpagesize();
    if (ost_shm_reduces_slices(op) && (bytes <= margins || margins > rounds->slot_bytes))
        return false;
    const bool is_parted = rule->send.parted || rule->recv.parted;
    return bytes >= OST_SHM_ZERO_COPY_BYTES * (is_parted ? 1 : (size_t)op->size);
}

/* An empty part needs no address. */
static bool locate(const ost_op *op, ost_part part, ost_arena_address *address)
{
    *address = (ost_arena_address){0};
    return part.count == 0 || ost_arena_locate(part.data, part.count * op->dtype.size, address);
}

static bool list_inputs(const ost_op *op, ost_shm_offer *offers)
{
    const bool is_parted = ost_rules[op->kind].send.parted;
    for (int32_t member = 0; member < (is_parted ? op->size : 1); member++)
        if (!(is_parted && member == op->position) &&
            !locate(op, ost_op_send_part(op, member), &offers[member].input))
            return false;
    return true;
}

/* Lists those that are shared, and says whether all are. */
static bool list_outputs(const ost_op *op, ost_shm_offer *offers)
{
    bool are_shared = true;
    for (int32_t member = 0; member < (ost_rules[op->kind].recv.parted ? op->size : 1); member++)
        are_shared &= locate(op, ost_op_recv_part(op, member), &offers[member].output);
    return are_shared;
}

bool ost_shm_make_offer(ost_shm_rounds *rounds, const ost_op *op)
{
    if (op->size == 1 || !ost_arena_is_in_use() || !is_large(rounds, op))
        return false;
    ost_shm_slot *slot = ost_shm_rounds_slot(rounds, op->position, 1);
    ost_shm_offer *offers = (ost_shm_offer *)ost_shm_slot_body(slot);
    if (ost_shm_is_read_by_peers(op, op->position) && !list_inputs(op, offers))
        return false;
    if (!list_outputs(op, offers) && ost_shm_reduces_slices(op))
        return false;
    slot->offered_in = rounds->sequence + 1;
    return true;
}

static bool has_offered(const ost_shm_rounds *rounds, int32_t member)
{
    return ost_shm_rounds_slot(rounds, member, 0)->offered_in == rounds->sequence;
}

ost_shm_offers ost_shm_count_offers(const ost_shm_rounds *rounds, const ost_op *op)
{
    int32_t needed = 0, made = 0;
    for (int32_t member = 0; member < op->size; member++) {
        if (ost_shm_is_read_by_peers(op, member)) {
            needed++;
            made += has_offered(rounds, member);
        }
    }
    return made == 0       ? OST_SHM_NONE_OFFERED
           : made < needed ? OST_SHM_SOME_OFFERED
                           : OST_SHM_ALL_OFFERED;
}

ost_shm_offer ost_shm_offer_of(const ost_shm_rounds *rounds, const ost_op *op, int32_t member,
                               int32_t peer)
{
    ost_shm_offer offer = {0};
    if (!has_offered(rounds, member))
        return offer;
    const ost_rule *rule = &ost_rules[op->kind];
    const ost_shm_offer *offers =
        (const ost_shm_offer *)ost_shm_slot_body(ost_shm_rounds_slot(rounds, member, 0));
    if (ost_shm_is_read_by_peers(op, member) && !(rule->send.parted && peer == member))
        offer.input = offers[rule->send.parted ? peer : 0].input;
    offer.output = offers[rule->recv.parted ? peer : 0].output;
    return offer;
}
