/* A parallel configuration: one way to train a problem, and the constraints that it must meet. */
#ifndef OST_PLANNER_CONFIG_H
#define OST_PLANNER_CONFIG_H

#include "pipeline/schedule.h"
#include "planner/problem.h"

typedef enum { OST_PP, OST_DP, OST_MP, OST_PLAN_AXES } ost_plan_axis;

enum { OST_RECOMPUTE_NONE, OST_RECOMPUTE_SELECTIVE, OST_RECOMPUTE_FULL, OST_RECOMPUTE_KINDS };
/* Each stage shards what those before it do, too. */
enum { OST_SHARD_OPTIMIZER = 1, OST_SHARD_GRADIENTS, OST_SHARD_WEIGHTS };
enum { OST_SHARD_ALL_OF_DP = -1, OST_PLAN_ORDERS = 6 };

/* Every order of the axes, slowest first. The most usual come first. cp lies just inside dp, as
 * gradients are reduced over both. */
extern const ost_plan_axis ost_plan_orders[OST_PLAN_ORDERS][OST_PLAN_AXES];

typedef struct {
    int32_t dp, cp, mp, pp;
    int32_t ep, etp; /* folded over a stage's ranks, with etp fastest */
    int32_t order;   /* in ost_plan_orders */
    int32_t micro_batch, recompute, interleave, sequence_parallel;
    int32_t sharding; /* how many consecutive ranks along dp x cp share one copy of the state */
    int32_t sharding_stage;
} ost_config;

/* The constraint that a configuration violates. They are checked in this order, so a later one
 * means that the configuration is nearer to a possible one. */
typedef enum {
    OST_VIOLATION_NONE,
    OST_VIOLATION_DEVICES,
    OST_VIOLATION_HEADS,
    OST_VIOLATION_KV_HEADS,
    OST_VIOLATION_FFN,
    OST_VIOLATION_SHARED_FFN,
    OST_VIOLATION_CONTEXT,
    OST_VIOLATION_STORED_SCORES,
    OST_VIOLATION_BATCH,
    OST_VIOLATION_LAYERS,
    OST_VIOLATION_NO_EXPERTS,
    OST_VIOLATION_EXPERTS,
    OST_VIOLATION_EXPERT_FFN,
    OST_VIOLATION_FOLDING,
    OST_VIOLATION_MICRO_BATCH,
    OST_VIOLATION_SEQUENCE,
    OST_VIOLATION_NO_PIPELINE,
    OST_VIOLATION_CHUNKS,
    OST_VIOLATION_SHARDING,
    OST_VIOLATION_SHARDED_PIPELINE,
    OST_VIOLATION_EXPERT_ORDER,
    OST_VIOLATION_FRAMEWORK,
} ost_violation;

/* Each check assumes that the ones before it have passed, and reads only the fields that it is
 * about. */
ost_violation ost_config_degrees_violation(const ost_problem *problem, const ost_config *config);
ost_violation ost_config_experts_violation(const ost_problem *problem, const ost_config *config);
ost_violation ost_config_batch_violation(const ost_problem *problem, const ost_config *config);
ost_violation ost_config_interleave_violation(const ost_problem *problem, const ost_config *config);
ost_violation ost_config_sharding_violation(const ost_config *config);
/* Reads every field, as it also checks what the problem's framework can do. */
ost_violation ost_config_order_violation(const ost_problem *problem, const ost_config *config);

/* Returns OST_ERR_STRATEGY with a message that describes the violation, or OST_OK if there is
 * none. */
OST_CHECKED ost_status ost_config_refuse(const ost_problem *problem, const ost_config *config,
                                         ost_violation violation, ost_error *error);
OST_CHECKED ost_status ost_config_check(const ost_problem *problem, const ost_config *config,
                                        ost_error *error);

static inline int32_t ost_config_micro_batches(const ost_problem *problem, const ost_config *config)
{
    return problem->global_batch / config->dp / config->micro_batch;
}

static inline ost_pipeline ost_config_pipeline(const ost_problem *problem, const ost_config *config)
{
    return (ost_pipeline){.kind = OST_PIPELINE_1F1B,
                          .stages = config->pp,
                          .micro_batches = ost_config_micro_batches(problem, config),
                          .chunks = config->interleave};
}

/* The ranks that hold the same weights outside the experts, and the same experts. */
static inline int32_t ost_config_replicas(const ost_config *config)
{
    return config->dp * config->cp;
}

static inline int32_t ost_config_expert_replicas(const ost_config *config)
{
    return ost_config_replicas(config) * config->mp / (config->ep * config->etp);
}

/* Here and in the orders, OST_DP stands for dp x cp. */
static inline int32_t ost_config_degree(const ost_config *config, ost_plan_axis axis)
{
    return axis == OST_PP ? config->pp : axis == OST_MP ? config->mp : ost_config_replicas(config);
}

/* The step between neighbouring ranks along an axis, in that order. */
int32_t ost_config_stride(const ost_config *config, int32_t order, ost_plan_axis axis);

/* What `sharding` is for the experts. They have as many copies of their state as the other weights
 * do, or the most below that which divides their replicas. */
int32_t ost_config_expert_sharding(const ost_config *config);

static inline bool ost_config_shards(const ost_config *config, int32_t stage)
{
    return config->sharding > 1 && config->sharding_stage >= stage;
}

#endif
