/* A call as three words that add up to zero over the members if their calls agree.
 *
 * So one small all-reduce compares a call in a group of any size. Digests of successive calls add
 * up too, so it can compare any number of calls. Sums wrap. */
#ifndef OST_OP_DIGEST_H
#define OST_OP_DIGEST_H

#include "op/call.h"

typedef struct {
    uint64_t calls; /* everything but the shape, the sizes of uneven parts included */
    uint64_t shapes;
    uint64_t exemptions; /* not zero in a sum if the shapes may rightly differ */
} ost_digest;

/* `call` is that of `op`. `seed` is equal on the members, and keeps one call's digest from
 * cancelling another's. The members of a send are the sender and the receiver. */
ost_digest ost_digest_of(const ost_op *op, const ost_call *call, uint64_t seed);

static inline void ost_digest_add(ost_digest *sum, ost_digest term)
{
    sum->calls += term.calls;
    sum->shapes += term.shapes;
    sum->exemptions += term.exemptions;
}

typedef enum {
    OST_CALLS_AGREE,
    OST_CALLS_MAY_DIFFER, /* only the calls themselves can tell */
    OST_CALLS_DIFFER,
} ost_agreement;

/* `sum` is over all members. */
static inline ost_agreement ost_digest_agreement(ost_digest sum)
{
    if (sum.calls || (sum.shapes && !sum.exemptions))
        return OST_CALLS_DIFFER;
    return sum.shapes ? OST_CALLS_MAY_DIFFER : OST_CALLS_AGREE;
}

#endif
