/* The memory that a rank of each stage needs at its peak. */
#ifndef OST_PLANNER_MEMORY_H
#define OST_PLANNER_MEMORY_H

#include "planner/compute_cost.h"
#include "planner/partition.h"

#define OST_MEMORY_BREAKDOWN(X) X(weights) X(gradients) X(optimizer) X(activations) X(temporary)

typedef struct {
#define OST_MEMORY_FIELD(name) double name;
    OST_MEMORY_BREAKDOWN(OST_MEMORY_FIELD)
} ost_memory;

ost_memory ost_memory_of_stage(const ost_problem *problem, const ost_config *config,
                               const ost_compute_cost *compute, const ost_stage *stage);
/* The total bytes of `count` stages from `first` on, each as a function of its layers. The last
 * stage needs the least per layer. */
void ost_memory_by_layers(const ost_problem *problem, const ost_config *config,
                          const ost_compute_cost *compute, int32_t first, int32_t count,
                          ost_linear *lines);

#endif
