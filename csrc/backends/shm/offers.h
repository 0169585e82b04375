/* How the members of a large collective agree on zero-copy.
 *
 * In the first round, a member whose tensors lie in its arena offers them: its slot holds their
 * addresses in place of data. The members that send decide. If all of them have made an offer, the
 * collective is zero-copy. If only some have, their data is missing, so it starts again. */
#ifndef OST_BACKENDS_SHM_OFFERS_H
#define OST_BACKENDS_SHM_OFFERS_H

#include "backends/shm/rounds.h"

typedef enum { OST_SHM_NONE_OFFERED, OST_SHM_SOME_OFFERED, OST_SHM_ALL_OFFERED } ost_shm_offers;

/* A member's tensors for what it sends to one member, and for what it receives from that member. */
typedef struct {
    ost_arena_address input, output; /* all zero if it is not offered */
} ost_shm_offer;

/* Whether each member reduces one slice of the tensor, and writes it to the others' outputs. */
static inline bool ost_shm_reduces_slices(const ost_op *op)
{
    return ost_rules[op->kind].reduces && !ost_rules[op->kind].send.parted;
}

/* Whether other members need the input of `member`. */
static inline bool ost_shm_is_read_by_peers(const ost_op *op, int32_t member)
{
    const ost_rule *rule = &ost_rules[op->kind];
    return ost_op_sends(op, member) &&
           (rule->reduces || rule->recv.who != OST_ROOT_ONLY || member != op->root);
}

/* Makes an offer in the round that this rank publishes next, if its tensors suit. */
bool ost_shm_make_offer(ost_shm_rounds *rounds, const ost_op *op);

/* These are for the first round, once the calls agree. A member makes no offer unless one of its
 * parts has OST_SHM_ZERO_COPY_BYTES. */
ost_shm_offers ost_shm_count_offers(const ost_shm_rounds *rounds, const ost_op *op);
ost_shm_offer ost_shm_offer_of(const ost_shm_rounds *rounds, const ost_op *op, int32_t member,
                               int32_t peer);

#endif
