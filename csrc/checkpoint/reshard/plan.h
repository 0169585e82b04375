/* Which elements one rank sends, receives and keeps when tensors move between two layouts.
 *
 * Every rank plans alone, from the same parts. Where a source part meets a target part, the ranks
 * that want those elements and do not hold them are lined up, and each holder serves an equal
 * stretch of that line. So the holders share the work evenly, and each pair has few peers.
 *
 * All that goes from one rank to another is a flow of bytes, and each round carries the next equal
 * slice of every flow. So the ranks need agree only on the number of rounds. */
#ifndef OST_CHECKPOINT_RESHARD_PLAN_H
#define OST_CHECKPOINT_RESHARD_PLAN_H

#include "checkpoint/region.h"

typedef enum { OST_SOURCE, OST_TARGET, OST_SIDES } ost_side;

typedef struct {
    ost_region region;
    size_t holder_count;
    int32_t *holders; /* global ranks, ascending */
} ost_held_part;

typedef struct {
    ost_dtype dtype;
    size_t
        first_tensor; /* the number of the family's first among this rank's tensors of the side */
    size_t part_count;
    ost_held_part *parts; /* they cover each tensor at most once, and the source's exactly once */
} ost_family_side;

/* Tensors that are cut alike in the source, and alike in the target. */
typedef struct {
    int64_t tensor_count;
    ost_family_side sides[OST_SIDES];
} ost_family;

/* Of the same region of a family's tensors, one tensor after another, the elements [begin, end). */
typedef struct {
    int32_t peer, ndim;
    ost_dtype dtype; /* as it travels: the narrower of the two sides' */
    size_t first_tensor[OST_SIDES];
    /* Where the plan's `numbers` have the shape of the region's box, followed by its start within
     * the source's box, and then within the target's. */
    size_t box;
    int64_t first, count; /* the region's elements in that box */
    int64_t begin, end;
    size_t offset; /* bytes into its flow */
} ost_transfer;

typedef struct {
    int32_t peer;
    size_t bytes, transfer_count;
    const ost_transfer *transfers;
} ost_flow;

typedef enum { OST_SENT, OST_RECEIVED, OST_KEPT, OST_DIRECTIONS } ost_direction;

typedef struct {
    size_t bytes, flow_count;
    ost_flow *flows; /* ascending by peer; what is kept is at most one flow */
    size_t transfer_count, capacity;
    ost_transfer *transfers;
} ost_traffic;

/* Set `rank`, and zero the rest. */
typedef struct {
    int32_t rank;
    bool casts;
    size_t longest; /* the most elements that a transfer has of one tensor */
    ost_traffic traffic[OST_DIRECTIONS];
    size_t number_count, capacity;
    int64_t *numbers;
} ost_reshard_plan;

/* Every rank adds the families in one order, but may leave out those of which it has no part. */
OST_CHECKED ost_status ost_reshard_plan_add(ost_reshard_plan *plan, const ost_family *family,
                                            ost_error *error);
/* Makes the flows. No family can be added afterwards. */
OST_CHECKED ost_status ost_reshard_plan_finish(ost_reshard_plan *plan, ost_error *error);
void ost_reshard_plan_free(ost_reshard_plan *plan);

/* The rounds that this rank needs, so that none sends more than about OST_ROUND_BYTES, nor
 * receives more. */
enum { OST_ROUND_BYTES = 24 << 20 };
size_t ost_reshard_count_rounds(const ost_reshard_plan *plan, bool is_on_device);

/* The bytes [begin, end) of a flow. `padded` is their number, rounded up so that the next flow's
 * slice is aligned for any type. No slice is longer than the first. */
typedef struct {
    size_t begin, end, padded;
} ost_slice;

ost_slice ost_flow_slice(const ost_flow *flow, size_t round, size_t rounds);

/* The sum of all flows' `padded`. */
size_t ost_traffic_round_bytes(const ost_traffic *traffic, size_t round, size_t rounds);

#endif
