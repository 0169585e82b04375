#include <stdlib.h>

#include "layout/layout.h"

static int compare_values(const void *left, const void *right)
{
    const int32_t a = *(const int32_t *)left, b = *(const int32_t *)right;
    return (a > b) - (a < b);
}

/* Sorts, drops repeats and returns how many values are left. There is at least one. */
static int32_t keep_distinct(int32_t *values, int32_t count)
{
    bool ascending = true;
    for (int32_t i = 1; ascending && i < count; i++)
        ascending = values[i - 1] <= values[i];
    if (!ascending)
        qsort(values, (size_t)count, sizeof *values, compare_values);
    int32_t kept = 1;
    for (int32_t i = 1; i < count; i++)
        if (values[i] != values[kept - 1])
            values[kept++] = values[i];
    return kept;
}

/* `hosts` is scratch space for one row. */
static void add_row(ost_row_locality *locality, const int64_t *row, int32_t size, int32_t per_host,
                    int32_t *hosts)
{
    for (int32_t i = 0; i < size; i++) {
        hosts[i] = (int32_t)row[i] / per_host;
        if (i > 0 && row[i] - row[i - 1] != locality->stride)
            locality->stride = 0;
    }
    const int32_t count = keep_distinct(hosts, size);
    if (count < locality->fewest_hosts)
        locality->fewest_hosts = count;
    if (count > locality->most_hosts)
        locality->most_hosts = count;
    if (count > 1 && locality->crossing++ == 0)
        locality->crossing_rank = (int32_t)row[0];
}

ost_status ost_layout_locality(const ost_layout *layout, const ost_axes *axes, int32_t per_host,
                               ost_row_locality *locality, ost_error *error)
{
    const int32_t size = ost_layout_row_size(layout, axes);
    int64_t *rows = malloc((size_t)layout->cells.size * sizeof *rows);
    int32_t *hosts = malloc((size_t)size * sizeof *hosts);
    const bool has_room = rows && hosts;
    if (has_room) {
        ost_layout_write_rows(layout, axes, rows);
        *locality = (ost_row_locality){.fewest_hosts = size,
                                       .crossing_rank = -1,
                                       .stride = size > 1 ? (int32_t)(rows[1] - rows[0]) : 0};
        for (int32_t start = 0; start < layout->cells.size; start += size)
            add_row(locality, rows + start, size, per_host, hosts);
    }
    free(rows);
    free(hosts);
    return has_room ? OST_OK : ost_fail_memory(error);
}

ost_status ost_ranks_host_parts(const ost_ranks *ranks, int32_t per_host, int32_t per_part,
                                ost_ranks *parts, ost_error *error)
{
    int32_t *list = malloc((size_t)ranks->size * sizeof *list);
    if (!list)
        return ost_fail_memory(error);
    const int32_t parts_per_host = (per_host - 1) / per_part + 1;
    for (int32_t i = 0; i < ranks->size; i++) {
        const int32_t rank = ost_ranks_at(ranks, i);
        list[i] = rank / per_host * parts_per_host + rank % per_host / per_part;
    }
    *parts = ost_ranks_adopt(list, keep_distinct(list, ranks->size));
    return OST_OK;
}
