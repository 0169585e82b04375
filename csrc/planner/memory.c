/* Counts the bytes of weights, gradients, optimizer state and activations. */
#include "planner/memory.h"

/* How many micro-batches have gone forward through a stage's layers, and not yet back. */
static double in_flight(const ost_problem *problem, const ost_config *config, int32_t stage)
{
    const double later = config->pp - 1 - stage, chunks = config->interleave;
    const double ahead =
        config->interleave == 1 ? later + 1 : (2 * later + (chunks - 1) * config->pp + 1) / chunks;
    const double all = ost_config_micro_batches(problem, config);
    return ahead < all ? ahead : all;
}

static double share(const ost_config *config, int32_t sharding_stage, double bytes)
{
    return ost_config_shards(config, sharding_stage) ? bytes / config->sharding : bytes;
}

/* The bytes that are gathered unsharded for a while: the embedding and head, the layer in use, and
 * the next layer. */
static double unsharded_bytes(const ost_config *config, double ends, double layer)
{
    const double weights = ost_config_shards(config, OST_SHARD_WEIGHTS) ? ends + 2 * layer : 0;
    const double largest = ends > layer ? ends : layer;
    const double gradients = ost_config_shards(config, OST_SHARD_GRADIENTS) ? largest : 0;
    return OST_WEIGHT_BYTES * weights + OST_GRADIENT_BYTES * gradients;
}

ost_memory ost_memory_of_stage(const ost_problem *problem, const ost_config *config,
                               const ost_compute_cost *compute, int32_t stage, int32_t layers)
{
    const bool is_last = stage == config->pp - 1;
    const double ends =
        (stage == 0 ? compute->embedding.parameters : 0) + (is_last ? compute->head.parameters : 0);
    const double parameters = ends + layers * compute->layer.parameters;
    /* The logits are gone before a layer is recomputed. */
    const double layer = compute->layer.temporary_bytes, head = compute->head.temporary_bytes;
    return (ost_memory){
        .weights = share(config, OST_SHARD_WEIGHTS, OST_WEIGHT_BYTES * parameters),
        .gradients = share(config, OST_SHARD_GRADIENTS, OST_GRADIENT_BYTES * parameters),
        .optimizer = share(config, OST_SHARD_OPTIMIZER, OST_OPTIMIZER_BYTES * parameters),
        .activations = in_flight(problem, config, stage) * layers * compute->layer.activation_bytes,
        .temporary = (is_last && head > layer ? head : layer) +
                     unsharded_bytes(config, ends, compute->layer.parameters),
    };
}

static double total(ost_memory memory)
{
    double sum = 0;
#define ADD(name) sum += memory.name;
    OST_MEMORY_BREAKDOWN(ADD)
    return sum;
}

ost_linear ost_memory_by_layers(const ost_problem *problem, const ost_config *config,
                                const ost_compute_cost *compute, int32_t stage)
{
    const double base = total(ost_memory_of_stage(problem, config, compute, stage, 0));
    return (ost_linear){base,
                        total(ost_memory_of_stage(problem, config, compute, stage, 1)) - base};
}
