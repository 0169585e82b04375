/* Checks the constraints on a configuration, and words the refusals. */
#include "planner/config.h"

const ost_plan_axis ost_plan_orders[OST_PLAN_ORDERS][OST_PLAN_AXES] = {
    {OST_PP, OST_DP, OST_MP}, {OST_DP, OST_PP, OST_MP}, {OST_PP, OST_MP, OST_DP},
    {OST_DP, OST_MP, OST_PP}, {OST_MP, OST_PP, OST_DP}, {OST_MP, OST_DP, OST_PP},
};

ost_violation ost_config_degrees_violation(const ost_problem *problem, const ost_config *config)
{
    const ost_model *model = &problem->model;
    if ((int64_t)config->dp * config->mp * config->pp != problem->cluster.devices)
        return OST_VIOLATION_DEVICES;
    if (model->heads % config->mp)
        return OST_VIOLATION_HEADS;
    if (model->kv_heads % config->mp)
        return OST_VIOLATION_KV_HEADS;
    if (model->ffn_hidden % config->mp)
        return OST_VIOLATION_FFN;
    if (problem->global_batch % config->dp)
        return OST_VIOLATION_BATCH;
    return config->pp > model->layers ? OST_VIOLATION_LAYERS : OST_VIOLATION_NONE;
}

ost_violation ost_config_batch_violation(const ost_problem *problem, const ost_config *config)
{
    if (problem->global_batch / config->dp % config->micro_batch)
        return OST_VIOLATION_MICRO_BATCH;
    if (config->sequence_parallel && problem->model.seq_len % config->mp)
        return OST_VIOLATION_SEQUENCE;
    return OST_VIOLATION_NONE;
}

ost_violation ost_config_interleave_violation(const ost_problem *problem, const ost_config *config)
{
    if (config->interleave == 1)
        return OST_VIOLATION_NONE;
    if (config->pp == 1)
        return OST_VIOLATION_NO_PIPELINE;
    if (problem->model.layers % (config->pp * config->interleave))
        return OST_VIOLATION_CHUNKS;
    return ost_config_micro_batches(problem, config) % config->pp ? OST_VIOLATION_ROUNDS
                                                                  : OST_VIOLATION_NONE;
}

ost_violation ost_config_sharding_violation(const ost_config *config)
{
    if (config->dp % config->sharding)
        return OST_VIOLATION_SHARDING;
    return config->pp > 1 && config->sharding_stage > OST_SHARD_OPTIMIZER
               ? OST_VIOLATION_SHARDED_PIPELINE
               : OST_VIOLATION_NONE;
}

#define REFUSE(...) ost_fail(error, OST_ERR_STRATEGY, __VA_ARGS__)
#define INDIVISIBLE(what, whole, by, divisor) \
    REFUSE(what " (%d) is not divisible by " by " (%d)", whole, divisor)

ost_status ost_config_refuse(const ost_problem *problem, const ost_config *config,
                             ost_violation violation, ost_error *error)
{
    const ost_model *model = &problem->model;
    const int32_t dp = config->dp, mp = config->mp, pp = config->pp;
    switch (violation) {
    case OST_VIOLATION_NONE:
        break;
    case OST_VIOLATION_DEVICES:
        return REFUSE("dp x mp x pp is %d x %d x %d = %lld, but there are %d devices", dp, mp, pp,
                      (long long)dp * mp * pp, problem->cluster.devices);
    case OST_VIOLATION_HEADS:
        return INDIVISIBLE("heads", model->heads, "mp", mp);
    case OST_VIOLATION_KV_HEADS:
        return INDIVISIBLE("kv_heads", model->kv_heads, "mp", mp);
    case OST_VIOLATION_FFN:
        return INDIVISIBLE("ffn_hidden", model->ffn_hidden, "mp", mp);
    case OST_VIOLATION_BATCH:
        return INDIVISIBLE("global_batch", problem->global_batch, "dp", dp);
    case OST_VIOLATION_LAYERS:
        return REFUSE("layers (%d) cannot be divided among pp (%d) stages", model->layers, pp);
    case OST_VIOLATION_MICRO_BATCH:
        return REFUSE("global_batch (%d) is not divisible by dp x micro_batch (%d x %d)",
                      problem->global_batch, dp, config->micro_batch);
    case OST_VIOLATION_SEQUENCE:
        return INDIVISIBLE("for sequence_parallel, seq_len", model->seq_len, "mp", mp);
    case OST_VIOLATION_NO_PIPELINE:
        return REFUSE("interleave (%d) needs a pipeline, but pp is 1", config->interleave);
    case OST_VIOLATION_CHUNKS:
        return REFUSE("layers (%d) is not divisible by pp x interleave (%d x %d)", model->layers,
                      pp, config->interleave);
    case OST_VIOLATION_ROUNDS:
        return INDIVISIBLE("for interleave, the number of micro-batches",
                           ost_config_micro_batches(problem, config), "pp", pp);
    case OST_VIOLATION_SHARDING:
        return INDIVISIBLE("dp", dp, "sharding", config->sharding);
    case OST_VIOLATION_SHARDED_PIPELINE:
        return REFUSE("sharding_stage %d cannot be combined with a pipeline, but pp is %d",
                      config->sharding_stage, pp);
    }
    return OST_OK;
}

ost_status ost_config_check(const ost_problem *problem, const ost_config *config, ost_error *error)
{
    ost_violation violation = ost_config_degrees_violation(problem, config);
    if (!violation)
        violation = ost_config_batch_violation(problem, config);
    if (!violation)
        violation = ost_config_interleave_violation(problem, config);
    if (!violation)
        violation = ost_config_sharding_violation(config);
    return ost_config_refuse(problem, config, violation, error);
}
