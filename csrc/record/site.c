#include "record/site.h"

#include <stdbool.h>
#include <string.h>

#include "base/error.h"
#include "base/hash.h"

static const char *name_of(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

uint16_t ost_lines_add(ost_lines *table, const char *path, uint32_t number)
{
    uint32_t offset = 0;
    while (offset < table->paths_used && strcmp(table->paths + offset, path) != 0)
        offset += (uint32_t)strlen(table->paths + offset) + 1;
    const uint32_t count = table->count;
    for (uint32_t i = 0; i < count; i++)
        if (table->lines[i].path == offset && table->lines[i].number == number)
            return (uint16_t)(i + 1);
    const size_t bytes = offset < table->paths_used ? 0 : strlen(path) + 1;
    if (count == OST_LINES || bytes > OST_PATHS_BYTES - table->paths_used)
        return 0;
    memcpy(table->paths + offset, path, bytes);
    table->paths_used += (uint32_t)bytes;
    const char *name = name_of(path);
    table->lines[count].number = number;
    table->lines[count].path = offset;
    table->lines[count].hash = (uint32_t)ost_hash_add(ost_hash_bytes(name, strlen(name)), number);
    return (uint16_t)++table->count;
}

void ost_lines_update(ost_lines *copy, const ost_lines *table)
{
    const uint32_t known = copy->count, count = table->count, used = copy->paths_used;
    memcpy(copy->paths + used, table->paths + used, table->paths_used - used);
    memcpy(copy->lines + known, table->lines + known, (count - known) * sizeof *table->lines);
    copy->paths_used = table->paths_used;
    copy->count = count;
}

static uint32_t id_of(const ost_lines *table, ost_site site, unsigned which)
{
    const uint32_t id = (uint16_t)(site >> (which * OST_LINE_ID_BITS));
    return id <= table->count ? id : 0;
}

uint32_t ost_site_line(const ost_lines *table, ost_site site, unsigned which, const char **path)
{
    const uint32_t id = id_of(table, site, which);
    *path = id ? table->paths + table->lines[id - 1].path : "";
    return id ? table->lines[id - 1].number : 0;
}

uint64_t ost_site_hash(const ost_lines *table, ost_site site)
{
    uint64_t hash = 0;
    for (unsigned which = 0; which < OST_SITE_LINES; which++) {
        const uint32_t id = id_of(table, site, which);
        if (id)
            hash = ost_hash_add(hash, table->lines[id - 1].hash);
    }
    return hash;
}

void ost_line_describe(const char *path, uint32_t number, char *text, size_t capacity)
{
    ost_text_append(text, capacity, "%s:%u", name_of(path), number);
}

static bool describe_line(const ost_lines *table, ost_site site, unsigned which, const char *before,
                          char *text, size_t capacity)
{
    const char *path;
    const uint32_t number = ost_site_line(table, site, which, &path);
    if (number) {
        ost_text_append(text, capacity, "%s", before);
        ost_line_describe(path, number, text, capacity);
    }
    return number != 0;
}

void ost_site_describe(const ost_lines *table, ost_site site, const char *before, char *text,
                       size_t capacity)
{
    if (!describe_line(table, site, 0, before, text, capacity)) {
        describe_line(table, site, OST_SITE_LIBRARY, before, text, capacity);
        return;
    }
    const bool has_library = describe_line(table, site, OST_SITE_LIBRARY, " (in ", text, capacity);
    const bool has_caller =
        describe_line(table, site, 1, has_library ? ", from " : " (from ", text, capacity);
    for (unsigned which = 2; has_caller && which < OST_SITE_USER_LINES; which++)
        describe_line(table, site, which, ", ", text, capacity);
    if (has_library || has_caller)
        ost_text_append(text, capacity, ")");
}
