/* The memory that a rank of each stage needs at its peak. */
#ifndef OST_PLANNER_FOOTPRINT_H
#define OST_PLANNER_FOOTPRINT_H

#include "planner/cuts.h"
#include "planner/work.h"

#define OST_MEMORY_USES(X) X(weights) X(gradients) X(optimizer) X(activations) X(temporary)

typedef struct {
#define OST_MEMORY_FIELD(name) double name;
    OST_MEMORY_USES(OST_MEMORY_FIELD)
} ost_memory;

ost_memory ost_footprint_uses(const ost_problem *problem, const ost_choice *choice,
                              const ost_work *work, int32_t stage, int32_t layers);
/* Their sum, for any number of layers. No stage needs less for a layer than the last. */
ost_order_queue ost_footprint_line(const ost_problem *problem, const ost_choice *choice,
                                   const ost_work *work, int32_t stage);

#endif
