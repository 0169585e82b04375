/* Finds the partition of layers whose costliest stage is cheapest. */
#include "planner/partition.h"

static int32_t smaller(int32_t a, int32_t b)
{
    return a < b ? a : b;
}

static int32_t larger(int32_t a, int32_t b)
{
    return a > b ? a : b;
}

int32_t ost_linear_max_layers(ost_linear line, double limit, int32_t most, int32_t dense)
{
    /* The division may round either way, so start above it and let the function itself decide. */
    const double saved = line.per_dense < 0 ? -line.per_dense * dense : 0;
    const double above = (limit + saved - line.base) / line.per_layer + 1;
    int32_t layers = above >= most ? most : above > 0 ? (int32_t)above : 0;
    while (layers > 0 && ost_linear_least(line, layers, dense) > limit)
        layers--;
    return layers;
}

static double cost_on_line(const void *lines, const ost_stage *stage)
{
    return ost_linear_at(((const ost_linear *)lines)[stage->index], stage->layers, stage->dense);
}

ost_stage_cost ost_stage_cost_by_lines(const ost_linear *lines)
{
    return (ost_stage_cost){cost_on_line, lines};
}

void ost_partition_evenly(ost_partition *partition, int32_t layers)
{
    const int32_t stages = partition->stages;
    for (int32_t stage = 0; stage < stages; stage++) {
        const int32_t later = stages - 1 - stage;
        partition->layers[stage] = layers / stages + (later > 0 && later <= layers % stages);
    }
}

static int32_t largest_chunk(const ost_partition *partition)
{
    int32_t fullest = 0;
    for (int32_t stage = 0; stage < partition->stages; stage++)
        fullest = larger(fullest, partition->layers[stage]);
    return (fullest + partition->chunks - 1) / partition->chunks;
}

static int32_t chunk_layers(const ost_partition *partition, int32_t largest, int32_t place)
{
    const int32_t stage = place % partition->stages, is_first = stage == 0;
    int32_t chunk = place / partition->stages;
    int32_t layers = partition->layers[stage], chunks = partition->chunks;
    if (chunks > 1 && (is_first || stage == partition->stages - 1)) {
        const int32_t at_end = larger(0, layers - largest * (chunks - 1));
        if (chunk == (is_first ? 0 : chunks - 1))
            return at_end;
        layers -= at_end;
        chunks--;
        chunk -= is_first;
    }
    return layers / chunks + (chunk < layers % chunks);
}

void ost_partition_chunks(const ost_partition *partition, int32_t *layers)
{
    const int32_t largest = largest_chunk(partition);
    for (int32_t place = 0; place < partition->stages * partition->chunks; place++)
        layers[place] = chunk_layers(partition, largest, place);
}

static void add_dense_layers(const ost_partition *partition, int32_t *dense)
{
    const int32_t largest = partition->dense_layers ? largest_chunk(partition) : 0;
    for (int32_t place = 0, left = partition->dense_layers; left > 0; place++) {
        const int32_t here = smaller(left, chunk_layers(partition, largest, place));
        dense[place % partition->stages] += here;
        left -= here;
    }
}

double ost_partition_cost(const ost_partition *partition, ost_stage_cost cost, ost_stage *worst)
{
    int32_t dense[OST_PLAN_MAX_LAYERS] = {0};
    add_dense_layers(partition, dense);
    double highest = -1;
    for (ost_stage stage = {0}; stage.index < partition->stages; stage.index++) {
        stage.before += stage.layers;
        stage.dense_before += stage.dense;
        stage.layers = partition->layers[stage.index];
        stage.dense = dense[stage.index];
        const double its = cost.of(cost.context, &stage);
        if (its <= highest)
            continue;
        highest = its;
        if (worst)
            *worst = stage;
    }
    return highest;
}

/* How many layers the stages can hold together, or 0 if some stage can hold none. */
static int32_t room_of(const ost_partitioner *partitioner)
{
    int32_t room = 0;
    for (int32_t stage = 0; stage < partitioner->stages; stage++) {
        if (partitioner->most[stage] < 1)
            return 0;
        room += partitioner->most[stage];
    }
    return room;
}

bool ost_partitioner_has_room(const ost_partitioner *partitioner)
{
    return room_of(partitioner) >= partitioner->layers;
}

/* The best way found to put some number of layers in the stages so far. */
typedef struct {
    double cost;
    int32_t squares; /* of each stage's layers; among equal costs, the more even is kept */
} prefix;

/* The numbers of layers that those stages may hold. */
typedef struct {
    int32_t least, most;
    prefix best[OST_PLAN_MAX_LAYERS + 1];
} row;

/* Fills `to`, and then narrows it to where a cost is below `bound`. */
static void add_stage(ost_partitioner *partitioner, ost_stage_cost cost, double bound,
                      int32_t stage, const row *from, row *to)
{
    int32_t least = OST_PLAN_MAX_LAYERS, most = 0;
    for (int32_t held = to->least; held <= to->most; held++) {
        prefix best = {.cost = bound};
        const int32_t last = smaller(from->most, held - 1);
        for (int32_t before = larger(from->least, held - partitioner->most[stage]); before <= last;
             before++) {
            const prefix earlier = from->best[before];
            if (earlier.cost > best.cost)
                continue;
            const int32_t layers = held - before;
            const int32_t dense_before = smaller(before, partitioner->dense_layers);
            const int32_t dense = smaller(held, partitioner->dense_layers) - dense_before;
            const double own =
                cost.of(cost.context, &(ost_stage){stage, layers, dense, before, dense_before});
            const prefix next = {own > earlier.cost ? own : earlier.cost,
                                 earlier.squares + layers * layers};
            if (next.cost < best.cost || (next.cost == best.cost && next.squares < best.squares)) {
                best = next;
                partitioner->table[stage][held] = (int16_t)layers;
            }
        }
        to->best[held] = best;
        if (best.cost < bound) {
            least = smaller(least, held);
            most = held;
        }
    }
    to->least = least;
    to->most = most;
}

/* Dynamic programming: all that matters of earlier stages is how many layers they hold together. */
double ost_partitioner_find(ost_partitioner *partitioner, ost_stage_cost cost, double bound,
                            ost_partition *partition)
{
    const int32_t stages = partitioner->stages, layers = partitioner->layers;
    row rows[2];
    rows[0].least = rows[0].most = 0;
    rows[0].best[0] = (prefix){0};
    int32_t room_after = room_of(partitioner);
    if (layers < stages || room_after < layers)
        return bound;
    for (int32_t stage = 0; stage < stages; stage++) {
        const row *from = &rows[stage % 2];
        row *to = &rows[(stage + 1) % 2];
        room_after -= partitioner->most[stage];
        to->least = larger(from->least + 1, layers - room_after);
        to->most = smaller(from->most + partitioner->most[stage], layers - (stages - 1 - stage));
        add_stage(partitioner, cost, bound, stage, from, to);
        if (to->least > to->most)
            return bound;
    }
    for (int32_t stage = stages, held = layers; stage > 0;) {
        stage--;
        partition->layers[stage] = partitioner->table[stage][held];
        held -= partition->layers[stage];
    }
    return rows[stages % 2].best[layers].cost;
}
