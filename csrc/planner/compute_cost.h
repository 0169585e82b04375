/* The compute time and activation memory of one micro-batch on one rank, without communication. */
#ifndef OST_PLANNER_COMPUTE_COST_H
#define OST_PLANNER_COMPUTE_COST_H

#include "planner/config.h"
#include "planner/kernel_cost.h"

typedef struct {
    ost_module_cost embedding;
    ost_module_cost dense; /* one of the model's `dense_layers` */
    ost_module_cost layer; /* the mean of the others */
    ost_module_cost head;  /* with the layers of multi-token prediction */
    double tokens;         /* of a rank along cp */
    double hidden_bytes;   /* of their states between layers */
    double kv_bytes;       /* of their keys and values on one rank */
} ost_compute_cost;

/* Reads the degrees but dp, `micro_batch`, `recompute` and `sequence_parallel`. */
ost_compute_cost ost_compute_cost_of(const ost_problem *problem, const ost_config *config);

#endif
