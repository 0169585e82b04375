/* An operation as a value, and the table of rules that says what each kind of operation is. */
#ifndef OST_OP_OP_H
#define OST_OP_OP_H

#include "op/dtype.h"

/* The order matters to the NCCL backend, which makes every kind from OST_ALL_TO_ALL on out of sends
 * and receives. docs/architecture.md says how to add a kind. */
typedef enum {
    OST_ALL_REDUCE,
    OST_BROADCAST,
    OST_REDUCE,
    OST_ALL_GATHER,
    OST_REDUCE_SCATTER,
    OST_ALL_TO_ALL,
    OST_GATHER,
    OST_SCATTER,
    OST_SEND,
    OST_RECV,
    OST_BARRIER,
    OST_CONNECT,
    /* These reach a backend as one of the kinds above. */
    OST_SEND_PARTIAL,
    OST_RECV_PARTIAL,
    OST_ALL_GATHER_PARTIAL,
    OST_BROADCAST_OBJECT,
    OST_ALL_GATHER_OBJECT,
    OST_KIND_COUNT,
} ost_kind;

typedef enum { OST_NOBODY, OST_EVERYONE, OST_ROOT_ONLY, OST_ALL_BUT_ROOT } ost_who;

typedef struct {
    ost_who who;
    bool parted; /* the buffer holds one part per member */
    bool sliced; /* only slice `id` of `num` takes part */
} ost_side_rule;

/* Data flows from every member that sends to every member that receives. */
typedef struct {
    const char *name;
    ost_kind carried_as;
    bool rooted, pairwise, reduces;
    ost_side_rule send, recv;
} ost_rule;

extern const ost_rule ost_rules[OST_KIND_COUNT];

static inline bool ost_takes_part(ost_side_rule side, int64_t position, int64_t root)
{
    return side.who == OST_EVERYONE || (side.who == OST_ROOT_ONLY && position == root) ||
           (side.who == OST_ALL_BUT_ROOT && position != root);
}

typedef struct {
    char *data;
    size_t count; /* elements */
} ost_part;

/* One side of an operation on this rank; all zero if the rank takes no part in that side.
 * A parted side is equal parts of `count` elements from `data` on, unless `parts` lists them. */
typedef struct {
    char *data;
    size_t count;
    const ost_part *parts;
} ost_span;

/* Where memory lives: a CUDA device's index, or one of these. */
enum { OST_CPU = -1, OST_ANY_DEVICE = -2 /* an empty CUDA tensor that names no device */ };

/* The peer of a receive whose sender is not known yet. */
enum { OST_ANY_SOURCE = -1 };

/* Validated: sizes fit, and buffers overlap only in place, as the whole or as this rank's part. */
typedef struct {
    ost_kind kind;   /* what a backend does */
    ost_kind method; /* what the user called */
    ost_redop redop;
    ost_dtype dtype;
    int32_t size, position; /* of the group, and of this rank in it */
    int32_t root;           /* a position; the peer of a send or receive */
    int32_t device;
    uint32_t shape;    /* of this rank's tensor or part; see shape_code.h */
    bool uneven;       /* this rank's parts differ in size */
    bool mixed_shapes; /* they are listed, and differ in shape */
    /* On a device. Each changes NCCL's choice of algorithm, so the members must agree on both. */
    bool coalesced;     /* it is in one launch with the collective before it */
    bool premultiplied; /* this rank's input is multiplied by `factor` on its way into a sum */
    ost_span send, recv;
    char factor[8]; /* one element */
} ost_op;

static inline ost_part ost_span_part(const ost_span *span, bool parted, int32_t member,
                                     size_t element_size)
{
    if (span->parts)
        return span->parts[member];
    if (!parted || span->count == 0)
        return (ost_part){span->data, span->count};
    return (ost_part){span->data + (size_t)member * span->count * element_size, span->count};
}

/* What this rank would send to `member`, and where it would put what `member` sends. */
static inline ost_part ost_op_send_part(const ost_op *op, int32_t member)
{
    return ost_span_part(&op->send, ost_rules[op->kind].send.parted, member, op->dtype.size);
}

static inline ost_part ost_op_recv_part(const ost_op *op, int32_t member)
{
    return ost_span_part(&op->recv, ost_rules[op->kind].recv.parted, member, op->dtype.size);
}

static inline bool ost_op_sends(const ost_op *op, int32_t member)
{
    return ost_takes_part(ost_rules[op->kind].send, member, op->root);
}

static inline bool ost_op_receives(const ost_op *op, int32_t member)
{
    return ost_takes_part(ost_rules[op->kind].recv, member, op->root);
}

/* The elements of this rank's own part, or of its whole buffer where that has no parts. */
static inline size_t ost_op_count(const ost_op *op)
{
    return ost_op_sends(op, op->position) ? ost_op_send_part(op, op->position).count
                                          : ost_op_recv_part(op, op->position).count;
}

/* The elements of all this rank's inputs, or of its outputs if it has no input. */
size_t ost_op_count_elements(const ost_op *op);

static inline bool ost_op_is_of_objects(const ost_op *op)
{
    return op->method == OST_BROADCAST_OBJECT || op->method == OST_ALL_GATHER_OBJECT;
}

static inline bool ost_op_has_tensors(const ost_op *op)
{
    return op->kind != OST_CONNECT && op->method != OST_BARRIER && !ost_op_is_of_objects(op);
}

#endif
