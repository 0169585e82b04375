/* Tries the few partitions of interleaved stages one by one, and the others by dynamic
 * programming. */
#include "planner/cuts.h"

static void offer(ost_cutter *cutter, bool fits, double cost)
{
    ost_tuned *best = cutter->best;
    if (fits == best->fits ? cost >= best->cost : best->fits || isinf(cost))
        return;
    best->config = *cutter->config;
    best->fits = fits;
    best->cost = cost;
    best->partition.stages = cutter->partition.stages;
    for (int32_t stage = 0; stage < cutter->partition.stages; stage++)
        best->partition.layers[stage] = cutter->partition.layers[stage];
}

/* The smallest equal chunks that hold the model, and the layers for which they have room left. */
typedef struct {
    int32_t chunk, spare;
} equal_chunks;

static equal_chunks equal_chunks_of(int32_t layers, int32_t count)
{
    const int32_t chunk = (layers + count - 1) / count;
    return (equal_chunks){chunk, chunk * count - layers};
}

bool ost_cutter_tries(const ost_cutter *cutter, int32_t stages, int32_t chunks)
{
    const equal_chunks equal = equal_chunks_of(cutter->problem->model.layers, stages * chunks);
    return equal.spare < stages || (cutter->allows_uneven && equal.spare <= 2 * equal.chunk);
}

static void offer_partition(ost_cutter *cutter, ost_stage_cost cost, bool fits)
{
    offer(cutter, fits, ost_partition_cost(&cutter->partition, cost, NULL));
}

static void offer_even_and_interleaved(ost_cutter *cutter, ost_stage_cost cost, bool fits)
{
    ost_partition *partition = &cutter->partition;
    const int32_t layers = cutter->problem->model.layers;
    const int32_t stages = partition->stages, chunks = partition->chunks;
    const equal_chunks equal = equal_chunks_of(layers, stages * chunks);
    if (equal.spare < stages || cutter->has_fixed_interleave) {
        ost_partition_evenly(partition, layers);
        offer_partition(cutter, cost, fits);
    }
    if (chunks == 1 || !cutter->allows_uneven || !equal.spare)
        return;
    for (int32_t first = 0; first <= equal.chunk && first <= equal.spare; first++) {
        const int32_t last = equal.spare - first;
        if (last > equal.chunk)
            continue;
        for (int32_t stage = 0; stage < stages; stage++)
            partition->layers[stage] =
                equal.chunk * chunks - (stage == 0 ? first : 0) - (stage == stages - 1 ? last : 0);
        offer_partition(cutter, cost, fits);
    }
}

static bool tries_every_partition(const ost_cutter *cutter)
{
    return cutter->allows_uneven && cutter->config->interleave == 1 && cutter->config->pp > 1;
}

/* With one chunk, each earlier stage has taken at least one of the dense layers. */
static int32_t most_dense(const ost_cutter *cutter, int32_t stage)
{
    const int32_t left =
        cutter->problem->model.dense_layers - (cutter->config->interleave == 1 ? stage : 0);
    return left > 0 ? left : 0;
}

static void limit_stages_to(ost_cutter *cutter, double bytes)
{
    ost_partitioner *partitioner = &cutter->partitioner;
    for (int32_t stage = 0; stage < partitioner->stages; stage++)
        partitioner->most[stage] = ost_linear_max_layers(
            cutter->bytes[stage], bytes, partitioner->layers, most_dense(cutter, stage));
}

static void offer_best_partition(ost_cutter *cutter, ost_stage_cost cost, bool fits)
{
    const double bound = cutter->best->fits == fits ? cutter->best->cost : INFINITY;
    const double found =
        ost_partitioner_find(&cutter->partitioner, cost, bound, &cutter->partition);
    if (found < bound)
        offer(cutter, fits, found);
}

bool ost_cutter_measure(ost_cutter *cutter, const ost_compute_cost *compute)
{
    const ost_model *model = &cutter->problem->model;
    const ost_config *config = cutter->config;
    cutter->partition.stages = cutter->partitioner.stages = config->pp;
    cutter->partition.dense_layers = cutter->partitioner.dense_layers = model->dense_layers;
    cutter->partition.chunks = config->interleave;
    cutter->partitioner.layers = model->layers;
    ost_memory_by_layers(cutter->problem, config, compute, 0, config->pp, cutter->bytes);
    limit_stages_to(cutter, cutter->limit);
    return ost_partitioner_has_room(&cutter->partitioner);
}

typedef struct {
    const ost_cutter *cutter;
    ost_stage_cost seconds;
} limited_time;

static double seconds_if_it_fits(const void *context, const ost_stage *stage)
{
    const limited_time *time = context;
    const ost_linear bytes = time->cutter->bytes[stage->index];
    return ost_linear_at(bytes, stage->layers, stage->dense) > time->cutter->limit
               ? INFINITY
               : time->seconds.of(time->seconds.context, stage);
}

void ost_cutter_offer_fastest(ost_cutter *cutter, const ost_timing *timing)
{
    const limited_time time = {cutter, ost_timing_cost(timing)};
    const ost_stage_cost cost = {seconds_if_it_fits, &time};
    offer_even_and_interleaved(cutter, cost, true);
    if (!tries_every_partition(cutter))
        return;
    limit_stages_to(cutter, cutter->limit);
    int32_t *most = cutter->partitioner.most;
    for (int32_t stage = 0; cutter->best->fits && stage < cutter->config->pp; stage++)
        most[stage] =
            ost_linear_max_layers(ost_timing_stage_bound(timing, stage), cutter->best->cost,
                                  most[stage], most_dense(cutter, stage));
    offer_best_partition(cutter, cost, true);
}

void ost_cutter_offer_smallest(ost_cutter *cutter)
{
    const ost_stage_cost cost = ost_stage_cost_by_lines(cutter->bytes);
    offer_even_and_interleaved(cutter, cost, false);
    if (!tries_every_partition(cutter))
        return;
    limit_stages_to(cutter, cutter->best->cost);
    offer_best_partition(cutter, cost, false);
}
