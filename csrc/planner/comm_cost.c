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

bool ost_crosses_hosts(const ost_cluster *cluster, int32_t members, int32_t stride)
{
    return fewest_node_local(cluster, members, stride) > 0;
}

static double link_rate(const ost_problem *problem)
{
    return problem->device.link_gb_per_s * 1e9 * problem->constants.link_efficiency;
}

/* Each device has an equal part of its host's network. */
static double network_rate(const ost_problem *problem)
{
    const double share = problem->cluster.network_gbps / 8 * 1e9 / problem->cluster.per_host;
    return share * problem->constants.network_efficiency;
}

/* A ring leaves a host through the network of all of its members there, but a send only through
 * its own. */
static ost_axis_cost axis_cost_of(const ost_problem *problem, int32_t members, int32_t stride,
                                  bool is_ring)
{
    const ost_constants *constants = &problem->constants;
    const ost_cluster *cluster = &problem->cluster;
    const int32_t together = fewest_node_local(cluster, members, stride);
    const double link = link_rate(problem);
    ost_axis_cost axis = {
        .members = members,
        .crosses_hosts = together > 0,
        .seconds_per_byte = 1 / link,
        .call_seconds = constants->collective_seconds,
        .hop_seconds = together ? constants->network_hop_seconds : constants->link_hop_seconds,
    };
    if (!together)
        return axis;
    const double network = (is_ring ? together : 1) * network_rate(problem);
    if (network < link || stride >= cluster->per_host)
        axis.seconds_per_byte = 1 / network;
    return axis;
}

/* How many of `hosts` equal hosts have one of a token's experts, on average. */
static double hosts_reached(double hosts, int32_t experts_per_token)
{
    double missed = 1, factor = 1 - 1 / hosts;
    for (int32_t power = experts_per_token; power; power /= 2) {
        missed *= power % 2 ? factor : 1;
        factor *= factor;
    }
    return hosts * (1 - missed);
}

/* A token has one copy for each of its experts. Fused kernels send it to a host once, and copy it
 * there. The links and the network work at the same time. */
static ost_dispatch_cost dispatch_cost_of(const ost_problem *problem, const ost_config *config)
{
    if (config->ep == 1)
        return (ost_dispatch_cost){0};
    const ost_constants *constants = &problem->constants;
    const int32_t together = fewest_node_local(&problem->cluster, config->ep, config->etp);
    const int32_t copies = problem->model.experts_per_token;
    double seconds = copies * (1 - 1.0 / config->ep) / link_rate(problem);
    if (together) {
        const double hosts = (double)config->ep / together;
        const double sent = problem->fused ? hosts_reached(hosts, copies) : copies;
        const double network = sent * (1 - 1 / hosts) / network_rate(problem);
        seconds = network > seconds ? network : seconds;
    }
    return (ost_dispatch_cost){
        .crosses_hosts = together > 0,
        .call_seconds = constants->collective_seconds +
                        (together ? constants->network_hop_seconds : constants->link_hop_seconds),
        .seconds_per_byte = problem->imbalance * seconds,
    };
}

static ost_sync_cost sync_cost_of(const ost_problem *problem, int32_t members, int32_t stride,
                                  int32_t shards)
{
    return (ost_sync_cost){axis_cost_of(problem, shards, stride, true),
                           axis_cost_of(problem, members / shards, stride * shards, true)};
}

ost_comm_cost ost_comm_cost_of(const ost_problem *problem, const ost_config *config)
{
    const int32_t replicas = ost_config_replicas(config);
    int32_t strides[OST_PLAN_AXES];
    for (ost_plan_axis axis = 0; axis < OST_PLAN_AXES; axis++)
        strides[axis] = ost_config_stride(config, config->order, axis);
    return (ost_comm_cost){
        .mp = axis_cost_of(problem, config->mp, strides[OST_MP], true),
        .dp = axis_cost_of(problem, config->dp, strides[OST_DP] * config->cp, true),
        .etp = axis_cost_of(problem, config->etp, 1, true),
        .cp = axis_cost_of(problem, config->cp, strides[OST_DP], false),
        .pp = axis_cost_of(problem, config->pp, strides[OST_PP], false),
        .ep = dispatch_cost_of(problem, config),
        .dense = sync_cost_of(problem, replicas, strides[OST_DP], config->sharding),
        .experts = sync_cost_of(problem, ost_config_expert_replicas(config),
                                config->ep * config->etp, ost_config_expert_sharding(config)),
    };
}
