/* Finds the best way to train with given degrees: the rest of the configuration, and the
 * partition. */
#ifndef OST_PLANNER_TUNING_H
#define OST_PLANNER_TUNING_H

#include "planner/config.h"
#include "planner/partition.h"

/* In a field of `fixed`: the search chooses. */
enum { OST_FREE = -2 };
#define OST_ALL_FREE                \
    {.dp = OST_FREE,                \
     .mp = OST_FREE,                \
     .pp = OST_FREE,                \
     .order = OST_FREE,             \
     .micro_batch = OST_FREE,       \
     .recompute = OST_FREE,         \
     .interleave = OST_FREE,        \
     .sequence_parallel = OST_FREE, \
     .sharding = OST_FREE,          \
     .sharding_stage = OST_FREE}

typedef struct {
    const ost_problem *problem;
    ost_config fixed;
    bool allows_uneven;
    /* The impossible configuration that came nearest to being possible. */
    ost_violation violation;
    ost_config nearest;
} ost_tuner;

typedef struct {
    ost_config config;
    ost_partition partition;
    bool fits;
    double cost; /* seconds if it fits, and else bytes */
} ost_tuned;

/* Finds the fastest configuration that fits or, failing that, the smallest. It reads only dp, mp
 * and pp of `degrees`. `best->cost` is infinite if no configuration is possible. */
OST_CHECKED ost_status ost_tune(ost_tuner *tuner, const ost_config *degrees, ost_tuned *best,
                                ost_error *error);

/* No number up to OST_PLAN_MAX_SIZE has more divisors. */
enum { OST_MAX_OPTIONS = 504 };

typedef struct {
    int32_t count;
    int32_t values[OST_MAX_OPTIONS];
} ost_options;

/* The divisors of `number` in ascending order if `fixed` is OST_FREE, and else `fixed` alone. */
void ost_options_dividing(ost_options *options, int32_t number, int32_t fixed);

#endif
