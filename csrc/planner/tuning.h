/* Finds the best way to train with given degrees: the rest of the configuration, and the
 * partition. */
#ifndef OST_PLANNER_TUNING_H
#define OST_PLANNER_TUNING_H

#include "planner/cuts.h"

/* In a field of `fixed`: the search chooses. */
enum { OST_FREE = -2 };
#define OST_ALL_FREE                \
    {.dp = OST_FREE,                \
     .cp = OST_FREE,                \
     .ep = OST_FREE,                \
     .etp = OST_FREE,               \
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
    double headroom; /* the share of the capacity that must stay free */
    /* The impossible configuration that came nearest to being possible. */
    ost_violation violation;
    ost_config nearest;
    bool has_skipped_mp; /* because it would have crossed hosts unasked */
} ost_tuner;

/* Finds the fastest configuration that fits or, failing that, the smallest. It reads only dp, cp,
 * mp and pp of `degrees`. It changes `best` only for something better, so set its `fits` and `cost`
 * first: to look only for what fits, to true and infinity. */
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
