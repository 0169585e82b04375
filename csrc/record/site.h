/* Call sites: the lines of the user's program from which a call was made. */
#ifndef OST_RECORD_SITE_H
#define OST_RECORD_SITE_H

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

enum { OST_LINES = 2048, OST_PATHS_BYTES = 32 << 10, OST_SITE_TEXT_BYTES = 320 };

/* A table of source lines that only grows. One thread at a time adds to it, and any thread or
 * process may read it meanwhile. It holds no pointers, and zeroed it is empty. */
typedef struct {
    _Atomic uint32_t count;
    uint32_t paths_used;
    struct {
        uint32_t number;
        uint32_t path; /* an offset into `paths` */
        uint32_t hash; /* of the number and the file's name, without its folder */
    } lines[OST_LINES];
    char paths[OST_PATHS_BYTES];
} ost_lines;

/* The line's id, which counts from 1; or 0 if the table is full. */
uint16_t ost_lines_add(ost_lines *table, const char *path, uint32_t number);

/* Adds to `copy` the lines that `table` has gained since the last such call. */
void ost_lines_update(ost_lines *copy, const ost_lines *table);

/* Four ids of lines, each 0 if there is no such line. The first three are the user's line and the
 * user's lines that called it. The last is the line of an installed library that made the call on
 * the user's behalf. */
typedef uint64_t ost_site;

enum { OST_SITE_USER_LINES = 3, OST_SITE_LIBRARY = 3, OST_SITE_LINES = 4, OST_LINE_ID_BITS = 16 };

/* The number of one of the site's lines, and its `path`; or 0 if the site has no such line. */
uint32_t ost_site_line(const ost_lines *table, ost_site site, unsigned which, const char **path);

/* Equal on ranks that are at the same lines, wherever their files lie. 0 for an unknown site. */
uint64_t ost_site_hash(const ost_lines *table, ost_site site);

/* Appends `before` and then, for instance, "train.py:12" or "utils.py:5 (from train.py:14)".
 * Appends nothing for an unknown site. */
void ost_site_describe(const ost_lines *table, ost_site site, const char *before, char *text,
                       size_t capacity);

/* Appends "train.py:12". */
void ost_line_describe(const char *path, uint32_t number, char *text, size_t capacity);

#endif
