/* Checks the constraints on a configuration, and words the refusals. */
#include "planner/config.h"

#include "planner/framework.h"

const ost_plan_axis ost_plan_orders[OST_PLAN_ORDERS][OST_PLAN_AXES] = {
    {OST_PP, OST_DP, OST_MP}, {OST_DP, OST_PP, OST_MP}, {OST_PP, OST_MP, OST_DP},
    {OST_DP, OST_MP, OST_PP}, {OST_MP, OST_PP, OST_DP}, {OST_MP, OST_DP, OST_PP},
};

ost_violation ost_config_degrees_violation(const ost_problem *problem, const ost_config *config)
{
    const ost_model *model = &problem->model;
    if ((double)config->dp * config->cp * config->mp * config->pp != problem->cluster.devices)
        return OST_VIOLATION_DEVICES;
    if (model->heads % config->mp)
        return OST_VIOLATION_HEADS;
    if (model->kv_heads % config->mp)
        return OST_VIOLATION_KV_HEADS;
    if (model->ffn_hidden % config->mp &&
        (model->dense_layers || ost_model_expert_share(model) < 1))
        return OST_VIOLATION_FFN;
    if (model->shared_hidden % config->mp)
        return OST_VIOLATION_SHARED_FFN;
    /* Each rank takes an early and a late part of the sequence, so that all have equal work. */
    if (config->cp > 1 && model->seq_len % (2 * config->cp))
        return OST_VIOLATION_CONTEXT;
    if (config->cp > 1 && !model->flash_attention)
        return OST_VIOLATION_STORED_SCORES;
    if (problem->global_batch % config->dp)
        return OST_VIOLATION_BATCH;
    return config->pp > model->layers ? OST_VIOLATION_LAYERS : OST_VIOLATION_NONE;
}

ost_violation ost_config_experts_violation(const ost_problem *problem, const ost_config *config)
{
    const ost_model *model = &problem->model;
    if (!model->experts)
        return config->ep > 1 || config->etp > 1 ? OST_VIOLATION_NO_EXPERTS : OST_VIOLATION_NONE;
    if (model->experts % config->ep)
        return OST_VIOLATION_EXPERTS;
    if (model->expert_hidden % config->etp)
        return OST_VIOLATION_EXPERT_FFN;
    return problem->cluster.devices / config->pp % ((int64_t)config->ep * config->etp)
               ? OST_VIOLATION_FOLDING
               : OST_VIOLATION_NONE;
}

ost_violation ost_config_batch_violation(const ost_problem *problem, const ost_config *config)
{
    if (problem->global_batch / config->dp % config->micro_batch)
        return OST_VIOLATION_MICRO_BATCH;
    if (config->sequence_parallel && problem->model.seq_len / config->cp % config->mp)
        return OST_VIOLATION_SEQUENCE;
    return OST_VIOLATION_NONE;
}

ost_violation ost_config_interleave_violation(const ost_problem *problem, const ost_config *config)
{
    if (config->interleave == 1)
        return OST_VIOLATION_NONE;
    if (config->pp == 1)
        return OST_VIOLATION_NO_PIPELINE;
    /* The first and the last chunk may hold only the embedding and the head. */
    return config->pp * config->interleave > problem->model.layers + 2 ? OST_VIOLATION_CHUNKS
                                                                       : OST_VIOLATION_NONE;
}

ost_violation ost_config_sharding_violation(const ost_config *config)
{
    if (ost_config_replicas(config) % config->sharding)
        return OST_VIOLATION_SHARDING;
    return config->pp > 1 && config->sharding_stage > OST_SHARD_OPTIMIZER
               ? OST_VIOLATION_SHARDED_PIPELINE
               : OST_VIOLATION_NONE;
}

ost_violation ost_config_order_violation(const ost_problem *problem, const ost_config *config)
{
    if (problem->model.experts && config->pp > 1 && ost_plan_orders[config->order][0] != OST_PP)
        return OST_VIOLATION_EXPERT_ORDER;
    return ost_framework_objection(problem, config) ? OST_VIOLATION_FRAMEWORK : OST_VIOLATION_NONE;
}

int32_t ost_config_stride(const ost_config *config, int32_t order, ost_plan_axis axis)
{
    int32_t stride = 1;
    for (int32_t k = OST_PLAN_AXES - 1; ost_plan_orders[order][k] != axis; k--)
        stride *= ost_config_degree(config, ost_plan_orders[order][k]);
    return stride;
}

int32_t ost_config_expert_sharding(const ost_config *config)
{
    if (config->sharding == 1)
        return 1;
    const int32_t replicas = ost_config_expert_replicas(config);
    int32_t divisor = replicas;
    for (int32_t rest = ost_config_replicas(config) / config->sharding; rest;) {
        const int32_t next = divisor % rest;
        divisor = rest;
        rest = next;
    }
    return replicas / divisor;
}

#define REFUSE(...) ost_fail(error, OST_ERR_STRATEGY, __VA_ARGS__)
#define INDIVISIBLE(what, whole, by, divisor) \
    REFUSE(what " (%d) is not divisible by " by " (%d)", whole, divisor)

ost_status ost_config_refuse(const ost_problem *problem, const ost_config *config,
                             ost_violation violation, ost_error *error)
{
    const ost_model *model = &problem->model;
    const int32_t dp = config->dp, cp = config->cp, mp = config->mp, pp = config->pp;
    switch (violation) {
    case OST_VIOLATION_NONE:
        break;
    case OST_VIOLATION_DEVICES:
        if (cp > 1)
            return REFUSE("dp x cp x mp x pp is %d x %d x %d x %d = %.0f, but there are %d devices",
                          dp, cp, mp, pp, (double)dp * cp * mp * pp, problem->cluster.devices);
        return REFUSE("dp x mp x pp is %d x %d x %d = %lld, but there are %d devices", dp, mp, pp,
                      (long long)dp * mp * pp, problem->cluster.devices);
    case OST_VIOLATION_HEADS:
        return INDIVISIBLE("heads", model->heads, "mp", mp);
    case OST_VIOLATION_KV_HEADS:
        return INDIVISIBLE("kv_heads", model->kv_heads, "mp", mp);
    case OST_VIOLATION_FFN:
        return INDIVISIBLE("ffn_hidden", model->ffn_hidden, "mp", mp);
    case OST_VIOLATION_SHARED_FFN:
        return INDIVISIBLE("shared_hidden", model->shared_hidden, "mp", mp);
    case OST_VIOLATION_CONTEXT:
        return REFUSE("seq_len (%d) is not divisible by 2 x cp (2 x %d)", model->seq_len, cp);
    case OST_VIOLATION_STORED_SCORES:
        return REFUSE("cp (%d) needs flash_attention", cp);
    case OST_VIOLATION_BATCH:
        return INDIVISIBLE("global_batch", problem->global_batch, "dp", dp);
    case OST_VIOLATION_LAYERS:
        return REFUSE("layers (%d) cannot be divided among pp (%d) stages", model->layers, pp);
    case OST_VIOLATION_NO_EXPERTS:
        return REFUSE("ep is %d and etp is %d, but the model has no experts", config->ep,
                      config->etp);
    case OST_VIOLATION_EXPERTS:
        return INDIVISIBLE("experts", model->experts, "ep", config->ep);
    case OST_VIOLATION_EXPERT_FFN:
        return INDIVISIBLE("expert_hidden", model->expert_hidden, "etp", config->etp);
    case OST_VIOLATION_FOLDING:
        return REFUSE("dp x cp x mp (%d x %d x %d) is not divisible by ep x etp (%d x %d)", dp, cp,
                      mp, config->ep, config->etp);
    case OST_VIOLATION_MICRO_BATCH:
        return REFUSE("global_batch (%d) is not divisible by dp x micro_batch (%d x %d)",
                      problem->global_batch, dp, config->micro_batch);
    case OST_VIOLATION_SEQUENCE:
        if (cp > 1)
            return REFUSE(
                "for sequence_parallel, seq_len (%d) is not divisible by cp x mp (%d x %d)",
                model->seq_len, cp, mp);
        return INDIVISIBLE("for sequence_parallel, seq_len", model->seq_len, "mp", mp);
    case OST_VIOLATION_NO_PIPELINE:
        return REFUSE("interleave (%d) needs a pipeline, but pp is 1", config->interleave);
    case OST_VIOLATION_CHUNKS:
        return REFUSE("layers (%d) cannot be divided among pp x interleave (%d x %d) chunks",
                      model->layers, pp, config->interleave);
    case OST_VIOLATION_SHARDING:
        if (cp > 1)
            return REFUSE("dp x cp (%d x %d) is not divisible by sharding (%d)", dp, cp,
                          config->sharding);
        return INDIVISIBLE("dp", dp, "sharding", config->sharding);
    case OST_VIOLATION_SHARDED_PIPELINE:
        return REFUSE("sharding_stage %d cannot be combined with a pipeline, but pp is %d",
                      config->sharding_stage, pp);
    case OST_VIOLATION_EXPERT_ORDER:
        return REFUSE("experts are folded over a stage's ranks, so order must begin with pp");
    case OST_VIOLATION_FRAMEWORK:
        return REFUSE("%s", ost_framework_objection(problem, config));
    }
    return OST_OK;
}

ost_status ost_config_check(const ost_problem *problem, const ost_config *config, ost_error *error)
{
    ost_violation violation = ost_config_degrees_violation(problem, config);
    if (!violation)
        violation = ost_config_experts_violation(problem, config);
    if (!violation)
        violation = ost_config_batch_violation(problem, config);
    if (!violation)
        violation = ost_config_interleave_violation(problem, config);
    if (!violation)
        violation = ost_config_sharding_violation(config);
    if (!violation)
        violation = ost_config_order_violation(problem, config);
    return ost_config_refuse(problem, config, violation, error);
}
