/* Compares the members' calls. A call is the part of an operation on which the members must agree,
 * in a form that they can exchange. Every backend's comparison ends in ost_calls_compare or
 * ost_transfer_compare. */
#ifndef OST_OP_CALL_H
#define OST_OP_CALL_H

#include <string.h>

#include "op/op.h"

/* benchmarks/overhead.py turns this off in a copy, to time what comparing and recording add to each
 * call. */
#ifndef OST_CHECKS_ENABLED
#define OST_CHECKS_ENABLED true
#endif

/* No pointers and no padding: two calls agree if their bytes are equal and neither is uneven. It is
 * packed so as to share a cache line with a flag and a tiny message. */
typedef struct {
    uint64_t count : 48; /* elements per part; 0 if uneven */
    uint64_t method : 5, redop : 3, type : 5, flags : 3;
    int32_t root;
    uint32_t element_size, type_tag, shape;
} ost_call;

_Static_assert(sizeof(ost_call) == 24 && OST_KIND_COUNT <= 32 && OST_REDOP_COUNT <= 8 &&
                   OST_TYPE_COUNT <= 32,
               "a call's fields must hold their values");

enum { OST_CALL_UNEVEN = 1, OST_CALL_ON_DEVICE = 2, OST_CALL_MIXED_SHAPES = 4 };
/* If any member's call has one of these, parts may rightly differ in shape. */
enum { OST_CALL_IRREGULAR = OST_CALL_UNEVEN | OST_CALL_MIXED_SHAPES };

static inline ost_call ost_call_of(const ost_op *op)
{
    /* A send must equal its receive, so neither shows its direction or peer. */
    const bool pairwise = ost_rules[op->kind].pairwise;
    const unsigned flags = (op->uneven ? OST_CALL_UNEVEN : 0U) |
                           (op->device != OST_CPU ? OST_CALL_ON_DEVICE : 0U) |
                           (op->mixed_shapes ? OST_CALL_MIXED_SHAPES : 0U);
    return (ost_call){
        .count = (op->uneven ? 0 : ost_op_count(op)) & ((UINT64_C(1) << 48U) - 1),
        .method = (pairwise ? OST_SEND : op->method) & 31U,
        .redop = op->redop & 7U,
        .type = op->dtype.type & 31U,
        .flags = flags & 7U,
        .root = pairwise ? 0 : op->root,
        .element_size = op->dtype.size,
        .type_tag = op->dtype.tag,
        .shape = op->shape,
    };
}

/* For the flight record, which does show the direction and the peer. */
static inline ost_call ost_call_as_made(const ost_op *op)
{
    ost_call call = ost_call_of(op);
    call.method = op->method & 31U;
    call.root = op->root;
    return call;
}

/* These append, for instance, "all_reduce(4 x float32, sum)". The call is one as it was made. */
void ost_call_describe(const ost_call *call, char *text, size_t capacity);
void ost_op_describe(const ost_op *op, char *text, size_t capacity);

/* For one that came through a store: whether it can be compared and described. */
static inline bool ost_call_is_valid(const ost_call *call)
{
    _Static_assert(OST_REDOP_COUNT == 8, "unless every value is a reduction, check `redop` too");
    return call->method < OST_KIND_COUNT && call->type < OST_TYPE_COUNT;
}

static inline bool ost_call_equal(const ost_call *a, const ost_call *b)
{
    return memcmp(a, b, sizeof *a) == 0;
}

/* The elements that a member sends to one other member, and expects from it. */
typedef struct {
    uint64_t sent, expected;
} ost_peer_counts;

/* An uneven call is sent together with these counts for each member. */
void ost_call_list_counts(const ost_op *op, ost_peer_counts *peer_counts);

typedef struct {
    int32_t rank;
    const ost_call *call;
    const ost_peer_counts *peer_counts;
} ost_member_call;

/* Compares all members' calls, given in member order. On OST_OK `longest` is the most elements
 * that any member sends to one other. An OST_ERR_MISMATCH reads the same on every member, and
 * blames as blame.h says. If `longest` is NULL, peer counts are not read, nor uneven sizes
 * compared. */
OST_CHECKED ost_status ost_calls_compare(const ost_member_call *calls, int32_t size,
                                         uint64_t *longest, ost_error *error);

/* An OST_ERR_MISMATCH blames both. */
OST_CHECKED ost_status ost_transfer_compare(ost_member_call send, ost_member_call recv,
                                            ost_error *error);

#endif
