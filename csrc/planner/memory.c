/* Counts the bytes of weights, gradients, optimizer state and activations. */
#include "planner/memory.h"

static double larger(double a, double b)
{
    return a > b ? a : b;
}

static double all_parameters(const ost_module_cost *module)
{
    return module->parameters + module->expert_parameters;
}

/* The weights, gradients and optimizer's state of a module. */
static ost_memory state_of(const ost_problem *problem, const ost_config *config,
                           const ost_module_cost *module)
{
    const double whole = all_parameters(module);
    const double shard =
        module->parameters / config->sharding +
        (module->expert_parameters ? module->expert_parameters / ost_config_expert_sharding(config)
                                   : 0);
    /* Two 8-bit copies, one transposed, replace the 16-bit weight where shards are gathered. */
    const double copies = problem->precision == OST_PRECISION_FP8 && config->sharding == 1 ? 2 : 1;
    return (ost_memory){
        .weights = copies * OST_WEIGHT_BYTES *
                   (ost_config_shards(config, OST_SHARD_WEIGHTS) ? shard : whole),
        .gradients =
            OST_GRADIENT_BYTES * (ost_config_shards(config, OST_SHARD_GRADIENTS) ? shard : whole),
        .optimizer = OST_OPTIMIZER_BYTES * shard,
    };
}

/* How many micro-batches have gone forward through a stage's layers, and not yet back. */
static double in_flight(const ost_problem *problem, const ost_config *config, int32_t stage)
{
    const ost_pipeline pipeline = ost_config_pipeline(problem, config);
    return (double)ost_pipeline_held(&pipeline, stage) / config->interleave;
}

static double temporary_bytes(const ost_problem *problem, const ost_config *config,
                              const ost_compute_cost *compute, int32_t stage)
{
    const bool is_last = stage == config->pp - 1;
    const double head = is_last ? all_parameters(&compute->head) : 0;
    const double ends = head + (stage == 0 ? compute->embedding.parameters : 0);
    const double layer = larger(all_parameters(&compute->layer), compute->dense.parameters);
    /* The logits are gone before a layer is recomputed. */
    double bytes = larger(larger(compute->layer.temporary_bytes, compute->dense.temporary_bytes),
                          is_last ? compute->head.temporary_bytes : 0);
    /* Sharding gathers the embedding and head, the layer in use and the next one. */
    if (ost_config_shards(config, OST_SHARD_WEIGHTS))
        bytes += OST_WEIGHT_BYTES * (ends + 2 * layer);
    if (ost_config_shards(config, OST_SHARD_GRADIENTS))
        return bytes + OST_GRADIENT_BYTES * larger(ends, layer);
    /* Fused accumulation hands autograd a 16-bit placeholder for each shape of matrix. */
    const double shapes = larger(compute->layer.parameters, compute->dense.parameters) +
                          (is_last ? compute->embedding.parameters : 0);
    return bytes + (problem->fused ? OST_WEIGHT_BYTES * shapes : 0);
}

ost_memory ost_memory_of_stage(const ost_problem *problem, const ost_config *config,
                               const ost_compute_cost *compute, const ost_stage *stage)
{
    ost_module_cost sum = {0};
    ost_module_add(&sum, &compute->embedding, stage->index == 0);
    ost_module_add(&sum, &compute->dense, stage->dense);
    ost_module_add(&sum, &compute->layer, stage->layers - stage->dense);
    ost_module_add(&sum, &compute->head, stage->index == config->pp - 1);
    ost_memory memory = state_of(problem, config, &sum);
    memory.activations = in_flight(problem, config, stage->index) * sum.activation_bytes;
    memory.temporary = temporary_bytes(problem, config, compute, stage->index);
    return memory;
}

static double total(ost_memory memory)
{
    double sum = 0;
#define ADD(name) sum += memory.name;
    OST_MEMORY_BREAKDOWN(ADD)
    return sum;
}

void ost_memory_by_layers(const ost_problem *problem, const ost_config *config,
                          const ost_compute_cost *compute, int32_t first, int32_t count,
                          ost_linear *lines)
{
    const double layer = total(state_of(problem, config, &compute->layer));
    const double dense = total(state_of(problem, config, &compute->dense));
    for (int32_t k = 0; k < count; k++) {
        const ost_stage empty = {.index = first + k};
        const bool is_end = empty.index == 0 || empty.index == config->pp - 1;
        const double held = in_flight(problem, config, empty.index);
        const double per_layer = layer + held * compute->layer.activation_bytes;
        lines[k] = (ost_linear){
            .base = is_end ? total(ost_memory_of_stage(problem, config, compute, &empty))
                           : temporary_bytes(problem, config, compute, empty.index),
            .per_layer = per_layer,
            .per_dense = dense + held * compute->dense.activation_bytes - per_layer,
        };
    }
}
