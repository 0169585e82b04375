#include "record/fingerprint.h"

#include <stdio.h>

#include "base/hash.h"

static uint64_t hash_name(ost_axis axis)
{
    return ost_hash_bytes(axis.name, strlen(axis.name));
}

uint64_t ost_fingerprint_hash(const ost_layout *layout)
{
    uint64_t hash = ost_ranks_hash(&layout->cells);
    for (int32_t k = 0; k < layout->shape.count; k++) {
        const ost_axis axis = layout->shape.axes[k];
        if (axis.degree > 1)
            hash = ost_hash_add(ost_hash_add(hash, hash_name(axis)), (uint64_t)axis.degree);
    }
    return hash | 1U;
}

int32_t ost_fingerprint_count(const ost_record *record)
{
    const int32_t fingerprint_count = record->fingerprint_count;
    return fingerprint_count < OST_FINGERPRINTS ? fingerprint_count : OST_FINGERPRINTS;
}

const ost_fingerprint *ost_fingerprint_find(const ost_record *record, uint64_t hash)
{
    for (int32_t i = ost_fingerprint_count(record); i-- > 0;)
        if (record->fingerprints[i].hash == hash)
            return &record->fingerprints[i];
    return NULL;
}

static uint64_t hash_in_any_order(const ost_ranks *ranks)
{
    ost_ranks sorted;
    if (ost_ranks_copy(&sorted, ranks, &(ost_error){0}) != OST_OK)
        return ost_ranks_hash(ranks);
    ost_ranks_sort(&sorted);
    const uint64_t hash = ost_ranks_hash(&sorted);
    ost_ranks_free(&sorted);
    return hash;
}

static ost_fingerprint describe(const ost_layout *layout, uint64_t hash)
{
    const ost_ranks *cells = &layout->cells, in_order = ost_ranks_range(0, cells->size);
    ost_fingerprint made = {.hash = hash, .span = hash_in_any_order(cells)};
    for (int32_t k = 0; k < layout->shape.count; k++)
        made.names += hash_name(layout->shape.axes[k]);
    ost_grid_shape_describe(&layout->shape, made.text, sizeof made.text);
    if (!ost_ranks_equal(cells, &in_order)) {
        ost_text_append(made.text, sizeof made.text, " over ranks ");
        ost_ranks_describe(cells, made.text, sizeof made.text);
    }
    return made;
}

void ost_fingerprint_record(ost_record *record, int32_t rank, const ost_layout *layout,
                            uint64_t hash)
{
    if (record->place.value.fingerprint.hash == hash)
        return;
    ost_strategy_position place = {.fingerprint = describe(layout, hash),
                                   .own_cell = ost_layout_find(layout, rank),
                                   .axis_count = layout->shape.count};
    for (int32_t k = 0; k < place.axis_count; k++) {
        place.degrees[k] = layout->shape.axes[k].degree;
        snprintf(place.names[k], sizeof place.names[k], "%s", layout->shape.axes[k].name);
    }
    if (!layout->cells.list)
        place.cells = layout->cells;
    ost_seqlock_write(&record->place, &place);
    if (ost_fingerprint_find(record, hash) || record->fingerprint_count > OST_FINGERPRINTS)
        return;
    if (record->fingerprint_count < OST_FINGERPRINTS)
        record->fingerprints[record->fingerprint_count] = place.fingerprint;
    record->fingerprint_count++;
}

bool ost_fingerprint_describe_rank(const ost_record *record, int32_t rank, char *text,
                                   size_t capacity)
{
    ost_identity owner;
    ost_strategy_position place;
    if (!ost_seqlock_read(&record->identity, &owner) || !ost_seqlock_read(&record->place, &place))
        return false;
    int32_t cell = owner.rank == rank     ? place.own_cell
                   : place.cells.size > 0 ? ost_ranks_find(&place.cells, rank)
                                          : -1;
    if (cell < 0)
        return false;
    int32_t coords[OST_MAX_AXES];
    for (int32_t k = place.axis_count - 1; k >= 0; cell /= place.degrees[k--])
        coords[k] = cell % place.degrees[k];
    bool has_any = false;
    for (int32_t k = 0; k < place.axis_count; k++) {
        if (place.degrees[k] == 1)
            continue;
        ost_text_append(text, capacity, "%s%s=%d", has_any ? ", " : "", place.names[k], coords[k]);
        has_any = true;
    }
    return has_any;
}
