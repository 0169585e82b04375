/* The rules of each framework's own argument checks. */
#include "planner/framework.h"

/* Whether the ranks lie as they do in the order pp, dp, mp. An axis of degree 1 can be anywhere. */
static bool has_usual_order(const ost_config *config)
{
    ost_plan_axis previous = OST_PP;
    for (int32_t k = 0; k < OST_PLAN_AXES; k++) {
        const ost_plan_axis axis = ost_plan_orders[config->order][k];
        if (ost_config_degree(config, axis) == 1)
            continue;
        if (axis < previous)
            return false;
        previous = axis;
    }
    return true;
}

static bool has_whole_groups(const ost_problem *problem, const ost_config *config)
{
    return config->interleave == 1 || ost_config_micro_batches(problem, config) % config->pp == 0;
}

static bool experts_have_as_many_copies(const ost_problem *problem, const ost_config *config)
{
    const int32_t copies = ost_config_replicas(config) / config->sharding;
    return !problem->model.experts || ost_config_expert_replicas(config) % copies == 0;
}

static const char *megatron_objection(const ost_problem *problem, const ost_config *config)
{
    if (!has_usual_order(config))
        return "Megatron needs the order pp, dp, mp";
    if (!has_whole_groups(problem, config))
        return "Megatron interleaves only if the number of micro-batches is divisible by pp";
    if (config->interleave > 1 && config->pp == 2 && !problem->overlap)
        return "Megatron interleaves two stages only with overlap";
    if (problem->model.experts && config->mp > 1 && !config->sequence_parallel)
        return "Megatron needs sequence_parallel for experts with mp above 1";
    if (problem->model.biases && config->etp > 1)
        return "Megatron needs etp to be 1 for experts with biases";
    if (config->sharding > 1 && !experts_have_as_many_copies(problem, config))
        return "Megatron needs sharding x mp to be divisible by ep x etp";
    if (ost_config_shards(config, OST_SHARD_GRADIENTS) &&
        config->sharding != ost_config_replicas(config))
        return "Megatron's flags give sharding_stage 2 and 3 only over all of dp x cp";
    return NULL;
}

static const char *torchtitan_objection(const ost_problem *problem, const ost_config *config)
{
    if (!has_usual_order(config))
        return "torchtitan needs the order pp, dp, mp";
    if (!has_whole_groups(problem, config))
        return "torchtitan interleaves only if the number of micro-batches is divisible by pp";
    if (ost_config_micro_batches(problem, config) < config->pp)
        return "torchtitan needs at least pp micro-batches";
    if (!problem->gradient_fp32_sync)
        return "torchtitan needs gradient_fp32_sync";
    if (!problem->model.flash_attention)
        return "torchtitan needs flash_attention";
    if (problem->model.mtp_layers && config->pp > 1)
        return "torchtitan's flags cannot place mtp_layers in a pipeline";
    if (problem->model.tied_embeddings && config->pp > 1)
        return "torchtitan cannot have tied_embeddings in a pipeline";
    if (config->sequence_parallel && config->cp > 1 &&
        problem->model.seq_len % (2 * config->cp * config->mp))
        return "for sequence_parallel, torchtitan needs seq_len to be divisible by 2 x cp x mp";
    if (config->recompute == OST_RECOMPUTE_SELECTIVE)
        return "torchtitan's selective recomputation is another than the planner's";
    if (problem->model.experts && (config->etp > 1 || config->ep < config->mp))
        return "torchtitan needs etp to be 1, and ep at least mp";
    if (config->sharding % config->cp)
        return "torchtitan needs sharding to be divisible by cp";
    if (!experts_have_as_many_copies(problem, config))
        return "torchtitan needs sharding x mp to be divisible by ep";
    /* Under a pipeline FSDP keeps weights and gradients whole through a step, as stage 1 does. */
    if (config->pp == 1 && config->sharding > 1 && config->sharding_stage != OST_SHARD_WEIGHTS)
        return "without a pipeline, torchtitan needs sharding_stage 3";
    return NULL;
}

const char *ost_framework_objection(const ost_problem *problem, const ost_config *config)
{
    return problem->framework == OST_FRAMEWORK_MEGATRON     ? megatron_objection(problem, config)
           : problem->framework == OST_FRAMEWORK_TORCHTITAN ? torchtitan_objection(problem, config)
                                                            : NULL;
}
