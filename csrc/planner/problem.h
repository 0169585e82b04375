/* What is to be planned: a transformer, a cluster, a batch and the software that trains it.
 *
 * The planner only adds, multiplies, divides and compares, so that every rank, whatever its
 * processor or C library, comes to the same plan. Sizes are kept small enough by their readers
 * that no product of two overflows; larger products are taken as doubles. */
#ifndef OST_PLANNER_PROBLEM_H
#define OST_PLANNER_PROBLEM_H

#include <math.h>

#include "planner/model.h"

enum { OST_PLAN_MAX_PER_HOST = 1024, OST_PLAN_MAX_DEVICES = 1 << 20 };

/* Peak figures, as data sheets give them. */
typedef struct {
    double tflops, fp8_tflops, memory_gib, memory_gb_per_s, link_gb_per_s;
    double sustained; /* the share of either peak that its power limit allows */
} ost_device;

/* How close software comes to those figures. docs/cost-model.md explains each. */
typedef struct {
    double matmul_efficiency, unaligned_efficiency, attention_efficiency, memory_efficiency;
    double fp8_efficiency;
    double link_efficiency, network_efficiency, overlap_efficiency;
    double matmul_seconds, launch_seconds, routing_seconds, collective_seconds;
    double link_hop_seconds, network_hop_seconds;
    double usable_memory, kernel_speed;
} ost_constants;

typedef struct {
    int32_t devices;
    int32_t per_host;    /* a host is a domain of fast links */
    double network_gbps; /* of a host, in gigabits */
} ost_cluster;

enum { OST_PRECISION_BF16, OST_PRECISION_FP8 };
enum { OST_FRAMEWORK_ANY, OST_FRAMEWORK_MEGATRON, OST_FRAMEWORK_TORCHTITAN };

typedef struct {
    ost_model model;
    ost_device device;
    ost_constants constants;
    ost_cluster cluster;
    int32_t global_batch, precision, framework;
    double imbalance; /* the tokens that the busiest rank along ep receives, over the mean */
    bool fused;       /* the loss and the accumulation of gradients; tokens cross hosts once */
    bool overlap;     /* of the communication along mp, cp and pp */
    bool overlap_gradients, gradient_fp32_sync;
} ost_problem;

/* The bytes of a device that training can use. */
static inline double ost_problem_capacity(const ost_problem *problem)
{
    return floor(problem->device.memory_gib * (1 << 30) * problem->constants.usable_memory);
}

#endif
