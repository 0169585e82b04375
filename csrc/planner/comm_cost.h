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

typedef struct {
    ost_axis_cost mp, dp;
    ost_axis_cost pp;       /* between two stages */
    ost_axis_cost shards;   /* among the ranks that share one copy */
    ost_axis_cost replicas; /* among the ranks that hold the same shard */
} ost_comm_cost;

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
