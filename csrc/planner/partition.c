/* Finds the partition of layers whose costliest stage is cheapest. */
#include "planner/partition.h"

int32_t ost_linear_max_layers(ost_linear line, double limit, int32_t most)
{
    /* The division may round either way, so start above it and let the function itself decide. */
    const double above = (limit - line.base) / line.per_layer + 1;
    int32_t layers = above >= most ? most : above > 0 ? (int32_t)above : 0;
    while (layers > 0 && ost_linear_at(line, layers) > limit)
        layers--;
    return layers;
}

static double cost_on_line(const void *lines, int32_t stage, int32_t before, int32_t layers)
{
    (void)before;
    return ost_linear_at(((const ost_linear *)lines)[stage], layers);
}

ost_stage_cost ost_stage_cost_by_lines(const ost_linear *lines)
{
    return (ost_stage_cost){cost_on_line, lines};
}

void ost_partition_evenly(ost_partition *partition, int32_t layers, int32_t stages)
{
    partition->stages = stages;
    for (int32_t stage = 0; stage < stages; stage++) {
        const int32_t later = stages - 1 - stage;
        partition->layers[stage] = layers / stages + (later > 0 && later <= layers % stages);
    }
}

double ost_partition_cost(const ost_partition *partition, ost_stage_cost cost, int32_t *worst)
{
    double highest = -1;
    for (int32_t stage = 0, before = 0; stage < partition->stages;
         before += partition->layers[stage++]) {
        const double its = cost.of(cost.context, stage, before, partition->layers[stage]);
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

static int32_t smaller(int32_t a, int32_t b)
{
    return a < b ? a : b;
}

static int32_t larger(int32_t a, int32_t b)
{
    return a > b ? a : b;
}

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
            const double own = cost.of(cost.context, stage, before, layers);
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

/* Dynamic programming: layers are alike, so all that matters of earlier stages is their sum. */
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
    partition->stages = stages;
    for (int32_t stage = stages, held = layers; stage > 0;) {
        stage--;
        partition->layers[stage] = partitioner->table[stage][held];
        held -= partition->layers[stage];
    }
    return rows[stages % 2].best[layers].cost;
}
