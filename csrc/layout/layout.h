/* A grid of named axes with one global rank in each cell. Arithmetic only.
 *
 * Cells are numbered in row-major order: the last axis varies fastest. While the ranks can be
 * written as strides, a layout owns no memory and each call costs O(axes) unless it lists ranks.
 * Otherwise they are kept as a list, and finding a rank costs O(log size).
 *
 * A layout never changes once made. Axis names are borrowed, and must outlive it. */
#ifndef OST_LAYOUT_LAYOUT_H
#define OST_LAYOUT_LAYOUT_H

#include <stdbool.h>

#include "layout/ranks.h"

enum { OST_DEGREE_INFERRED = -1 };

typedef struct {
    const char *name;
    int32_t degree;
} ost_axis;

/* Axes to make a layout of. */
typedef struct {
    int32_t count;
    ost_axis axes[OST_MAX_AXES];
} ost_grid_shape;

/* Some of a layout's axes, by index, each at most once. The last varies fastest. */
typedef struct {
    int32_t count;
    int32_t index[OST_MAX_AXES];
} ost_axes;

typedef struct {
    ost_grid_shape shape;
    ost_ranks cells; /* the rank in each cell; if strided, in the fewest strides */
    /* What each cell holds: its rank, or its place in cells.list. No stride spans two axes, and
     * those of axis k are grid.strides[bounds[k]] up to grid.strides[bounds[k + 1]]. */
    ost_ranks grid;
    int32_t bounds[OST_MAX_AXES + 1];
    uint64_t *by_rank; /* for a list: rank << 32 | cell, sorted */
} ost_layout;

/* Making and comparing (layout.c) */

OST_CHECKED ost_status ost_grid_shape_add(ost_grid_shape *shape, ost_axis axis, ost_error *error);
/* Checks the degrees and replaces an inferred one, so that they multiply to `*size`. If `*size` is
 * negative it is set to their product instead. `whole` is what has that size, for messages. */
OST_CHECKED ost_status ost_grid_shape_fit(ost_grid_shape *shape, int32_t *size, const char *whole,
                                          ost_error *error);

/* Takes over `ranks`, even on failure. Its strides need not nest. NULL stands for 0, 1, 2... */
OST_CHECKED ost_status ost_layout_init(ost_layout *layout, const ost_grid_shape *shape,
                                       ost_ranks *ranks, ost_error *error);
void ost_layout_free(ost_layout *layout);

/* These depend on names, degrees and ranks alone, not on how the layout was made. */
bool ost_layout_equal(const ost_layout *a, const ost_layout *b);
uint64_t ost_layout_hash(const ost_layout *layout);
/* Whether two sets have the same members in the same order; O(axes) if both are strided. */
bool ost_ranks_equal(const ost_ranks *a, const ost_ranks *b);

/* Appends "dp=2, mp=4". */
void ost_grid_shape_describe(const ost_grid_shape *shape, char *text, size_t capacity);

/* One rank (layout.c) */

/* The cell that holds `rank`, or -1. */
int32_t ost_layout_find(const ost_layout *layout, int64_t rank);
/* The same, with an error in place of -1. */
OST_CHECKED ost_status ost_layout_locate(const ost_layout *layout, int64_t rank, int32_t *cell,
                                         ost_error *error);
int32_t ost_layout_highest_rank(const ost_layout *layout);
void ost_layout_coords(const ost_layout *layout, int32_t cell, int32_t coords[OST_MAX_AXES]);
int32_t ost_layout_cell(const ost_layout *layout, const int32_t coords[OST_MAX_AXES]);

/* Distinct for distinct coordinates along `axes`. It depends on those coordinates, on the names
 * and degrees of `axes` and on `base`, and on nothing else. Its values never change. */
uint32_t ost_layout_seed(const ost_layout *layout, uint64_t base, int32_t cell,
                         const ost_axes *axes);

/* Rows (layout_rows.c). A row along some axes is the ranks that differ only on those axes. */

bool ost_axes_has(const ost_axes *axes, int32_t axis);
/* The axes that are not in `axes`, in the layout's order. */
ost_axes ost_layout_other_axes(const ost_layout *layout, const ost_axes *axes);
int32_t ost_layout_row_size(const ost_layout *layout, const ost_axes *axes);

/* The row that passes through `cell`. The caller frees it. */
OST_CHECKED ost_status ost_layout_row_through(const ost_layout *layout, const ost_axes *axes,
                                              int32_t cell, ost_ranks *row, ost_error *error);
/* The first cell of row `number`. Rows are numbered in row-major order of the other axes. */
int32_t ost_layout_row_start(const ost_layout *layout, const ost_axes *axes, int32_t number);
/* The number of the row that passes through `cell`. */
int32_t ost_layout_row_number(const ost_layout *layout, const ost_axes *axes, int32_t cell);
/* All rows, end to end. The caller frees the result. */
OST_CHECKED ost_status ost_layout_rows(const ost_layout *layout, const ost_axes *axes,
                                       ost_ranks *rows, ost_error *error);
/* The same, written to `out`, which has room for every rank. */
void ost_layout_write_rows(const ost_layout *layout, const ost_axes *axes, int64_t *out);

/* OST_ERR_STRATEGY unless both have the same rows. Members count in order; rows in any order. */
OST_CHECKED ost_status ost_layout_require_same_rows(const ost_layout *a, const ost_axes *a_axes,
                                                    const ost_layout *b, const ost_axes *b_axes,
                                                    ost_error *error);

/* Rows on hosts (layout_hosts.c). Rank r is on host r / per_host. These calls list ranks. */

typedef struct {
    int32_t fewest_hosts, most_hosts; /* that one row is on */
    int32_t crossing;                 /* how many rows are on more than one host */
    int32_t crossing_rank;            /* the first member of the first such row, or -1 */
    int32_t stride;                   /* from each member to the next; 0 unless all agree */
} ost_row_locality;

OST_CHECKED ost_status ost_layout_locality(const ost_layout *layout, const ost_axes *axes,
                                           int32_t per_host, ost_row_locality *locality,
                                           ost_error *error);
/* Cuts each host into parts of `per_part` ranks, of which its last may be short, and numbers them
 * all from 0. Lists in ascending order the parts that hold a member of `ranks`; with `per_part`
 * equal to `per_host`, those are the hosts. The caller frees `parts`. */
OST_CHECKED ost_status ost_ranks_host_parts(const ost_ranks *ranks, int32_t per_host,
                                            int32_t per_part, ost_ranks *parts, ost_error *error);

/* New layouts from old (layout_derive.c). The result borrows its names from the arguments. */

/* What to keep of one axis. Zeroed, it keeps everything. */
typedef struct {
    int32_t *indices; /* distinct and in range */
    int32_t count;
    bool drops_axis; /* then count is 1 */
} ost_pick;

OST_CHECKED ost_status ost_layout_select(ost_layout *result, const ost_layout *layout,
                                         const ost_pick picks[OST_MAX_AXES], ost_error *error);
OST_CHECKED ost_status ost_layout_fuse(ost_layout *result, const ost_layout *layout,
                                       const char *name, const ost_axes *axes, ost_error *error);
OST_CHECKED ost_status ost_layout_split(ost_layout *result, const ost_layout *layout, int32_t axis,
                                        const ost_grid_shape *parts, ost_error *error);
/* `hosts` has one entry per cell, each below `host_count`. For every k, as many rows along the
 * last k axes as is possible end up on one host. */
OST_CHECKED ost_status ost_layout_place(ost_layout *result, const ost_layout *layout,
                                        const int32_t *hosts, int32_t host_count, ost_error *error);

#endif
