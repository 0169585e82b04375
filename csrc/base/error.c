#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CULPRITS_SHOWN = 16 };

OST_PRINTF(3, 0) static void append(char *text, size_t capacity, const char *format, va_list args)
{
    const size_t used = strlen(text);
    vsnprintf(text + used, capacity - used, format, args);
}

void ost_text_append(char *text, size_t capacity, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    append(text, capacity, format, args);
    va_end(args);
}

void ost_error_set(ost_error *error, ost_status status, const char *format, ...)
{
    error->status = status;
    error->unhandled = error->late_call = 0;
    error->is_late = error->names_call = error->culprit_count = 0;
    va_list args;
    va_start(args, format);
    vsnprintf(error->message, sizeof error->message, format, args);
    va_end(args);
}

void ost_error_append(ost_error *error, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    append(error->message, sizeof error->message, format, args);
    va_end(args);
}

void ost_error_prepend(ost_error *error, const char *format, ...)
{
    char joined[OST_MESSAGE_BYTES] = "";
    va_list args;
    va_start(args, format);
    append(joined, sizeof joined, format, args);
    va_end(args);
    ost_text_append(joined, sizeof joined, "%s", error->message);
    memcpy(error->message, joined, sizeof joined);
}

void ost_error_blame(ost_error *error, int32_t rank)
{
    if (error->culprit_count < OST_MAX_CULPRITS)
        error->culprits[error->culprit_count++] = rank;
}

static int compare_ranks(const void *a, const void *b)
{
    return *(const int32_t *)a - *(const int32_t *)b;
}

void ost_error_sort_culprits(ost_error *error)
{
    qsort(error->culprits, (size_t)error->culprit_count, sizeof *error->culprits, compare_ranks);
    int32_t kept = 0;
    for (int32_t i = 0; i < error->culprit_count; i++)
        if (kept == 0 || error->culprits[i] != error->culprits[kept - 1])
            error->culprits[kept++] = error->culprits[i];
    error->culprit_count = kept;
}

void ost_error_append_culprits(ost_error *error)
{
    const int32_t count = error->culprit_count;
    ost_error_append(error, count == 1 ? "rank" : "ranks");
    for (int32_t i = 0; i < count && i < CULPRITS_SHOWN; i++)
        ost_error_append(error, "%s %d", i ? "," : "", error->culprits[i]);
    if (count > CULPRITS_SHOWN)
        ost_error_append(error, " and %d more", count - CULPRITS_SHOWN);
}
