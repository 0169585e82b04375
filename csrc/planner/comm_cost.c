/* Derives each axis's bandwidth and latency from how its groups lie on hosts. */
#include "planner/comm_cost.h"

/* Of the groups that cross hosts, the fewest members that one has on a host. 0 if none crosses.
 *
 * `stride` groups interleave in each block of ranks, and only a block's two ends can be shorter
 * than a host. Where blocks begin in their hosts repeats after `per_host` of them. */
static int32_t fewest_node_local(const ost_cluster *cluster, int32_t members, int32_t stride)
{
    const int32_t block = members * stride, host = cluster->per_host;
    int32_t shortest = INT32_MAX;
    for (int32_t start = 0; members > 1 && start < cluster->devices; start += block) {
        if (start && start % host == 0)
            break;
        const int32_t first = host - start % host, last = (start + block - 1) % host + 1;
        const int32_t shorter = first < last ? first : last;
        if (first < block && shorter < shortest)
            shortest = shorter;
    }
    return shortest == INT32_MAX ? 0 : shortest < stride ? 1 : shortest / stride;
}

/* Each device has an equal part of its host's network. A ring leaves a host through the parts of
 * all of its members there, but a send only through its own. */
static ost_axis_cost axis_cost_of(const ost_problem *problem, int32_t members, int32_t stride,
                                  bool is_ring)
{
    const ost_constants *constants = &problem->constants;
    const ost_cluster *cluster = &problem->cluster;
    const int32_t together = fewest_node_local(cluster, members, stride);
    const double link = problem->device.link_gb_per_s * 1e9 * constants->link_efficiency;
    ost_axis_cost axis = {
        .members = members,
        .crosses_hosts = together > 0,
        .seconds_per_byte = 1 / link,
        .call_seconds = constants->collective_seconds,
        .hop_seconds = together ? constants->network_hop_seconds : constants->link_hop_seconds,
    };
    if (!together)
        return axis;
    const double share = cluster->network_gbps / 8 * 1e9 / cluster->per_host;
    const double network = (is_ring ? together : 1) * share * constants->network_efficiency;
    if (network < link || stride >= cluster->per_host)
        axis.seconds_per_byte = 1 / network;
    return axis;
}

ost_comm_cost ost_comm_cost_of(const ost_problem *problem, const ost_config *config)
{
    const int32_t degrees[] = {[OST_PP] = config->pp, [OST_DP] = config->dp, [OST_MP] = config->mp};
    int32_t strides[OST_PLAN_AXES] = {0}, stride = 1;
    for (int32_t k = OST_PLAN_AXES - 1; k >= 0; k--) {
        const ost_plan_axis axis = ost_plan_orders[config->order][k];
        strides[axis] = stride;
        stride *= degrees[axis];
    }
    const int32_t shards = config->sharding;
    return (ost_comm_cost){
        .mp = axis_cost_of(problem, config->mp, strides[OST_MP], true),
        .dp = axis_cost_of(problem, config->dp, strides[OST_DP], true),
        .pp = axis_cost_of(problem, config->pp, strides[OST_PP], false),
        .shards = axis_cost_of(problem, shards, strides[OST_DP], true),
        .replicas = axis_cost_of(problem, config->dp / shards, strides[OST_DP] * shards, true),
    };
}
