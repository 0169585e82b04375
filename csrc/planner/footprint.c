#include "planner/footprint.h"

/* How many micro-batches have gone forward through a stage's layers, and not yet back. */
static double in_flight(const ost_problem *problem, const ost_choice *choice, int32_t stage)
{
    const double later = choice->pp - 1 - stage, chunks = choice->interleave;
    const double ahead =
        choice->interleave == 1 ? later + 1 : (2 * later + (chunks - 1) * choice->pp + 1) / chunks;
    const double all = ost_choice_micro_batches(problem, choice);
    return ahead < all ? ahead : all;
}

static double share(const ost_choice *choice, int32_t sharding_stage, double bytes)
{
    return ost_choice_shards(choice, sharding_stage) ? bytes / choice->sharding : bytes;
}

/* What sharding makes whole for a while: the ends of the model, the layer in use, and the next. */
static double unsharded_bytes(const ost_choice *choice, double ends, double layer)
{
    const double weights = ost_choice_shards(choice, OST_SHARD_WEIGHTS) ? ends + 2 * layer : 0;
    const double largest = ends > layer ? ends : layer;
    const double gradients = ost_choice_shards(choice, OST_SHARD_GRADIENTS) ? largest : 0;
    return OST_WEIGHT_BYTES * weights + OST_GRADIENT_BYTES * gradients;
}

ost_memory ost_footprint_uses(const ost_problem *problem, const ost_choice *choice,
                              const ost_work *work, int32_t stage, int32_t layers)
{
    const bool is_last = stage == choice->pp - 1;
    const double ends =
        (stage == 0 ? work->embedding.parameters : 0) + (is_last ? work->head.parameters : 0);
    const double parameters = ends + layers * work->layer.parameters;
    /* The logits are gone before a layer is recomputed. */
    const double layer = work->layer.temporary_bytes, head = work->head.temporary_bytes;
    return (ost_memory){
        .weights = share(choice, OST_SHARD_WEIGHTS, OST_WEIGHT_BYTES * parameters),
        .gradients = share(choice, OST_SHARD_GRADIENTS, OST_GRADIENT_BYTES * parameters),
        .optimizer = share(choice, OST_SHARD_OPTIMIZER, OST_OPTIMIZER_BYTES * parameters),
        .activations = in_flight(problem, choice, stage) * layers * work->layer.kept_bytes,
        .temporary = (is_last && head > layer ? head : layer) +
                     unsharded_bytes(choice, ends, work->layer.parameters),
    };
}

static double total(ost_memory memory)
{
    double sum = 0;
#define ADD(name) sum += memory.name;
    OST_MEMORY_USES(ADD)
    return sum;
}

ost_order_queue ost_footprint_line(const ost_problem *problem, const ost_choice *choice,
                                   const ost_work *work, int32_t stage)
{
    const double base = total(ost_footprint_uses(problem, choice, work, stage, 0));
    return (ost_order_queue){base,
                             total(ost_footprint_uses(problem, choice, work, stage, 1)) - base};
}
