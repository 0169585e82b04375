/* The compute time and activation memory of one micro-batch on one rank, without communication. */
#ifndef OST_PLANNER_COMPUTE_COST_H
#define OST_PLANNER_COMPUTE_COST_H

#include "planner/config.h"

/* Bytes per parameter under mixed-precision Adam. */
enum { OST_WEIGHT_BYTES = 2, OST_GRADIENT_BYTES = 4, OST_OPTIMIZER_BYTES = 12 };

/* The cost of one module: a layer, the embedding or the head. */
typedef struct {
    double forward, backward, recompute; /* seconds on the device */
    double launches;                     /* kernel launches, in all three passes */
    int32_t all_reduces;                 /* of the hidden states over mp, in all three passes */
    double parameters;
    double activation_bytes; /* from the forward pass until the backward pass */
    double temporary_bytes;  /* held by one module and micro-batch at a time */
} ost_module_cost;

typedef struct {
    ost_module_cost embedding, layer, head;
    double tokens;
    double hidden_bytes; /* of the states between layers, whole */
} ost_compute_cost;

/* Reads `mp`, `pp`, `micro_batch`, `recompute` and `sequence_parallel`. */
ost_compute_cost ost_compute_cost_of(const ost_problem *problem, const ost_config *config);

/* The time to read or write that much of the device's memory. */
double ost_memory_access_seconds(const ost_problem *problem, double bytes);

#endif
