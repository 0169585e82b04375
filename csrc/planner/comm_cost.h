/* The cost of communication along each axis, given the links that the axis's groups cross.
 *
 * Hosts hold consecutive ranks. All groups of an axis run at once, and the slowest one counts. */
#ifndef OST_PLANNER_COMM_COST_H
#define OST_PLANNER_COMM_COST_H

#include "planner/config.h"

typedef struct {
    int32_t members;
    bool crosses_hosts;
    double seconds_per_byte; /* from a member to the next in a ring */
    double call_seconds, hop_seconds;
} ost_axis_cost;

/* The groups that keep one kind of weights in step. */
typedef struct {
    ost_axis_cost shards;   /* among the ranks that share one copy */
    ost_axis_cost replicas; /* among the ranks that hold the same shard */
} ost_sync_cost;

/* The all-to-all that takes tokens to their experts, or back. */
typedef struct {
    bool crosses_hosts;
    double call_seconds;
    double seconds_per_byte; /* of the tokens that a rank routes, each counted once */
} ost_dispatch_cost;

typedef struct {
    ost_axis_cost mp, dp, etp;
    ost_axis_cost cp, pp; /* between two neighbours */
    ost_dispatch_cost ep;
    ost_sync_cost dense, experts;
} ost_comm_cost;

/* Whether any group does, of an axis with that degree and stride. */
bool ost_crosses_hosts(const ost_cluster *cluster, int32_t members, int32_t stride);

/* Reads the degrees, the order and `sharding`. */
ost_comm_cost ost_comm_cost_of(const ost_problem *problem, const ost_config *config);

/* `bytes` is the size of the whole tensor. A reduce-scatter costs what an all-gather does. */
static inline double ost_ring_seconds(const ost_axis_cost *axis, int32_t rounds, double bytes)
{
    const double hops = rounds * (axis->members - 1.0);
    return axis->members == 1
               ? 0
               : axis->call_seconds +
                     hops * (axis->hop_seconds + bytes / axis->members * axis->seconds_per_byte);
}

static inline double ost_all_gather_seconds(const ost_axis_cost *axis, double bytes)
{
    return ost_ring_seconds(axis, 1, bytes);
}

static inline double ost_all_reduce_seconds(const ost_axis_cost *axis, double bytes)
{
    return ost_ring_seconds(axis, 2, bytes);
}

static inline double ost_send_seconds(const ost_axis_cost *axis, double bytes)
{
    return axis->call_seconds + axis->hop_seconds + bytes * axis->seconds_per_byte;
}

#endif
